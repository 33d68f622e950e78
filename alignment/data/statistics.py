"""The figures that describe prepared examples: lengths, truncation, class balance and length bias."""

from typing import Any

import numpy as np

from alignment.data.image_marks import Mark
from alignment.data.selection import Catalog
from alignment.recipe.schema import Loss
from alignment.specs import Rows

_PARTS = {
    Rows.CONVERSATIONS: ["conversation"],
    Rows.PAIRS: ["prompt", "chosen", "rejected"],
    Rows.LABELLED: ["prompt", "completion"],
    Rows.PROMPTS: ["prompt"],
}


def describe(catalog: Catalog, kept: np.ndarray, train_copies: np.ndarray) -> dict[str, Any]:
    """Lengths are those before truncation, since they are what a limit is chosen from."""
    rows = catalog.recipe.stage_spec.rows
    parts = _PARTS[rows]
    lengths = np.array(catalog.lengths).reshape(-1, len(parts))[kept]
    columns = dict(zip(parts, lengths.T, strict=True))
    if len(parts) > 1:
        columns["total"] = lengths[:, 0] + lengths[:, 1:].max(axis=1)
    figures: dict[str, Any] = {
        "lengths": {
            name: {f"p{p}": int(np.percentile(values, p, method="inverted_cdf")) for p in (50, 90, 99)}
            | {"max": int(values.max())}
            for name, values in columns.items()
        },
        "truncated_share": float(np.array(catalog.truncated)[kept].mean()),
        "contradictions": catalog.contradictions,
        "first_contradiction": catalog.first_contradiction,
    }
    if "chosen" in columns:
        figures["chosen_longer_share"] = float((columns["chosen"] > columns["rejected"]).mean())
        figures["rejected_longer_share"] = float((columns["chosen"] < columns["rejected"]).mean())
    if rows == Rows.LABELLED:
        good = int(train_copies[np.array(catalog.labels, dtype=bool)].sum())
        figures |= {"desirable": good, "undesirable": int(train_copies.sum()) - good}
    return figures


def describe_images(catalog: Catalog, kept: np.ndarray, marks: list[Mark]) -> dict[str, Any]:
    shown = {example: codes for example, codes in catalog.images.items() if kept[example]}
    largest = max(marks, key=lambda mark: (mark.width * mark.height, mark.width))
    return {
        "count": len(marks),
        "rows": len({row for example in shown for row in catalog.rows[example]}),
        "most_in_a_row": max(map(len, shown.values())),
        "largest": [largest.width, largest.height],
    }


def class_weights(good: int, bad: int, loss: Loss) -> dict[str, float]:
    """KTO's weights. The scarcer class is raised until both weigh the same; a weight in the recipe is kept."""
    ratio = bad / good if good and bad else 1.0
    desirable, undesirable = loss.desirable_weight, loss.undesirable_weight
    if desirable is None:
        desirable = max(ratio, 1.0) if undesirable is None else undesirable * ratio
    if undesirable is None:
        undesirable = max(1 / ratio, 1.0) if loss.desirable_weight is None else desirable / ratio
    return {"desirable_weight": float(desirable), "undesirable_weight": float(undesirable)}

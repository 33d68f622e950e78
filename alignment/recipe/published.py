"""How a recipe departs from the published run that it names."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from alignment.errors import UserError
from alignment.recipe.compose import Request
from alignment.recipe.data_schema import Source
from alignment.recipe.groups import Groups
from alignment.recipe.identity import experiment
from alignment.recipe.overlays import Overlay, chain, load_overlay
from alignment.recipe.rehearsal import shrunk
from alignment.recipe.schema import Recipe
from alignment.specs import STAGES
from alignment.specs.method import SECTIONS

OVERRIDE = "override: "
# Fields of TRL's config that only change what is logged, or how fast a step runs.
_HARMLESS = tuple(
    f"trl.{start}"
    for start in (
        "log", "disable_tqdm", "run_name", "project", "include_num", "skip_memory", "debug", "ddp_", "dataloader_",
        "torch_", "activation_", "pad_to",
    )
)  # fmt: skip
_OF_THE_SOURCE = tuple(f"data.{key.name}" for key in dataclasses.fields(Source) if key.name != "path")
_OF_THE_WEIGHTS = ("model.revision", "model.tokenizer", "model.template")


def deviations(recipe: Recipe) -> list[str]:
    """What this recipe's overrides change, then what no recipe here can match."""
    if not recipe.published:
        return []
    *earlier, overlay = chain(Groups(), recipe.published)
    changes = _changes(recipe, baseline(overlay))
    lines = ["smoke: a rehearsal, whose figures say nothing about the published run"] if recipe.smoke else []
    if overlay.stand_in and earlier and "model.path" not in changes:
        lines.append(
            f"start: {recipe.model.path} stands in for the output of {_feeding(earlier, 'model.path')}; "
            f"`alignment pipeline published={overlay.name}` trains that first"
        )
    for key, (was, now) in changes.items():
        record = _record_at(now)
        source = _feeding(earlier, key)
        if source is None or (record.get("published") or {}).get("id") != source:
            lines.append(f"{OVERRIDE}{key}={shown(now)}{_instead(overlay, key, was, source)}")
        elif any(line.startswith(OVERRIDE) for line in record.get("deviations", [])):
            lines.append(f"{OVERRIDE}{key} is a run of {source} that has overrides of its own")
    return lines + [f"{topic}: {text}" for topic, text in overlay.deviations.items() if topic not in changes]


def baseline(overlay: Overlay) -> Recipe:
    """The published recipe, with no override and no file of the user's in front of the shipped ones."""
    try:
        return Request(overlay.stage, [f"published={overlay.name}", "hw=cpu"]).unchecked()
    except UserError as error:
        raise UserError(f"{overlay.file} must compose by itself, from the groups beside it: {error}") from None


def record(recipe: Recipe) -> dict[str, Any] | None:
    """The `published` entry of run.json."""
    if not recipe.published:
        return None
    overlay = load_overlay(Groups(), recipe.published)
    values = dataclasses.asdict(overlay)
    return {"id": overlay.id} | {key: values[key] for key in ("title", "source", "hardware", "results", "ours")}


def shown(value: Any) -> str:
    """As it would be typed."""
    if isinstance(value, list):
        return f"[{','.join(shown(each.get('path') if isinstance(each, dict) else each) for each in value)}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return (value or "''") if isinstance(value, str) else json.dumps(value)


def _changes(recipe: Recipe, published: Recipe) -> dict[str, tuple[Any, Any]]:
    """Each key that an override has changed, with both values. What only follows from another change is left out."""
    was, now = experiment(published), experiment(recipe)
    keys = [key for key in was | now if was.get(key) != now.get(key) and key != "smoke"]
    keys = [key for key in keys if not key.startswith(_HARMLESS)]
    if recipe.smoke and recipe.model.shape:
        rehearsed = experiment(shrunk(published, recipe.model.shape))
        keys = [key for key in keys if rehearsed.get(key) != now.get(key)]
    for section in ("lora", "quant", *SECTIONS):
        if not all(any(key.startswith(f"{section}.") for key in side) for side in (was, now)):
            keys = [key for key in keys if not key.startswith(f"{section}.")]
    if "data.path" in keys:
        keys = [key for key in keys if not key.startswith((*_OF_THE_SOURCE, "data.eval_"))]
    if "model.path" in keys:
        keys = [key for key in keys if key not in _OF_THE_WEIGHTS or key in now]
    return {key: (was.get(key), now.get(key)) for key in keys}


def _instead(overlay: Overlay, key: str, was: Any, source: str | None) -> str:
    if source and (overlay.stand_in or was is None):
        return f" in place of the output of {source}"
    if was is None:
        return ", which the published recipe leaves unset"
    return f" in place of {'our' if key in overlay.ours else 'the published'} {shown(was)}"


def _feeding(earlier: list[Overlay], key: str) -> str | None:
    """The earlier run whose output belongs in this key."""
    if key not in ("model.path", "online.reward"):
        return None
    scorer = key == "online.reward"
    return next((each.id for each in reversed(earlier) if STAGES[each.stage].is_scorer == scorer), None)


def _record_at(path: Any) -> dict[str, Any]:
    """The run.json of a run, given the run or its model folder."""
    folder = Path(str(path))
    for each in (folder, folder.parent) if folder.name == "model" else (folder,):
        try:
            return json.loads((each / "run.json").read_text())
        except (OSError, ValueError):
            continue
    return {}

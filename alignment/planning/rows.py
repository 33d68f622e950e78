"""About how many rows a recipe trains on, without downloading or tokenizing them. A run counts them exactly."""

import functools
from pathlib import Path

import yaml

from alignment.paths import shipped
from alignment.recipe.data_schema import Source
from alignment.recipe.schema import Recipe
from alignment.specs import Rows

_SAMPLE_BYTES = 2**24  # Lines in the rest of a larger file are taken to be as long as in this much.


def approximate_rows(recipe: Recipe) -> int | None:
    """None where only reading the data would tell. Rows that will be dropped are not known, and are counted."""
    if recipe.train.packing:
        return None
    total = 0.0
    for source in recipe.data.mix or [recipe.data]:
        size = _size(source)
        if size is None:
            return None
        rows, paired = size
        held_out = 0 if source.eval_split or source.eval_path else recipe.data.eval_fraction
        sides = 2 if paired and recipe.stage_spec.rows == Rows.LABELLED else 1
        total += min(rows, source.first_rows or rows) * (1 - held_out) * source.weight * sides
    return round(total) or None


def _size(source: Source) -> tuple[int, bool] | None:
    path = source.path or ""
    bundled = shipped("recipes") / "data" / f"{path.removeprefix('bundled:')}.jsonl"
    file = bundled if path.startswith("bundled:") else Path(path)
    if file.suffix != ".jsonl":
        return None if source.config or source.data_dir else _on_the_hub().get((path, source.split or "train"))
    try:
        with file.open("rb") as stream:
            sample = stream.read(_SAMPLE_BYTES)
        lines = [line for line in sample.splitlines() if line.strip()]
        return (round(len(lines) * file.stat().st_size / len(sample)), b'"rejected"' in lines[0]) if lines else None
    except OSError:  # Reading the data reports this, with its cure.
        return None


@functools.cache
def _on_the_hub() -> dict[tuple[str, str], tuple[int, bool]]:
    """By id and split, from `about` in the shipped data files: the rows, and whether they are pairs."""
    files = [yaml.safe_load(file.read_text()) for file in (shipped("recipes") / "data").glob("*.yaml")]
    return {
        (each["path"], each["split"]): (each["about"]["rows"], each["about"]["pairs"])
        for each in files
        if "about" in each
    }

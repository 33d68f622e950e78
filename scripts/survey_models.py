"""Writes recipes/anatomy and recipes/sight: all that a plan of a shipped model needs, so that it needs no torch."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from alignment.paths import shipped
from alignment.recipe import sight
from alignment.recipe.anatomy import file_name
from alignment.recipe.groups import Groups
from alignment.recipe.processors import SHARES, SIDES, Processor, shipped_settings, table_file
from alignment.recipe.shape import Shape, config_of

FOLDER = shipped("recipes") / "anatomy"
SIGHT = shipped("recipes") / "sight"
_SPLITTING = "do_image_splitting"


def shipped_configs() -> dict[str, dict[str, Any]]:
    """By the name of the file that each one's result has."""
    recipes, groups = shipped("recipes"), Groups()
    configs = [json.loads(file.read_text()) for file in sorted((recipes / "configs").glob("*.json"))]
    files = [groups.load("model", name) for name in groups.choices("model")]
    files += [yaml.safe_load(file.read_text()) for file in sorted((recipes / "published").rglob("*.yaml"))]
    configs += [config_of(Shape(**shape)) for values in files for shape in _shapes(values) if "config" not in shape]
    return {file_name(config): config for config in configs}


def _shapes(values: Any) -> list[dict[str, Any]]:
    if not isinstance(values, dict):
        return []
    return [*filter(None, [values.get("shape")]), *(shape for part in values.values() for shape in _shapes(part))]


def shipped_sights() -> dict[str, Processor]:
    """By the name of the file that each model's tower and connector have."""
    settings = ((config, shipped_settings(config["model_type"])) for config in shipped_configs().values())
    return {sight.file_name(each): each for each in (Processor(*pair) for pair in settings if pair[1])}


def shipped_tables() -> dict[str, Processor]:
    """The same for each processor's answers. One that splits images is also asked with that turned off."""
    found = list(shipped_sights().values())
    splitting = (each for each in found if each.image_settings.get(_SPLITTING))
    found += [dataclasses.replace(each, changes={_SPLITTING: False}) for each in splitting]
    return {table_file(each.key).name: each for each in found}


def _table(processor: Processor) -> str:
    from alignment.models.survey_sight import looks_at

    sizes = [(side, int(side * share)) for side in SIDES for share in SHARES]
    looks = zip(sizes, looks_at(processor, sizes), strict=True)
    return "{\n" + ",\n".join(f' "{width}x{height}": {json.dumps(look)}' for (width, height), look in looks) + "\n}\n"


def main() -> None:
    from alignment.models.survey import survey
    from alignment.models.survey_sight import survey_sight

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--missing", action="store_true", help="leave the files that exist as they are")
    only_missing = parser.parse_args().missing
    jobs: dict[Path, tuple[Any, Any]] = {
        **{FOLDER / name: (lambda each: survey(each).to_json(), each) for name, each in shipped_configs().items()},
        **{SIGHT / name: (lambda each: survey_sight(each).to_json(), each) for name, each in shipped_sights().items()},
        **{SIGHT / name: (_table, each) for name, each in shipped_tables().items()},
    }
    for file in {*FOLDER.glob("*.json"), *SIGHT.glob("*.json")} - jobs.keys():
        file.unlink()
    wanted = [file for file in jobs if not (only_missing and file.exists())]
    for file in wanted:
        make, subject = jobs[file]
        file.parent.mkdir(exist_ok=True)
        file.write_text(make(subject))
    print(f"Wrote {len(wanted)} files to {FOLDER} and {SIGHT}.")


if __name__ == "__main__":
    main()

"""Writes docs/recipe-keys.md from the schema's dataclasses and the comment beside each key."""

import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path

from alignment.recipe.schema import Recipe
from alignment.recipe.trl_names import FREE_FIELDS, LOSS_TYPES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "recipe-keys.md"
HEAD = """# Recipe keys

Generated from the schema by `make docs`. The defaults here are the schema's; the stage, size and model files override
some of them, and `alignment show STAGE ...` prints what a command comes to.
"""


def rows(section: type, prefix: str) -> Iterator[str]:
    source = "".join(inspect.getsource(part) for part in section.__mro__ if dataclasses.is_dataclass(part))
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            continue
        beside = re.search(rf"^    {field.name}: .*?  # (.*)$", source, re.MULTILINE)
        above = re.search(rf"((?:^    # .*\n)+)    {field.name}: ", source, re.MULTILINE)
        meaning = beside[1] if beside else " ".join(above[1].replace("    # ", "").split()) if above else ""
        default = field.default_factory() if field.default is dataclasses.MISSING else field.default
        shown = (
            "" if default in (None, "", [], {}) or (prefix + field.name) == "train.lr" else f"`{json.dumps(default)}`"
        )
        yield f"| `{prefix}{field.name}` | {shown.replace(chr(34), '')} | {meaning.replace('|', '/')} |"


def page() -> str:
    sections = {name: kind for name, kind in typing.get_type_hints(Recipe).items() if dataclasses.is_dataclass(kind)}
    text = HEAD
    for name, section in {"": Recipe, **sections}.items():
        table = "\n".join(rows(section, f"{name}." if name else ""))
        text += f"\n## {name or 'Top level'}\n\n| Key | Default | Meaning |\n|---|---|---|\n{table}\n"
    common = set.intersection(*map(set, FREE_FIELDS.values()))
    text += "\n## Loss types and TRL fields\n\n| Stage | `loss.type` | Its own `trl.*` fields |\n|---|---|---|\n"
    for stage, losses in LOSS_TYPES.items():
        text += f"| {stage} | {', '.join(losses)} | {', '.join(sorted(set(FREE_FIELDS[stage]) - common))} |\n"
    return f"{text}\nEvery stage also takes these under `trl`: {', '.join(sorted(common))}.\n"


if __name__ == "__main__":
    PAGE.write_text(page())

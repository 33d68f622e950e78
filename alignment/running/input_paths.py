"""The keys of a recipe that say where an input lies, and the identity of what lies there."""

import copy
from pathlib import Path
from typing import Any

from alignment.errors import UserError
from alignment.files import file_hash, is_local
from alignment.recipe.data_schema import Source
from alignment.recipe.rewards import respecified, rewards_of
from alignment.recipe.schema import Recipe
from alignment.recipe.weights_identity import digest

_TOKENIZER_FILES = ("tokenizer*", "chat_template*", "vocab*", "merges.txt", "*_tokens*.json")


def places(recipe: Recipe) -> dict[str, str]:
    """By key, as they were typed. Some name a Hub repository or a chat format, and no file."""
    found = {key: value for key, (section, name) in _slots(recipe).items() if (value := getattr(section, name))}
    return found | _rewards(recipe)


def respelled(recipe: Recipe, names: dict[str, str]) -> Recipe:
    """A copy that calls its inputs by these names."""
    recipe = copy.deepcopy(recipe)
    for key, (section, name) in _slots(recipe).items():
        if key in names and getattr(section, name):
            setattr(section, name, names[key])
    if specs := [names.get(key, spec) for key, spec in _rewards(recipe).items()]:
        recipe.online.reward = respecified(recipe.online.reward, specs)
    return recipe


def same_path(one: str, other: str) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def contents(recipe: Recipe) -> dict[str, str]:
    """A hash of the bytes of each local input that the rows are made from, whatever it is called.

    It does not depend on how they are read, so it outlasts a release. What is not there to read has no entry.
    """
    from alignment.data.sources import source_files

    found = {}
    try:
        for key, name in places(recipe).items():
            has_rows = key.startswith("data.") and not key.endswith(".image_dir")
            if has_rows and is_local(name) and (data := source_files(Source(path=name))):
                found[key] = digest([file_hash(file) for file in data if file.is_file()])
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    template, tokenizer = (Path(name or "").expanduser() for name in (recipe.model.template, recipe.model.tokenizer))
    if template.is_file():
        found["model.template"] = file_hash(template)
    if recipe.model.tokenizer and tokenizer.is_dir():
        files = {file for pattern in _TOKENIZER_FILES for file in tokenizer.glob(pattern) if file.is_file()}
        found["model.tokenizer"] = digest({file.name: file_hash(file) for file in files})
    return found


def _slots(recipe: Recipe) -> dict[str, tuple[Any, str]]:
    slots: dict[str, tuple[Any, str]] = {
        f"model.{name}": (recipe.model, name) for name in ("path", "tokenizer", "template")
    }
    sources = {f"data.mix.{index}": source for index, source in enumerate(recipe.data.mix)} or {"data": recipe.data}
    for key, source in sources.items():
        slots |= {f"{key}.{name}": (source, name) for name in ("path", "eval_path", "image_dir")}
    return slots


def _rewards(recipe: Recipe) -> dict[str, str]:
    specs = [each.spec for each in rewards_of(recipe)] if recipe.is_online else []
    return {"online.reward" + f".{index}" * (len(specs) > 1): spec for index, spec in enumerate(specs)}

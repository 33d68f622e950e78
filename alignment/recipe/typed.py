"""Between plain nested values and the typed Recipe, with messages that name the key."""

import copy
import dataclasses
import functools
import json
import re
import typing
from collections.abc import Callable
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from alignment.errors import UserError, suggest
from alignment.recipe.eval_schema import without_key
from alignment.recipe.schema import Recipe


def merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later layers win. Mappings merge key by key; anything else is replaced."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            earlier = result.get(key)
            if isinstance(value, dict):
                value = merged(earlier if isinstance(earlier, dict) else {}, value)
            result[key] = value
    return result


def nested(values: dict[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested mappings."""
    layers = []
    for key, value in values.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        layers.append(value)
    return merged(*layers)


@functools.cache
def _fields(section: type) -> dict[str, type | None]:
    """Each key of a dataclass, with the dataclass that it holds, if it holds one."""
    fields: dict[str, type | None] = {}
    for name, hint in typing.get_type_hints(section).items():
        options = [hint, *typing.get_args(hint)] if typing.get_origin(hint) not in (list, dict) else []
        fields[name] = next(
            (kind for kind in options if isinstance(kind, type) and dataclasses.is_dataclass(kind)), None
        )
    return fields


def all_keys(section: type = Recipe, prefix: str = "") -> list[str]:
    keys = []
    for name, inner in _fields(section).items():
        keys += [f"{prefix}{name}", *(all_keys(inner, f"{prefix}{name}.") if inner else [])]
    return keys


def _check_keys(values: dict[str, Any], section: type, prefix: str) -> None:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in _fields(section):
            while isinstance(value, dict) and value and not prefix:
                name, value = next(iter(value.items()))
                key += f".{name}"
            same_ending = [known for known in all_keys() if known.rpartition(".")[2] == name]
            # A key of the section that was typed goes before one of the same name elsewhere.
            alike = [known for known in all_keys() if known.startswith(f"{key}_")] if prefix else []
            near = alike if len(alike) == 1 else same_ending
            hint = f"Did you mean '{near[0]}'?" if len(near) == 1 else suggest(key, all_keys())
            raise UserError(
                f"There is no key '{key}'. {hint if hint.startswith('Did') else 'See docs/recipe-keys.md.'}"
            )
        inner = _fields(section)[name]
        if inner and isinstance(value, dict):
            _check_keys(value, inner, f"{key}.")
        elif inner and (value is not None or not prefix):
            raise UserError(
                f"'{key}' holds keys, not one value. Set one of them, such as {all_keys(inner, key + '.')[0]}."
            )


def to_recipe(values: dict[str, Any]) -> Recipe:
    _check_keys(values, Recipe, "")
    if "${" in json.dumps(values):
        return _converted(Recipe, _each_text(values, _sparing_text))
    # A plan composes the same sections many times over, and OmegaConf takes tens of milliseconds for a recipe.
    return Recipe(**{name: copy.deepcopy(_section(name, json.dumps(value))) for name, value in values.items()})


@functools.lru_cache(maxsize=1024)
def _section(name: str, value: str) -> Any:
    holder = dataclasses.make_dataclass("Recipe", [(name, Recipe.__annotations__[name])])
    return getattr(_converted(holder, {name: json.loads(value)}), name)


def _converted(schema: type, values: dict[str, Any]) -> Any:
    try:
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values))
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        if isinstance(error, InterpolationResolutionError | GrammarParseError):
            raise UserError(
                f"{error.full_key or 'A key'} refers to a value that cannot be had: {reason}. For the text itself, "
                "write \\${ in place of ${."
            ) from None
        if "is not a ListConfig" in reason:
            reason = "it takes a list. Write that as [a,b], or as [a] for one value"
        elif "list" in reason.lower():
            reason += ". Write a list as [a,b], and one value without brackets"
        raise UserError(f"{error.full_key or 'A key'} has the wrong kind of value: {reason}.") from None


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e3`, which Hydra's YAML, unlike PyYAML's, would read as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), "-+.0123456789")


def to_yaml(recipe: Recipe) -> str:
    """The whole recipe, in a form that `--recipe` reads back unchanged but for a key in the judge's address."""
    return plain_yaml(written_values(recipe))


def written_values(recipe: Recipe) -> dict[str, Any]:
    values = dataclasses.asdict(recipe)
    values["eval"]["judge"] = without_key(recipe.eval.judge)
    return _each_text(values, _escaped)


def plain_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True).removesuffix("...\n")


def from_yaml(text: str) -> Recipe:
    return to_recipe(copy.deepcopy(_loaded(text)))


# A run's recipe holds its model's config, and is read many times.
_loaded = functools.lru_cache(8)(yaml.safe_load)


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_each_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _escaped(text: str) -> str:
    """To OmegaConf, backslashes are special only before `${`."""
    return re.sub(r"(\\*)\$\{", lambda found: f"{2 * found[1]}\\${{", text)


def _sparing_text(text: str) -> str:
    """`${...}` refers to a key, as `${loss.beta}`, or to a resolver, as `${oc.env:HOME}`. Any other is text."""

    def spared(found: re.Match[str]) -> str:
        name, dot = found[1], found[2]
        refers = name in ("", "oc") if dot else False
        if name in _fields(Recipe):
            refers = bool(dot) or not _fields(Recipe)[name]
        return found[0] if refers else f"\\{found[0]}"

    return re.sub(r"(?<!\\)\$\{(?=\s*(\w*)([.\[]?))", spared, text)

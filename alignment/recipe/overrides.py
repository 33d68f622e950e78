"""Command-line overrides, in Hydra's grammar."""

import itertools
import json
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from alignment.errors import UserError

# Paths and names arrive as typed, although Hydra's grammar would want quotes around `=`, `,`, `(` or `~`.
_TEXT_KEYS = {"output_dir", "model.path", "model.tokenizer", "model.template", "model.revision", "data.path"}
_TEXT_KEYS |= {"data.revision", "data.split", "data.eval_split", "data.eval_path", "published"}
_TEXT_KEYS |= {"eval.judge", "eval.judge_label", "eval.judge_model", "online.reward", "online.reward_label"}
_TEXT_KEYS |= {"online.vllm_url", "eval.judge_rubric", "eval.task_folder"}
LAUNCHER = "hydra/launcher"


def is_hydras(text: str) -> bool:
    """Whether a key or an override is for Hydra itself, and so no part of the recipe."""
    return bool(re.match(r"[+~]*hydra([./=]|$)", text))


def parse(overrides: list[str]) -> dict[str, Any]:
    """Dotted key to value. `+key` and `++key` mean `key`, and `~key` sets it to null."""
    values: dict[str, Any] = {}
    for text in overrides:
        key, equals, typed = text.partition("=")
        key = key.lstrip("+")
        if equals and key in _TEXT_KEYS and typed != "null" and not typed.startswith(("'", '"', "[")):
            values[key] = typed
            continue
        override = _parse(text)
        if override.is_sweep_override():
            raise UserError(f"'{text}' lists several values. Add --multirun to run each, or write a list as [a,b].")
        values[override.key_or_group] = None if override.is_delete() else override.value()
    return values


def spelt(value: Any) -> str:
    """In the grammar of overrides, where only a quote is escaped."""
    if isinstance(value, str):
        return "'{}'".format(value.replace("'", "\\'"))
    if isinstance(value, list):
        return f"[{','.join(map(spelt, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{spelt(inner)}' for key, inner in value.items())}}}"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def sweep(overrides: list[str]) -> list[list[str]]:
    """One list of overrides for each combination of the swept values."""
    return [list(combination) for combination in itertools.product(*map(_axis, overrides))]


def interval(text: str) -> tuple[float, float, set[str]] | None:
    """The ends and the tags of `key=interval(a,b)` or `key=tag(log,interval(a,b))`."""
    if not re.match(r"[^=]*=\s*(\w+\([^(]*)*interval\(", text) or not (found := _parse(text)).is_interval_sweep():
        return None
    ends: Any = found.value()
    return float(ends.start), float(ends.end), set(ends.tags)


def _axis(text: str) -> list[str]:
    key, _, typed = text.partition("=")
    in_grammar = re.match(r"""['"[]|(choice|range|sort|shuffle|glob)\(|.*\\""", typed)
    if typed and key.lstrip("+") in _TEXT_KEYS and not in_grammar:
        return [f"{key}={value}" for value in typed.split(",")]
    override = _parse(text)
    if not override.is_sweep_override():
        return [text]
    finite = override.is_discrete_sweep() and not typed.startswith("glob(")
    if finite and (values := list(override.sweep_string_iterator())):
        return [f"{key}={value}" for value in values]
    raise UserError(f"'{text}' lists no values. Sweep over a,b,c or range(start,stop,step).")


def _parse(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        raise UserError(
            f"Cannot read '{text}'. Write an override as key=value, and put a value with unusual characters in "
            "quotes that reach the command: \"key='the value'\"."
        ) from None

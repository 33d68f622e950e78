"""The user's own Python function as a scorer."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from alignment.data.columns import normal
from alignment.errors import UserError
from alignment.judging.prompts import Prompt
from alignment.user_code import import_source


def find_function(spec: str, key: str) -> Callable[..., Any]:
    if spec.endswith(".py"):
        raise UserError(f"{key}={spec} names no function. Write {spec}:FUNCTION.")
    source, _, name = spec.rpartition(":")
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise UserError(f"There is no file '{source}' for {key}. Check the path.")
    try:
        module = import_source(source)
    except Exception as error:  # The user's code can raise anything.
        raise UserError(f"Cannot import {key}={spec}: {type(error).__name__}: {error}. Mend it.") from None
    if not callable(function := getattr(module, name, None)):
        own = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"'{source}' has no function '{name}'. It has: {', '.join(own) or 'none'}.")
    return function


class FunctionScorer:
    """Calls `function(prompts=, completions=, messages=, **columns)` with lists, and only those that it takes."""

    def __init__(self, spec: str, key: str) -> None:
        self.name, self.function = f"{key}={spec}", find_function(spec, key)

    def score(self, prompts: list[Prompt], replies: list[str]) -> list[float]:
        if not prompts:
            return []
        arguments = self._arguments(prompts, replies)
        try:
            returned = self.function(**arguments)
        except Exception as error:
            raise UserError(f"{self.name} raised {type(error).__name__}: {error}. Mend it, and run again.") from None
        try:
            scores = [math.nan if value is None or isinstance(value, str) else float(value) for value in returned]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(replies) or not all(map(math.isfinite, scores)):
            raise UserError(
                f"{self.name} must return one finite number for each of its {len(replies)} completions, "
                f"and returned {returned!r:.120}."
            )
        return scores

    def _arguments(self, prompts: list[Prompt], replies: list[str]) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
        offered: dict[str, list[Any]] = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
        offered["prompts"] = [prompt.text for prompt in prompts]
        offered["completions"] = list(replies)
        offered["messages"] = [[dict(turn) for turn in prompt.turns] for prompt in prompts]
        taken = inspect.signature(self.function).parameters.values()
        spelt = {normal(name): name for name in offered}
        for each in taken:
            if each.name not in offered and normal(each.name) in spelt:
                offered[each.name] = offered[spelt[normal(each.name)]]
            required = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if required and each.name not in offered:
                raise UserError(
                    f"{self.name} takes '{each.name}', which the data does not have. It can take: {', '.join(offered)}."
                )
        if any(each.kind is each.VAR_KEYWORD for each in taken):
            return offered
        return {each.name: offered[each.name] for each in taken if each.name in offered}

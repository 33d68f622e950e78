"""The keys that a search varies, and their ranges."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from alignment.errors import UserError
from alignment.recipe import overrides
from alignment.recipe.compose import Request
from alignment.recipe.identity import experiment_id, flatten
from alignment.recipe.schema import Recipe
from alignment.results.compare import DECIDES_ROWS

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_LR_FACTOR, _BETA_FACTOR = 10, 5  # On either side of the recipe's own value.
# Trials are ranked on the validation rows, by one figure.
_FIXED = (
    *DECIDES_ROWS, "published", "smoke", "train.eval_", "online.reward", "online.max_new_tokens",
    "online.temperature", "online.top_", "online.unstopped_penalty",
)  # fmt: skip


@dataclass
class Range:
    """Either `choices`, as they are typed in an override, or the numbers from `low` to `high`."""

    choices: list[str] = field(default_factory=list)
    low: float = 0
    high: float = 0
    log: bool = False
    whole: bool = False

    def __str__(self) -> str:
        if self.choices:
            return ", ".join(self.choices)
        return f"{self.typed(self.low)} to {self.typed(self.high)}" + ", on a log scale" * self.log

    @property
    def extremes(self) -> list[str]:
        return self.choices or [self.typed(self.low), self.typed(self.high)]

    def typed(self, value: Any) -> str:
        """With no more digits than tell a hundredth of the range apart, so that a command is easy to read."""
        if self.choices or self.whole:
            return str(value if self.choices else int(value))
        digits = max(2, math.ceil(math.log10(100 * max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return f"{min(max(float(f'{value:.{digits}g}'), self.low), self.high):.12g}"

    def value(self, typed: str) -> Any:
        return typed if self.choices else int(typed) if self.whole else float(typed)

    def holding(self, value: Any) -> str | None:
        """`value` as it would be typed, if it lies in this range."""
        if self.choices:
            return next((each for each in self.choices if overrides.parse([f"key={each}"])["key"] == value), None)
        return self.typed(value) if isinstance(value, int | float) and self.low <= value <= self.high else None


Space = dict[str, Range]


def split(request: Request) -> tuple[Request, Space]:
    """The request without its ranges, and those."""
    fixed: list[str] = []
    space: Space = {}
    for text in request.overrides:
        key = _key(text)
        space.pop(key, None)
        if found := _range(key, text):
            space[key] = found
        else:
            fixed.append(text)
    return without(replace(request, overrides=fixed), *space), space


def without(request: Request, *keys: str) -> Request:
    return replace(request, overrides=[text for text in request.overrides if _key(text) not in keys])


def _key(text: str) -> str:
    return text.partition("=")[0].lstrip("+~").lower()


def _range(key: str, text: str) -> Range | None:
    if short := re.fullmatch(rf"({_NUMBER})\.\.({_NUMBER})", text.partition("=")[2]):
        text = f"{key}=interval({short[1]},{short[2]})"
    if key.startswith("eval."):  # None of these changes a trial, and a rubric may have commas.
        return None
    if not (found := overrides.interval(text)):
        choices = list(dict.fromkeys(each[0].partition("=")[2] for each in overrides.sweep([text])))
        return Range(choices) if len(choices) > 1 else None
    low, high, tags = found
    if not -math.inf < low < high < math.inf:
        raise UserError(f"The range of {key} is {low:g} to {high:g}. Give two finite numbers, the lower one first.")
    if strays := tags - {"log", "linear"}:
        raise UserError(f"The range of {key} has the tag '{min(strays)}'. A range takes log or linear.")
    if "log" in tags and low <= 0:
        raise UserError(f"The range of {key} begins at {low:g}, which a log scale lacks. Begin it above 0.")
    return Range(low=low, high=high, log="log" in tags or ("linear" not in tags and 0 < 10 * low <= high * (1 + 1e-9)))


def around(recipe: Recipe, request: Request) -> Space:
    """What is searched when no range is named. An online stage's reward would always choose the lowest beta."""
    centres = {"train.lr": (recipe.train.lr, _LR_FACTOR)}
    if recipe.stage_spec.ranks_answers:
        centres["loss.beta"] = (recipe.loss.beta, _BETA_FACTOR)
    typed = {key.lower() for key in flatten(overrides.parse(request.overrides))}
    space = {
        key: Range(low=float(f"{centre / factor:.3g}"), high=float(f"{centre * factor:.3g}"), log=True)
        for key, (centre, factor) in centres.items()
        if key not in typed
    }
    if not space:
        raise UserError(
            f"There is nothing to search, since the command fixes {' and '.join(centres)}. Leave a value out, or give "
            "a range such as train.lr=1e-6..1e-4 or lora.r=8,16,32."
        )
    return space


def check(request: Request, space: Space) -> None:
    """Every end and choice is composed, so that a mistake shows before the first trial. Finds the whole ranges."""
    for key in space:
        if key.startswith(_FIXED) or f"{key}." in _FIXED:
            raise UserError(
                f"{key} cannot be searched: it changes the rows or the figure that trials are ranked by. Give it one "
                "value, and try others with --multirun."
            )
    corner = {key: each.extremes[0] for key, each in space.items()}
    for key, each in space.items():
        ids = {experiment_id(with_values(request, corner | {key: value}).compose()) for value in each.extremes}
        if len(ids) == 1:
            raise UserError(f"{key} does not change what this recipe trains, so there is nothing to search in it.")
        if not each.choices and each.low.is_integer() and each.high.is_integer():
            each.whole = _refuses(with_values(request, corner | {key: str(each.low + 0.5)}))


def _refuses(request: Request) -> bool:
    try:
        request.compose()
    except UserError:
        return True
    return False


def with_values(request: Request, values: dict[str, str]) -> Request:
    return request.adding(*(f"{key}={value}" for key, value in values.items()))

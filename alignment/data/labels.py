"""Thumbs, ratings and winners. A value with no certain meaning is an error, never a guess."""

import math
import re
from collections import Counter
from typing import Any

from alignment.data.columns import as_list, normal, tag
from alignment.data.records import Dropped, Malformed, Unclear
from alignment.errors import UserError
from alignment.recipe.data_schema import Labels

_GOOD = "true t 1 yes y up thumbsup thumbup upvote good like liked positive pos desirable helpful + 👍 ✅ ✓ ✔"
_BAD = """false f 0 -1 no n down thumbsdown thumbdown downvote bad dislike disliked negative neg undesirable
unhelpful nothelpful 👎 ❌ ✗ ✘"""
_THUMBS = dict.fromkeys(_GOOD.split(), "good") | dict.fromkeys(_BAD.split(), "bad")
_TIES = "tie tied draw equal same both neither bothbad bothgood tiebothbad ="
_SIDES = {"first": ("a", "modela", "first", "left"), "second": ("b", "modelb", "second", "right")}
_DECORATION = re.compile("[\\s_():\ufe0f\U0001f3fb-\U0001f3ff]+|(?<=[a-z])-")  # Spacing, emoji style, skin tone.


def number(value: Any) -> float | None:
    if isinstance(value, str):
        value = value.strip().replace("\u2212", "-")
        if re.fullmatch(r"[+-]?\d+,\d{1,2}", value):  # A decimal comma; three digits could be thousands.
            value = value.replace(",", ".")
    try:
        found = None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return found if found is not None and math.isfinite(found) else None


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def score(value: Any) -> float | None:
    """None for an answer that nobody scored."""
    if is_blank(value) or str(value).strip().lower() in ("n/a", "na", "nan"):
        return None
    if (found := number(value)) is None:
        raise Malformed(f"the score {str(value)[:40]!r} is not a number")
    return found


def _spelling(value: Any) -> str:
    found = number(value)
    return f"{found:g}" if found is not None else _DECORATION.sub("", str(value).casefold())


class LabelReader:
    """Reads one table's labels, and remembers enough to notice a scale that has two readings."""

    def __init__(self, labels: Labels) -> None:
        self.threshold = labels.threshold
        self._given: dict[str, str] = {}
        self._seen: set[str] = set()
        for meaning in ("good", "bad", "first", "second", "tie"):
            for value in as_list(getattr(labels, meaning)):
                if (earlier := self._given.setdefault(_spelling(value), meaning)) != meaning:
                    raise UserError(f"'{value}' is in both data.labels.{earlier} and data.labels.{meaning}.")
        # Whoever says that 5 is good, or that "no" is, has a scale of their own, on which 1 and "yes" may be bad.
        own_scale = any(
            number(spelt) is not None or _THUMBS.get(spelt, meaning) != meaning
            for spelt, meaning in self._given.items()
            if meaning in ("good", "bad")
        )
        self._usual = {} if own_scale else _THUMBS
        self._own_sides = bool({"first", "second"} & set(self._given.values()))

    def is_rating(self, value: Any) -> bool:
        """Whether this is a number that the user gave no meaning."""
        return self.threshold is None and not self._given and number(value) is not None

    def thumb(self, value: Any) -> bool:
        if is_blank(value):
            raise Dropped("no label")
        spelt, rating = _spelling(value), number(value)
        meaning = self._given.get(spelt)
        if meaning is None and rating is not None and self.threshold is not None:
            return rating >= self.threshold
        if meaning is None:
            meaning = self._usual.get(spelt)
            self._seen.add(spelt)
            if meaning and {"0", "-1"} <= self._seen:
                raise Unclear(
                    "the labels include both 0 and -1. If 0 is neutral, add data.labels.tie=0; "
                    "if it is thumbs-down, data.labels.good=1 data.labels.bad=[0,-1]."
                )
        if meaning == "tie":
            raise Dropped("tie")
        if meaning not in ("good", "bad"):
            shown = str(value).strip()[:40]
            cure = f"Add it to data.labels.good, .bad or (to drop it) .tie, such as \"data.labels.good=['{shown}']\""
            if rating is not None:
                cure = f"For ratings, name the lowest good one, such as data.labels.threshold=4. {cure}"
            raise Unclear(f"the label '{shown}' is not a known thumb. {cure}. data.columns.label='' ignores labels.")
        return meaning == "good"

    def winner(self, votes: list[Any], answers: list[str]) -> int:
        """0 or 1: the answer with more votes than the other and than a tie."""
        count = Counter(self._vote(vote, answers) for vote in votes if not is_blank(vote)).most_common()
        if not count:
            raise Dropped("no label")
        if count[0][0] == "tie" or (len(count) > 1 and count[0][1] == count[1][1]):
            raise Dropped("tie")
        return int(count[0][0] == "second")

    def _vote(self, value: Any, answers: list[str]) -> str:
        spelt = _spelling(value)
        if self._given.get(spelt) in ("first", "second", "tie"):
            return self._given[spelt]
        if spelt in _TIES.split():
            return "tie"
        if not self._own_sides and (side := _named_side(spelt, answers)):
            return side
        shown = str(value).strip()[:40]
        raise Unclear(
            f"the winner '{shown}' is unclear. Say what each value means, such as data.labels.first=1 "
            f"data.labels.second=2 data.labels.tie=0, where the first answer is {answers[0]}."
        )


def _named_side(spelt: str, answers: list[str]) -> str | None:
    """A number counts only where the columns carry it: 1 is response_1, and says nothing about response_a."""
    tags = [tag(column) for column in answers]
    if len(answers) == 2:
        for side, column, letter in zip(_SIDES, answers, tags, strict=True):
            if spelt == normal(column) or (letter and spelt in (letter, f"model{letter}")):
                return side
    if tags in (["a", "b"], ["1", "2"], ["0", "1"]) or not any(tags):
        return next((side for side, spellings in _SIDES.items() if spelt in spellings), None)
    return None

"""Thumbs, ratings and winners. A value with no certain meaning is an error, never a guess."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from alignment.data import scales
from alignment.data.names import polarity, tag
from alignment.data.records import Dropped, Malformed, Unclear
from alignment.data.values import Fields, as_list, flag, is_short, is_withdrawn, normal, parsed, spelling
from alignment.data.values import is_blank as is_blank
from alignment.data.values import number as number
from alignment.errors import UserError
from alignment.recipe.data_schema import Labels

_GOOD = "up thumbsup thumbup upvote good like liked positive pos desirable helpful preferred chosen + 👍"
_BAD = """down thumbsdown thumbdown downvote bad dislike disliked negative neg undesirable unhelpful nothelpful
nonpreferred notpreferred dispreferred rejected 👎"""
_THUMBS = dict.fromkeys(_GOOD.split(), "good") | dict.fromkeys(_BAD.split(), "bad")
_MEANT = ("good", "bad", "tie")
_TIES = ("tie", "tied", "draw", "equal", "same", "both", "neither", "bothbad", "bothgood", "tiebothbad", "=")
_SIDES = ("first", "second", *"345678")
_PLACES = {"first": 0, "left": 0, "second": 1, "right": 1} | {letter: place for place, letter in enumerate("abcdefgh")}
_SIDE = re.compile(
    r"\[*(?:model|response|answer|output|completion|option|candidate|assistant)?"
    r"(\d|[a-h]|first|second|left|right)(?:(?:is)?better|wins)?[\].]*"
)
_VOTE_KEYS = ("value", "rating", "score", "label", "selected", "choices", "choice", "thumb", "thumbs", "vote")
_MOST_SEEN = 1000

Cells = Sequence[tuple[str, Any]]  # Columns with their values.


class UnknownLabel(Unclear):
    """Its message is written when it is shown, so that it can draw on the labels that were read since."""

    def __init__(self, explain: Callable[[], str]) -> None:
        self._explain = explain

    def __str__(self) -> str:
        return self._explain()


def votes(value: Any) -> list[Any]:
    """The verdicts in a cell: itself, or those of the raters that an annotation tool lists in it."""
    value = parsed(value)
    if isinstance(value, list):
        return [
            vote
            for item in value
            for vote in (votes(item) if isinstance(item, list | dict) else [item])
            if not is_blank(vote)
        ]
    if not isinstance(value, dict):
        return [] if is_blank(value) else [value]
    if not any(normal(str(key)) in _VOTE_KEYS for key in value):
        return [value] if Fields(value).left else []
    cast, status = parsed(Fields(value).take(*_VOTE_KEYS)), parsed(value.get("status"))
    if isinstance(cast, list) and isinstance(status, list):  # Arrow's way to hold a list of objects.
        return votes([{"value": vote, "status": state} for vote, state in zip(cast, status, strict=False)])
    return [] if is_withdrawn(value) else votes([cast])


def rating(value: Any) -> float | None:
    """A cell's number, or the mean of its raters'."""
    cast = votes(value)
    numbers = [found for vote in cast if (found := number(vote)) is not None]
    return sum(numbers) / len(numbers) if numbers and len(numbers) == len(cast) else None


def score(value: Any) -> float | None:
    """None for an answer that nobody scored."""
    if not votes(value) or str(value).strip().lower() in ("n/a", "na", "nan"):
        return None
    if (found := rating(value)) is None:
        raise Malformed(f"the score {str(value)[:40]!r} is not a number")
    return found


def _word(value: Any) -> str:
    """A label's spelling, also where it was typed as a sentence or in full-width letters."""
    return spelling(unicodedata.normalize("NFKC", value).strip().rstrip(".!。") if isinstance(value, str) else value)


def usual_thumb(value: Any, negated: bool = False) -> str | None:
    """A yes is bad in a column such as `thumbs_down`. Words that carry their own sense keep it."""
    spelt = _word(value)
    if (said := flag(spelt)) is not None:
        return "good" if said != negated else "bad"
    # A cross may be a tick or a no, but under a name that negates it is never praise.
    return "bad" if spelt == ("x" if negated else "-1") else _THUMBS.get(spelt)


def is_thumb(value: Any) -> bool:
    return is_short(value) and usual_thumb(value) is not None


def is_one_hot(value: Any) -> bool:
    """A flag for each of two answers, and perhaps one for a tie, of which just one is set."""
    said = list(map(flag, value)) if isinstance(value := parsed(value), list) else []
    return len(said) in (2, 3) and None not in said and said.count(True) == 1


def names_a_side(spelt: str) -> bool:
    return spelt in _TIES or bool(_SIDE.fullmatch(spelt))


class LabelReader:
    """Reads one table's labels, and remembers enough of them to tell their scale."""

    def __init__(self, labels: Labels) -> None:
        self.threshold = labels.threshold
        self._labels = labels
        self._given: dict[str, str] = {}
        self._seen: dict[str, Any] = {}
        for meaning in ("good", "bad", "first", "second", "tie"):
            for value in as_list(getattr(labels, meaning)):
                if (earlier := self._given.setdefault(spelling(value), meaning)) != meaning:
                    raise UserError(f"'{value}' is in both data.labels.{earlier} and data.labels.{meaning}.")
        # Whoever says that 5 is good, or that "no" is, has a scale of their own, on which 1 and "yes" may be bad.
        self._own_scale = any(
            number(spelt) is not None or usual_thumb(spelt) not in (None, meaning)
            for spelt, meaning in self._given.items()
            if meaning in ("good", "bad")
        )
        self._own_sides = bool({"first", "second"} & set(self._given.values()))

    def is_rating(self, value: Any) -> bool:
        """Whether this is a number that the user gave no meaning."""
        return self.threshold is None and not self._given and rating(value) is not None

    def is_tie(self, value: Any) -> bool:
        return self._given.get(spelling(value)) == "tie"

    def _meet(self, cast: list[Any]) -> list[Any]:
        for value in cast:
            if len(self._seen) < _MOST_SEEN:
                self._seen.setdefault(spelling(value), value)
        return cast

    def thumb(self, value: Any, negated: bool = False) -> bool:
        """Several raters decide by majority."""
        return _majority([self._meaning(vote, negated) for vote in self._meet(votes(value))]) == "good"

    def verdict(self, cells: Cells) -> bool:
        """The thumb in one column, or in two that are ticked for up and for down."""
        if len(cells) == 1:
            return self.thumb(cells[0][1], polarity(cells[0][0]) < 0)
        ticked = [name for name, value in cells if self._is_ticked(value, polarity(name) < 0)]
        return bool(_majority([polarity(name) > 0 for name in ticked]))

    def _is_ticked(self, value: Any, negated: bool) -> bool:
        return bool(votes(value)) and (spelling(value) == "x" or self.thumb(value, negated) != negated)

    def _meaning(self, value: Any, negated: bool) -> str:
        if self._given and (meaning := self._given.get(spelling(value)) or self._given.get(_word(value))) in _MEANT:
            return str(meaning)
        if self.threshold is not None and (found := number(value)) is not None:
            return "good" if (found >= self.threshold) != negated else "bad"
        signed = self.threshold is None and all(n in self._seen and n not in self._given for n in ("0", "-1"))
        if signed or self._own_scale or (meaning := usual_thumb(value, negated)) is None:
            raise UnknownLabel(lambda: self._scale(lambda seen: self._usual(seen, negated)).of_thumbs(value, negated))
        return meaning

    def _usual(self, value: Any, negated: bool) -> str | None:
        if self.threshold is not None and (found := number(value)) is not None:
            return "good" if (found >= self.threshold) != negated else "bad"
        return None if self._own_scale else usual_thumb(value, negated)

    def _scale(self, usual: Callable[[Any], str | None]) -> scales.Scale:
        seen = [(value, usual(value)) for spelt, value in self._seen.items() if spelt not in self._given]
        return scales.Scale(self._labels, seen)

    def winner(self, votes: list[Any], answers: list[str], aliases: Sequence[Sequence[Any]] = ()) -> int:
        """The place of the answer with more votes than any other and than a tie.

        `aliases` has, for each answer, what else in its row stands for it: its text, and the model that wrote it.
        """
        cast = self._meet([vote for vote in votes if not is_blank(vote)])
        return _SIDES.index(_majority([self._vote(vote, answers, aliases) for vote in cast]))

    def _vote(self, value: Any, answers: list[str], aliases: Sequence[Sequence[Any]]) -> str:
        if (given := self._given.get(spelling(value))) in ("first", "second", "tie"):
            return given
        if len(aliases) > 2 and len(answers) == 1 and number(value) is not None:
            raise Malformed(f"a winner picks one of two answers, and there are {len(aliases)}")
        if side := self._usual_side(value, answers):
            return side
        named = [side for side, names in zip(_SIDES, aliases, strict=False) if value in names]
        if named:
            return named[0] if len(named) == 1 else "tie"
        raise UnknownLabel(
            lambda: self._scale(lambda seen: self._usual_side(seen, answers)).of_winners(value, answers[0])
        )

    def _usual_side(self, value: Any, answers: list[str]) -> str | None:
        spelt = spelling(value)
        return "tie" if spelt in _TIES else None if self._own_sides else _named_side(spelt, answers)

    def ticked(self, cells: Cells, answers: list[str]) -> int:
        """The place of the winner, from a flag for each answer, or from one answer's flag alone."""
        if len(cells) == 1 and isinstance(hot := parsed(cells[0][1]), list):
            places = [place if place < max(2, len(answers)) else "tie" for place, each in enumerate(hot) if flag(each)]
            return int(_majority(places))
        if len(cells) == 1 and (self._own_sides or is_blank(cells[0][1])):
            return self.winner([cells[0][1]], answers)
        said = [None if is_blank(value) else flag(value) for _, value in cells]
        for (name, value), ticked in zip(cells, said, strict=True):
            if ticked is None and not is_blank(value):
                raise Malformed(f"'{name}' is {str(value)[:40]!r}, and neither yes nor no")
        if None in (tags := [tag(name, "wins") for name, _ in cells]):
            raise Malformed(f"'{cells[0][0]}' is not a list of flags, as it is in other rows")
        sides = [[*map(tag, answers)].index(own) for own in tags]
        if said == [False] and len(answers) == 2:
            return 1 - sides[0]
        return int(_majority([place for place, ticked in zip(sides, said, strict=True) if ticked]))


def all_votes(cells: Cells) -> list[Any]:
    return [vote for _, cell in cells for vote in votes(cell)]


def _majority(cast: list[Any]) -> Any:
    count = Counter(cast).most_common(2)
    if not count:
        raise Dropped("no label")
    if count[0][0] == "tie" or (len(count) > 1 and count[0][1] == count[1][1]):
        raise Dropped("tie")
    return count[0][0]


def _named_side(spelt: str, answers: list[str]) -> str | None:
    """A number counts only where the columns carry it: 1 is response_1, and says nothing about response_a."""
    tags = [tag(column) for column in answers]
    word = match[1] if (match := _SIDE.fullmatch(spelt)) else None
    if len(answers) > 1:
        for side, column, letter in zip(_SIDES, answers, tags, strict=False):
            if normal(column) in (spelt, normal(spelt) if number(spelt) is None else None) or (
                letter and word == letter
            ):
                return side
    in_order = tags in (["a", "b"], ["1", "2"], ["0", "1"]) or not any(tags)
    if word in _PLACES and in_order and (len(answers) == 1 or _PLACES[word] < len(answers)):
        return _SIDES[_PLACES[word]]
    return None

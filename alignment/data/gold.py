"""A row's gold answer, which a reward or a judge may hold a reply to."""

import json
import re
from collections.abc import Iterable
from typing import Any

from alignment.data import labels, turns
from alignment.data.names import negates, role_of
from alignment.data.records import Malformed, Turn
from alignment.data.values import normal

# Among a prepared row's columns: its gold turn, unless a column's name already says where that is.
STORED = "__gold__"
NAMES = ("gold_answer", "answer", "solution", "ground_truth")  # That a function may take it by.
CURE = "End each conversation with its gold answer, or name the column that holds it: data.columns.completion=NAME."
_GOLD = re.compile(
    "(?:gold|groundtruth|reference|expected|correct|final|true)(?:answer|solution|output)|gold|groundtruth"
)
_ORDER = ("answer", "target", "solution")  # A short answer goes before a worked one.


def as_turn(value: Any) -> Turn | None:
    """A cell that holds one answer: as text, a number, a turn, or a list of one of those."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None or value != value or (isinstance(value, list) and not any(map(turns.is_turn, value))):
        return None
    try:
        return answer_in(turns.turns(value, "assistant"))
    except Malformed:  # Such as an object of test cases, which a function can still take by its column's name.
        return None


def answer_in(conversation: list[Turn]) -> Turn | None:
    """Its last turn, if that is an answer which is meant to be learnt."""
    last = conversation[-1] if conversation else {}
    is_good = last.get("role") == "assistant" and last.get("weight") != 0
    return dict(last) if is_good and (last["content"].strip() or last.get("tool_calls")) else None


def of_columns(columns: dict[str, Any]) -> Turn | None:
    """From the columns of a prepared row, of any release."""
    if STORED in columns:
        return columns[STORED]
    names = [name for name in columns if _GOLD.fullmatch(normal(name))]
    answers = [name for name in columns if role_of(name) == "completion"]
    if answers and not _is_rated_down(columns):
        names += sorted(answers, key=lambda name: (*_ORDER, normal(name)).index(normal(name)))
    return next(filter(None, (as_turn(columns[name]) for name in names)), None)


def with_gold(columns: dict[str, Any], answer: Turn | None) -> dict[str, Any]:
    """`answer` is the one that the row's conversation gives. It counts where no column holds another."""
    if answer is None or STORED in columns or of_columns(columns) or _is_rated_down(columns):
        return columns
    return columns | {STORED: answer}


def column_names(rows: Iterable[str]) -> list[str]:
    """Of prepared rows' columns, as JSON. `STORED` is among them if any row has a gold answer."""
    names: dict[str, None] = {}
    for columns in map(json.loads, rows):
        names |= dict.fromkeys(name for name in columns if name != STORED)
        if STORED not in names and of_columns(columns):
            names[STORED] = None
    return list(names)


def _is_rated_down(columns: dict[str, Any]) -> bool:
    return any(
        labels.usual_thumb(vote, negates(name)) == "bad"
        for name, value in columns.items()
        if role_of(name) == "label"
        for vote in labels.votes(value)
    )

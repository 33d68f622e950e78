"""Checks that each piece of a conversation is in its rendering exactly once.

A short piece, such as the result "4", is found in almost any text. So a stand-in is rendered as well, which has the
conversation's outline and a unique word for each piece. Most rows share their outline, and with it that rendering.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from alignment.data.image_marks import marks_in, split
from alignment.data.reasoning import REASONING
from alignment.data.records import Turn
from alignment.data.template import Tools, stand_in_tool

LEFT_OUT, REPEATED, CHANGED = "leaves out", "repeats", "changes"
ANSWER, CALL, RESULT, QUESTION = "an answer", "a tool call", "a tool result", "a user turn"
LAST_REASONING, EARLIER_REASONING = "an answer's reasoning", "the reasoning of earlier turns"
ASIDE, IMAGE = "the text beside a tool call", "an image"
_TEXT_OF = {"system": "a system turn", "user": QUESTION, "assistant": ANSWER, "tool": RESULT}
_WORD = re.compile(r"Qz(\d+)zQ")


class Fault(NamedTuple):
    fate: str
    piece: str
    turn: int

    @property
    def spoils(self) -> bool:
        """Whether what remains would teach something that the row does not say."""
        if self.fate == CHANGED:
            return self.piece == ANSWER
        return self.fate == LEFT_OUT and self.piece in (QUESTION, ANSWER, CALL, RESULT, IMAGE)

    def __str__(self) -> str:
        return f"template {self.fate} {self.piece}"


class _Outline(NamedTuple):
    role: str
    text: bool
    reasoning: bool = False
    name: bool = False
    answers: int | None = None  # The number of the call that a result names.
    calls: tuple[tuple[int | None, type], ...] = ()  # Each one's number, if it has an id, and its arguments' type.


Outline = tuple[tuple[_Outline, ...], int]


def outline(turns: list[Turn], tools: Tools) -> Outline:
    """All that a template branches on, short of reading the text."""
    ids: dict[str, int] = {}

    def number(name: Any) -> int | None:
        return None if name is None else ids.setdefault(str(name), len(ids))

    def of(turn: Turn) -> _Outline:
        calls = tuple((number(c.get("id")), type(c["function"].get("arguments"))) for c in turn.get("tool_calls", ()))
        text = bool(turn["content"].strip())
        return _Outline(turn["role"], text, REASONING in turn, "name" in turn, number(turn.get("tool_call_id")), calls)

    return tuple(map(of, turns)), len(tools or ())


def miscounted(outlined: Outline, render: Callable[[list[Turn], Tools], str]) -> list[Fault]:
    """The pieces that `render` does not write exactly once, in any conversation of this outline."""
    pieces: list[tuple[str, int]] = []

    def word(piece: str, turn: int) -> str:
        pieces.append((piece, turn))
        return f"Qz{len(pieces) - 1}zQ"

    turns = []
    for index, own in enumerate(outlined[0]):
        text = word(_text_piece(own.role, bool(own.calls)), index) if own.text else ""
        turn: Turn = {"role": own.role, "content": text}
        if own.reasoning:
            turn[REASONING] = word(_reasoning_piece(index, len(outlined[0])), index)
        if own.name:  # A result's name only repeats that of its call.
            turn["name"] = "f" if own.role == "tool" else word("a speaker's name", index)
        if own.answers is not None:
            turn["tool_call_id"] = f"call{own.answers:05}"
        for number, kind in own.calls:
            value = word(CALL, index)
            arguments = value if kind is str else [value] if kind is list else {"a": value}
            call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
            turn.setdefault("tool_calls", []).append(call if number is None else call | {"id": f"call{number:05}"})
        turns.append(turn)
    tools = [stand_in_tool(word("a tool's definition", -1)) for _ in range(outlined[1])]
    counts = Counter(map(int, _WORD.findall(render(turns, tools or None))))
    return [
        Fault(REPEATED if counts[number] else LEFT_OUT, piece, turn)
        for number, (piece, turn) in enumerate(pieces)
        # A template may name a tool both where it defines it and where it lists the tools.
        if counts[number] != 1 and not (turn < 0 and counts[number])
    ]


def changed(turns: list[Turn], text: str, known: list[Fault]) -> Iterator[Fault]:
    """The pieces that a template has cut or rewritten because of what they say. White space and quoting may differ."""
    place, squeezed = 0, None
    for index, turn in enumerate(turns):
        passages = (("content", part) for part in split(turn.get("content", "")) if isinstance(part, str))
        for key, passage in ((REASONING, turn.get(REASONING, "")), *passages):
            if not (said := passage.strip()):
                continue
            if (found := text.find(said, place)) >= 0:
                place = found
                continue
            if key == REASONING:
                piece = _reasoning_piece(index, len(turns))
            else:
                piece = _text_piece(turn["role"], "tool_calls" in turn)
            if Fault(LEFT_OUT, piece, index) in known:
                continue
            squeezed = squeezed or "".join(text.split())
            spellings = (said, json.dumps(said, ensure_ascii=False)[1:-1])
            if not any("".join(spelling.split()) in squeezed for spelling in spellings):
                yield Fault(CHANGED, piece, index)


def lost_images(turns: list[Turn], text: str) -> Iterator[Fault]:
    """The images that `text` has less often than `turns`, or more."""
    given = [(mark, index) for index, turn in enumerate(turns) for mark in marks_in(turn["content"])]
    surplus = Counter(marks_in(text))
    surplus.subtract(mark for mark, _ in given)
    return (Fault(REPEATED if surplus[mark] > 0 else LEFT_OUT, IMAGE, index) for mark, index in given if surplus[mark])


def _text_piece(role: str, has_calls: bool) -> str:
    return ASIDE if has_calls else _TEXT_OF[role]


def _reasoning_piece(index: int, turns: int) -> str:
    return LAST_REASONING if index == turns - 1 else EARLIER_REASONING

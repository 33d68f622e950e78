"""Reasoning as a part of a turn: taken out of inline tags, and put where a template wants it."""

import functools
import re
from typing import NamedTuple

from alignment.data.records import Turn
from alignment.data.template import ASKED, CALL, PROBE, Template

REASONING = "reasoning_content"
_TYPED = "typed_reasoning"  # The block with its tags and spacing, where it is to stay as the data has it.
_KEYS = (REASONING, "thinking", "reasoning")
_TRACE = "Qz7trace7zQ"


class Tags(NamedTuple):
    """What stands before and after reasoning, with its usual white space."""

    before: str
    after: str

    @property
    def opening(self) -> str:
        return self.before.strip()

    @property
    def closing(self) -> str:
        return self.after.strip()


THINK = Tags("<think>\n", "\n</think>\n\n")
# Tags such as <reasoning> are left alone: they are a format that a prompt asks for, and no model's own.
SPELLINGS = (
    THINK,
    Tags("<thinking>\n", "\n</thinking>\n\n"),
    Tags("<thought>\n", "\n</thought>\n\n"),
    Tags("<seed:think>", "</seed:think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought\n", "\n<channel|>"),
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),
)
_BLOCK = re.compile(
    "|".join(rf"\s*{re.escape(tags.opening)}(.*?)(?:{re.escape(tags.closing)}\s*|\Z)" for tags in SPELLINGS),
    re.DOTALL | re.IGNORECASE,
)


def without_reasoning(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key not in (*_KEYS, _TYPED)}


def split_reasoning(text: str, opened: bool = False) -> tuple[str, str]:
    """A reply's reasoning and its answer. `opened`: its prompt ended with an opening tag.

    Reasoning that never ends leaves no answer.
    """
    if block := _BLOCK.match(text):
        return block[block.lastindex or 0].strip(), text[block.end() :].strip()
    for tags in SPELLINGS:
        trace, closed, answer = text.partition(tags.closing)
        if closed and opened:
            return trace.strip(), answer.strip()
    return (text.strip(), "") if opened else ("", text.strip())


def reasoning_and_answer(turn: Turn) -> tuple[str, str]:
    """Of an answer in the data, which may have been written after an opening tag that it does not show."""
    text = turn["content"] or ""
    inline, answer = split_reasoning(text, THINK.closing in text and THINK.opening not in text)
    return next(filter(None, map(turn.get, _KEYS)), inline).strip(), answer


class Reasoning:
    """How one template, with its arguments, treats reasoning. Each probe is made when a row first needs it."""

    def __init__(self, template: Template) -> None:
        self._template = template
        source = template.source
        self.tags = next((tags for tags in SPELLINGS if tags.closing in source or tags.opening in source), None)

    def parted(self, turn: Turn) -> Turn:
        """The turn with all its reasoning under one key, and none in its text."""
        content = turn["content"]
        given = next(filter(None, map(turn.get, _KEYS)), "")
        typed, inline = self._block(content, bool(given)) if turn["role"] == "assistant" else ("", "")
        if not given and not typed:
            return turn
        traces = dict.fromkeys(trace.strip() for trace in (given, inline))
        parted = without_reasoning(turn) | {"content": content[len(typed) :]}
        if trace := "\n\n".join(filter(None, traces)):
            parted[REASONING] = trace
        tags = self.tags
        in_own_tags = tags is None or (typed.startswith(tags.opening) and typed.rstrip().endswith(tags.closing))
        return parted | {_TYPED: typed} if typed and in_own_tags and trace == inline.strip() else parted

    def _block(self, content: str, has_other: bool) -> tuple[str, str]:
        """The reasoning that opens `content`, with its tags and without."""
        if block := _BLOCK.match(content):
            return block[0], block[block.lastindex or 0]
        # A reply has no opening tag if its prompt ended with one.
        for tags in (self.tags or THINK, THINK):
            trace, closed, rest = content.partition(tags.closing)
            in_a_sentence = tags != self.tags and rest[:1] not in "\r\n"
            if closed and not has_other and not in_a_sentence and tags.opening not in trace:
                return content[: len(content) - len(rest.lstrip())], trace
        return "", ""

    def spelt(self, turn: Turn) -> Turn:
        """A parted turn as the template takes it."""
        if REASONING not in turn and _TYPED not in turn:
            return turn
        bare = without_reasoning(turn)
        if self.key is None and turn["role"] == "assistant":
            if _TYPED not in turn and self._is_removed:  # Or the white space after it would stay behind.
                return bare
            block = self.lead_in(self._left_open, turn) if self._left_open else self._written(turn)
            return bare | {"content": block + turn["content"]}
        return bare | {self.key or REASONING: turn[REASONING]} if REASONING in turn else bare

    def _written(self, turn: Turn) -> str:
        return str(turn.get(_TYPED) or turn[REASONING].join(self.tags or THINK))

    def invents_tags(self, turn: Turn) -> bool:
        """Whether the turn's reasoning gets tags that neither the data nor the template has."""
        return REASONING in turn and _TYPED not in turn and self.tags is None and self.key is None

    def _answer(self, calls: bool, **parts: str) -> Turn:
        said: Turn = {"content": "", "tool_calls": [CALL]} if calls else {"content": PROBE}
        return {"role": "assistant", **said, **parts}

    @functools.cached_property
    def key(self) -> str | None:
        """The key under which the template reads reasoning. None if it has to be a part of the text."""
        for key in _KEYS:
            answers = (self._answer(calls, **{key: _TRACE}) for calls in (False, True))
            if any(_TRACE in self._template.tried([ASKED, answer]) for answer in answers):
                return key
        return REASONING if self._is_closed(self._served) else None  # As text, it would make a second block.

    @functools.cached_property
    def _is_removed(self) -> bool:
        """Whether the template cuts reasoning out of the text of even the last answer."""
        inline = {"role": "assistant", "content": _TRACE.join(self.tags or THINK) + PROBE}
        return _TRACE not in self._template.tried([ASKED, inline])

    @functools.cached_property
    def _served(self) -> str:
        return self._template.tried([ASKED], generation=True)

    @functools.cached_property
    def _reasoned(self) -> dict[bool, str]:
        """A last answer that has reasoning, by whether it calls a tool."""
        answers = {calls: self._answer(calls, **{REASONING: _TRACE}) for calls in (False, True)}
        return {calls: self._template.tried([ASKED, self.spelt(answer)]) for calls, answer in answers.items()}

    def shown(self, answer: Turn, text: str, start: int) -> bool:
        """Whether `answer`, the last turn, has its reasoning and the end of it in `text`, from `start` on."""
        if REASONING not in answer:
            return not self._left_open
        return _TRACE in self._reasoned["tool_calls" in answer] and text.find(answer[REASONING], start) >= 0

    def _is_closed(self, served: str) -> bool:
        return self.tags is not None and served.rstrip().endswith(self.tags.closing)

    @functools.cached_property
    def is_off(self) -> bool:
        """Whether the prompt for a reply has already passed the place of reasoning."""
        served, reasoned = self._served, self._reasoned[False]
        passed = _TRACE in reasoned and not reasoned.startswith(served)
        return self._is_closed(served) or (passed and self._plain.startswith(served))

    @functools.cached_property
    def _plain(self) -> str:
        return self._template.tried([ASKED, self._answer(False)])

    @functools.cached_property
    def _left_open(self) -> str:
        """What precedes an answer, if the template opens a reasoning block there that the text has to close."""
        head = self._plain.partition(PROBE)[0] if self.tags else ""
        return head if self.tags and head.rstrip().endswith(self.tags.opening) else ""

    @functools.cached_property
    def switch(self) -> str | None:
        """The argument that turns reasoning on when true and off when false, unless the user has set it."""
        template, is_off = self._template, self.is_off
        turned = {
            name: Reasoning(Template(template.tokenizer, template.args | {name: is_off})) for name in template.variables
        }
        names = sorted(name for name, each in turned.items() if each._served and each.is_off != is_off)
        return None if not names or {*template.args, *template.defaults}.intersection(names) else names[0]

    def lead_in(self, served: str, answer: Turn) -> str:
        """What a model writes between `served` and the text of `answer`, for a template that does not write it."""
        tags, trace = self.tags, answer.get(REASONING, "")
        if tags is None or self._is_closed(served):
            return ""
        if not served.rstrip().endswith(tags.opening):
            return trace and self._written(answer)
        if _TYPED in answer:
            return self._written(answer).removeprefix(tags.opening).lstrip("\n")
        # Also without a trace, or the answer would be trained as reasoning that never ends.
        after = tags.after if served.endswith("\n") else tags.closing
        return str(trace + after).lstrip("\n")

    @functools.cached_property
    def frame(self) -> tuple[Tags | None, str]:
        """What a reply has around its reasoning, and what opens a reply that has none."""
        served = self._served
        before, shown, rest = self._reasoned[False].removeprefix(served).partition(_TRACE)
        lead = self._plain.removeprefix(served).partition(PROBE)[0] if self._plain.startswith(served) else ""
        if self.key and shown and self._reasoned[False].startswith(served):
            return Tags(before, rest.partition(PROBE)[0]), lead
        return self.tags, lead

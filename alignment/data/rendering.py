"""Conversations as the text that serving would render, with the places where the assistant speaks.

Answers are found by rendering the conversation up to each of them, so templates need no generation markers.
"""

import copy
import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from alignment.data import formats, pieces
from alignment.data.reasoning import REASONING, Reasoning, without_reasoning
from alignment.data.records import Dropped, Ledger, Malformed, Record, Turn
from alignment.data.template import ASKED, MARKER_IN_TEXT, PROBE, Template, Tools
from alignment.data.tokenizer import Chat, control_tokens, expects_bos

Span = tuple[int, int]
Form = Literal["whole", "served", "answered"]  # Rendered as it stands, for a reply, or for a reply and with it.


class Unaligned(Exception):
    """The template writes an earlier answer differently once later turns follow it."""


class Renderer:
    def __init__(self, chat: Chat, keep_markers: bool, ledger: Ledger) -> None:
        tokenizer = chat.tokenizer
        self._ledger = ledger
        self._stops: list[str] = tokenizer.convert_ids_to_tokens(chat.terminators)
        self._bos: str = tokenizer.bos_token if expects_bos(tokenizer) else ""
        self._markers = None
        if not keep_markers and not chat.raw:
            self._markers = re.compile("|".join(map(re.escape, sorted({*self._stops, *control_tokens(tokenizer)}))))
        self._counted: dict[str, set[int]] = defaultdict(set)
        self._with_args = functools.lru_cache(64)(self._variant)
        self._use(Template(tokenizer, spelling=lambda: chat.vision.spelling))

    def _use(self, template: Template) -> None:
        self.template, self._reasoning = template, Reasoning(template)
        self._miscounted = functools.lru_cache(1024)(self._render_stand_in)

    def _variant(self, args: str) -> "Renderer":
        variant = copy.copy(self)
        variant._use(Template(self.template.tokenizer, json.loads(args), self.template.spelling))
        return variant

    def for_row(self, record: Record) -> "Renderer":
        """The renderer that passes the row's own arguments to the template."""
        args = {}
        for name, value in (record.template_args or {}).items():
            if name not in self.template.variables:
                self._count(record, f"The template never reads {name[:40]!r} of chat_template_kwargs")
            elif value is not None:
                args[name] = value
        self._refuse_markers(args)
        return self._with_args(json.dumps(args, default=str)) if args else self

    def for_answers(self, record: Record, answers: Iterable[Turn]) -> "Renderer":
        """The renderer that has room for the reasoning of `answers`, unless the user has turned reasoning off."""
        reasoned = any(REASONING in answer for answer in answers)
        if not (switch := self._reasoning.switch) or reasoned != self._reasoning.is_off:
            return self
        if not reasoned:
            if not self._turned_off(switch, record.prompt[:1]):
                self._count(
                    record,
                    "Answers without reasoning are trained with thinking on, which can teach the model to skip it. "
                    f"model.template_args.{switch}=false trains, evaluates and serves it with thinking off",
                )
            return self
        self._count(
            record,
            f"Answers with reasoning are rendered with {switch}=true, since the template has no room for it otherwise. "
            f"model.template_args.{switch}=true makes that the model's default",
        )
        return self._with_args(json.dumps(self.template.args | {switch: True}))

    def _turned_off(self, switch: str, opening: list[Turn]) -> bool:
        """Whether a system turn has done what the argument would, as SmolLM3's `/no_think` does."""
        if not opening or opening[0]["role"] != "system":
            return False
        turns, off = [*opening, ASKED], self._with_args(json.dumps(self.template.args | {switch: False}))
        return self.template.tried(turns, generation=True) == off.template.tried(turns, generation=True) != ""

    def _count(self, record: Record, remark: str) -> None:
        """Once a row, though KTO makes several records of one."""
        counted = self._counted[remark]
        self._ledger.note(remark, len(set(record.rows) - counted))
        counted.update(record.rows)

    def render(self, turns: list[Turn], tools: Tools, generation: bool = False) -> str:
        return self.template.render(list(map(self._reasoning.spelt, turns)), tools, generation)

    def plain(self, text: str) -> str:
        """A document with one BOS, if the model expects it, and one terminator."""
        text = self._bos + text.removeprefix(self._bos)
        return text if text.rstrip().endswith(tuple(self._stops)) else text + self._stops[-1]

    def adapt(self, record: Record) -> tuple[list[Turn], list[list[Turn]], Tools]:
        """The record's turns in a form that the template can show in full."""
        prompt, tools = [self._clean(turn, record) for turn in record.prompt], record.tools
        answers = [[self._clean(turn, record) for turn in answer] for answer in record.answers]
        self._refuse_markers(tools)
        if (tools or any(map(_uses_tools, [prompt, *answers]))) and not self.template.has_tools:
            self._ledger.note("The template has no place for tools, so they are written into the turns as text")
            prompt, answers = _tools_as_text(prompt), [_tools_as_text(answer) for answer in answers]
            if tools:
                system = prompt.pop(0)["content"] if prompt[0]["role"] == "system" else ""
                listing = formats.TOOLS_HEADING + json.dumps(tools, ensure_ascii=False)
                prompt.insert(0, {"role": "system", "content": f"{system}\n\n{listing}" if system else listing})
            tools = None
        if len(prompt) > 1 and prompt[0]["role"] == "system" and not self.template.has_system:
            self._ledger.note("The template has no system turn, so that text opens the first user turn")
            system, first = prompt[0]["content"], prompt[1]
            prompt[:2] = [first | {"content": f"{system}\n\n{first['content']}"} if system else first]
        return prompt, answers, tools

    def _clean(self, turn: Turn, record: Record) -> Turn:
        """With its reasoning apart, and without a terminator or BOS typed by hand, which the template would double."""
        content = turn["content"]
        if self._bos:
            content = content.removeprefix(self._bos)
        while turn["role"] == "assistant" and (stop := next(filter(content.rstrip().endswith, self._stops), None)):
            if not (content := content.rstrip().removesuffix(stop)).strip():
                raise Dropped("empty answer")
        turn = self._reasoning.parted(turn if content == turn["content"] else turn | {"content": content})
        if self._reasoning.invents_tags(turn):
            self._count(record, "The template has no place for reasoning, so it opens the answer in <think> tags")
        self._refuse_markers([turn.get(REASONING), *without_reasoning(turn).values()])
        return turn

    def _refuse_markers(self, value: Any) -> None:
        if self._markers and value and any(map(self._markers.search, _strings(value))):
            raise Dropped(MARKER_IN_TEXT)

    def answered(self, prompt: list[Turn], served: str, answer: list[Turn], tools: Tools) -> str:
        """`served`, the prompt as generation sees it, then the answer through its terminator."""
        text = self.render(prompt + answer, tools)
        if not text.startswith(served) or not self._reasoning.shown(answer[-1], text, len(served)):
            text = self._continue(prompt, served, answer[-1], tools)
        return text[: self._end(text, len(served))]

    def _continue(self, prompt: list[Turn], served: str, answer: Turn, tools: Tools) -> str:
        """Some templates show the system text, or open a reasoning block, only when they ask for a reply.

        Others remove reasoning from every answer, since only earlier ones come to them in serving.
        """
        whole = self.render([*prompt, without_reasoning(answer)], tools)
        lead_in = self._reasoning.lead_in(served, answer)
        if whole.startswith(served):
            return served + lead_in + whole[len(served) :]
        self._ledger.note(
            "The template writes a prompt differently once it is answered; the unanswered form is trained"
        )
        # Where earlier turns make the difference, the answer is as it would be after a plain question.
        plain = self.render([ASKED], tools, generation=True)
        if prompt != [ASKED] and (cue := plain.rpartition(ASKED["content"])[2]) and served.endswith(cue):
            return served + self.answered([ASKED], plain, [answer], tools)[len(plain) :]
        head = self.render([*prompt, {"role": "assistant", "content": PROBE}], tools).rpartition(PROBE)[0]
        start = len(os.path.commonprefix([head, whole]))
        if head[start:].strip():
            raise Malformed("the chat template writes this answer so that it cannot be told from its prompt")
        opener = served[len(head) :] if served.startswith(head) else ""
        gap = " " if head[:start].endswith(" ") and not served.endswith((" ", "\n")) else ""
        return served + gap + lead_in + whole[start:].removeprefix(opener)

    def _end(self, text: str, start: int) -> int:
        for stop in self._stops:
            if (found := text.rfind(stop, start)) >= 0:
                return found + len(stop)
        return len(text.rstrip())  # A tool call may end with a marker of its own.

    def spans(self, turns: list[Turn], tools: Tools, whole: str) -> Iterator[Span]:
        """Where each trained answer stands in `whole`, the rendering of `turns`."""
        for index in trained_turns(turns):
            served = self.render(turns[:index], tools, generation=True)
            through = whole if index == len(turns) - 1 else self.render(turns[: index + 1], tools)
            end = self._end(through, len(served))
            aligned = whole.startswith(served) and whole.startswith(through[:end])
            if not aligned or not self._reasoning.shown(turns[index], through, len(served)):
                raise Unaligned
            yield len(served), end

    def faults(self, turns: list[Turn], tools: Tools, text: str, form: Form) -> list[pieces.Fault]:
        """The pieces of `turns` that are not exactly once in `text`, their rendering."""
        known = self._miscounted(pieces.outline(turns, tools), form)
        return [*known, *pieces.changed(turns, text, known), *pieces.lost_images(turns, text)]

    def _render_stand_in(self, outline: pieces.Outline, form: Form) -> list[pieces.Fault]:
        def render(turns: list[Turn], tools: Tools) -> str:
            if form != "answered":
                return self.render(turns, tools, generation=form == "served")
            return self.answered(turns[:-1], self.render(turns[:-1], tools, generation=True), turns[-1:], tools)

        return pieces.miscounted(outline, render)

    def account(self, record: Record, faults: list[pieces.Fault]) -> None:
        """Drop a row that the template has spoilt, and count one that has lost something it can do without."""
        if not record.rows:  # It is no row of data, but a reply that has to be scored in any case.
            return
        if spoilt := next((fault for fault in faults if fault.spoils), None):
            raise Dropped(f"the {spoilt}")
        for fault in faults:
            self._count(record, f"The {fault}")


def trained_turns(turns: list[Turn]) -> list[int]:
    """The assistant turns that answer something, say something, and are not marked as context only."""
    return [
        index
        for index, turn in enumerate(turns)
        if index
        and turn["role"] == "assistant"
        and turn.get("weight") != 0
        and (turn["content"].strip() or "tool_calls" in turn or REASONING in turn or index == len(turns) - 1)
    ]


def _strings(value: Any) -> list[str]:
    """Every text in a nested value, keys included."""
    found, left = [], [value]
    while left:
        if isinstance(each := left.pop(), str):
            found.append(each)
        elif isinstance(each, dict):
            left += [*each, *each.values()]
        elif isinstance(each, list):
            left += each
    return found


def _uses_tools(turns: list[Turn]) -> bool:
    return any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)


def _tools_as_text(turns: list[Turn]) -> list[Turn]:
    written: list[Turn] = []
    for index, turn in enumerate(turns):
        if turn["role"] == "tool":
            result = turn["content"].join(formats.RESULT)
            if index and turns[index - 1]["role"] == "tool":  # Many templates insist that roles alternate.
                result = f"{written.pop()['content']}\n{result}"
            written.append({"role": "user", "content": result})
        else:
            calls = [
                json.dumps(c["function"], ensure_ascii=False).join(formats.CALL) for c in turn.get("tool_calls", [])
            ]
            content = "\n".join(filter(None, [turn["content"], *calls]))
            written.append({key: value for key, value in turn.items() if key != "tool_calls"} | {"content": content})
    return written

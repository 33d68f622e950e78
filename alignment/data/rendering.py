"""Conversations as the text that serving would render, with the places where the assistant speaks.

Answers are found by rendering the conversation up to each of them, so templates need no generation markers.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from alignment.data import formats
from alignment.data.records import Dropped, Ledger, Malformed, Record, Turn
from alignment.data.tokenizer import PROBE, Chat, adds_bos, marker_ids

Tools = list[dict[str, Any]] | None
Span = tuple[int, int]


class Unaligned(Exception):
    """The template writes an earlier answer differently once later turns follow it."""


class Renderer:
    def __init__(self, chat: Chat, keep_markers: bool, ledger: Ledger) -> None:
        tokenizer = self._tokenizer = chat.tokenizer
        self._ledger, self._raw = ledger, chat.raw
        self._stops: list[str] = tokenizer.convert_ids_to_tokens(chat.stop_ids)
        self._bos: str = tokenizer.bos_token if adds_bos(tokenizer) else ""
        added = tokenizer.added_tokens_decoder
        markers = {*self._stops, self._bos, *(added[i].content for i in marker_ids(tokenizer) if added[i].special)}
        pattern = "|".join(map(re.escape, sorted(markers - {""})))
        self._markers = None if keep_markers or chat.raw else re.compile(pattern)

        asked: Turn = {"role": "user", "content": "Hello"}
        call = {"type": "function", "id": "call00001", "function": {"name": PROBE, "arguments": {"a": 1}}}
        calling = [asked, {"role": "assistant", "content": "", "tool_calls": [call]}]
        result = {"role": "tool", "content": "Zq3", "name": "f", "tool_call_id": "call00001"}
        schema = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}, "required": ["a"]}
        offered = [{"type": "function", "function": {"name": "Zq4", "description": "D", "parameters": schema}}]
        self._has_system = self._shows([{"role": "system", "content": PROBE}, asked], None, PROBE)
        self._has_tools = self._shows([*calling, result], offered, PROBE, "Zq3", "Zq4")

    def _shows(self, turns: list[Turn], tools: Tools, *wanted: str) -> bool:
        try:
            text = self.render(turns, tools, generation=True)
        except Malformed:
            return False
        return all(word in text for word in wanted)

    def render(self, turns: list[Turn], tools: Tools, generation: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(turns, tools, tokenize=False, add_generation_prompt=generation)
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise Malformed(f"the chat template refuses the conversation ({str(error).rstrip('.')})") from error

    def plain(self, text: str) -> str:
        """A document with one BOS, if the model expects it, and one terminator."""
        text = self._bos + text.removeprefix(self._bos)
        return text if text.rstrip().endswith(tuple(self._stops)) else text + self._stops[-1]

    def adapt(self, record: Record) -> tuple[list[Turn], list[list[Turn]], Tools]:
        """The record's turns in a form that the template can show in full."""
        prompt, tools = [self._clean(turn) for turn in record.prompt], record.tools
        answers = [[self._clean(turn) for turn in answer] for answer in record.answers]
        if not self._has_tools and (tools or any(map(_uses_tools, [prompt, *answers]))):
            self._ledger.note("The template has no place for tools, so they are written into the turns as text")
            prompt, answers = _tools_as_text(prompt), [_tools_as_text(answer) for answer in answers]
            if tools:
                system = prompt.pop(0)["content"] if prompt[0]["role"] == "system" else ""
                listing = formats.TOOLS_HEADING + json.dumps(tools, ensure_ascii=False)
                prompt.insert(0, {"role": "system", "content": f"{system}\n\n{listing}" if system else listing})
            tools = None
        if not self._has_system and len(prompt) > 1 and prompt[0]["role"] == "system":
            self._ledger.note("The template has no system turn, so that text opens the first user turn")
            system, first = prompt[0]["content"], prompt[1]
            prompt[:2] = [first | {"content": f"{system}\n\n{first['content']}"} if system else first]
        return prompt, answers, tools

    def _clean(self, turn: Turn) -> Turn:
        """Without a terminator or BOS typed by hand, which the template would double."""
        content = turn["content"]
        if self._bos:
            content = content.removeprefix(self._bos)
        while turn["role"] == "assistant" and (stop := next(filter(content.rstrip().endswith, self._stops), None)):
            if not (content := content.rstrip().removesuffix(stop)).strip():
                raise Dropped("empty answer")
        if self._markers and self._markers.search(content):
            raise Dropped("chat marker in the text")
        return turn if content == turn["content"] else turn | {"content": content}

    def answered(self, prompt: list[Turn], served: str, answer: list[Turn], tools: Tools) -> str:
        """`served`, the prompt as generation sees it, then the answer through its terminator."""
        text = self.render(prompt + answer, tools)
        if not text.startswith(served):
            text = self._continue(prompt, served, answer[-1], text, tools)
        return text[: self._end(text, len(served))]

    def _continue(self, prompt: list[Turn], served: str, answer: Turn, whole: str, tools: Tools) -> str:
        """Some templates show the system text, or open a reasoning block, only when they ask for a reply."""
        head, _, closing = self.render([*prompt, {"role": "assistant", "content": PROBE}], tools).rpartition(PROBE)
        self._ledger.note(
            "The template writes a prompt differently once it is answered; the unanswered form is trained"
        )
        if answer.keys() & {"tool_calls", "reasoning_content", "thinking"}:
            start = len(os.path.commonprefix([head, whole]))
            # Resume after the last words that the two forms of the prompt share.
            anchor = next((served[-n:] for n in range(40, 3, -1) if served[-n:] in whole[: start + 40]), None)
            if anchor is None:
                raise Malformed("the chat template writes this answer so that it cannot be told from its prompt")
            return served + whole[whole.rindex(anchor, 0, start + 40) + len(anchor) :]
        opener = served[len(head) :] if served.startswith(head) else ""
        gap = " " if head.endswith(" ") and not served.endswith((" ", "\n")) else ""
        content = answer["content"].removeprefix(opener)
        if served.rstrip().endswith("<think>"):
            content = content.removeprefix("<think>").lstrip("\n")
            if "</think>" not in content:  # Or the answer would be trained as reasoning that never ends.
                content = "</think>" + "\n\n" * served.endswith("\n") + content
        return served + gap + content + closing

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
            if not whole.startswith(served) or not whole.startswith(through[:end]):
                raise Unaligned
            yield len(served), end


def trained_turns(turns: list[Turn]) -> list[int]:
    """The assistant turns that answer something, say something, and are not marked as context only."""
    return [
        index
        for index, turn in enumerate(turns)
        if index
        and turn["role"] == "assistant"
        and turn.get("weight") != 0
        and (turn["content"].strip() or "tool_calls" in turn or index == len(turns) - 1)
    ]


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

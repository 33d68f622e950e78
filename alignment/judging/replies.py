"""A reply as a reward function sees it: its text, and apart from that its reasoning, its answer and its tool calls."""

import functools
from collections.abc import Sequence
from typing import Any

from alignment.data.image_marks import without_codes
from alignment.data.reasoning import SPELLINGS, reasoning_and_answer, split_reasoning
from alignment.data.template import ASKED, CALL, PROBE, Template, stand_in_tool
from alignment.data.tokenizer import Chat
from alignment.judging.prompts import Prompt

_PROMPT_END = 24  # Tokens that are searched for a tag which opens the reasoning.


class Completion(str):
    """The whole text, which is all that a model or an endpoint reads."""

    ids: Sequence[int] = ()  # With the terminator, if it stopped.
    stopped: bool = True
    reasoning: str
    answer: str
    tool_calls: Sequence[dict[str, Any]] = ()
    calls_are_unread: bool = False  # It may make some, in a format that nothing here reads.

    @classmethod
    def of(cls, text: str, opened: bool = False) -> "Completion":
        """`opened`: the prompt has already opened the reasoning."""
        if isinstance(text, cls):
            return text
        completion = cls(text)
        completion.reasoning, completion.answer = split_reasoning(text, opened)
        return completion


class ReplyReader:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat

    def read(self, prompt: Prompt, ids: Sequence[int]) -> Completion:
        chat, asked = self.chat, without_codes(prompt.ids)
        ending = chat.tokenizer.decode(asked[-_PROMPT_END:]).rstrip()
        opened = ending.endswith(tuple(tags.opening for tags in SPELLINGS))
        completion = Completion.of(chat.reply_text(asked, ids), opened)
        completion.ids, completion.stopped = list(ids), ids[-1] in chat.stop_ids
        may_call = prompt.tools or (prompt.gold or {}).get("tool_calls")
        completion.calls_are_unread = bool(may_call) and not self._grammar
        if may_call and self._grammar and (turn := self._parsed(self._grammar, asked, ids, prompt.tools)):
            completion.tool_calls = turn["tool_calls"]
            completion.reasoning, completion.answer = reasoning_and_answer({"content": ""} | turn)
        return completion

    def _parsed(self, grammar: Any, prompt: Sequence[int], ids: Sequence[int], tools: Any) -> dict[str, Any] | None:
        """The reply as a turn, if it makes well-formed calls."""
        try:
            turn = self.chat.tokenizer.parse_response(list(ids), grammar, prefix=list(prompt), tools=tools)
            calls = [call["function"] for call in turn["tool_calls"]]
            sound = all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls)
        except (ValueError, TypeError, KeyError):
            return None
        return turn if calls and sound else None

    @functools.cached_property
    def _grammar(self) -> Any:
        """The tokenizer's own response template or one of TRL's: whichever reads back a call that the template writes.

        TRL would choose by the chat template's exact text, which any change to it defeats.
        """
        from trl import chat_template_utils

        tokenizer, tools = self.chat.tokenizer, [stand_in_tool(PROBE)]
        template, calling = Template(tokenizer), {"role": "assistant", "content": "", "tool_calls": [CALL]}
        texts = (template.tried([ASKED], tools, generation=True), template.tried([ASKED, calling], tools))
        served, whole = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
        start = next((at for at, (a, b) in enumerate(zip(served, whole, strict=False)) if a != b), len(served))
        known = [each for each in vars(chat_template_utils).values() if isinstance(each, dict) and "fields" in each]
        for grammar in filter(None, [getattr(tokenizer, "response_template", None), *known]):
            turn = self._parsed(grammar, whole[:start], whole[start:], tools)
            if turn and [call["function"] for call in turn["tool_calls"]] == [CALL["function"]]:
                return grammar
        return None

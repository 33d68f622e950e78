"""A tokenizer's chat template with its arguments, and what probing shows that it can render."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from alignment.data import formats
from alignment.data.image_marks import Mark, marks_in, split
from alignment.data.records import Dropped, Malformed, Turn

Tools = list[dict[str, Any]] | None

PROBE = "Qz7probe7zQ"  # Text that no template writes by itself, to find where a template puts things.
ASKED: Turn = {"role": "user", "content": "Hello"}
CALL = {"type": "function", "id": "call00001", "function": {"name": PROBE, "arguments": {"a": 1}}}

# The recipe's arguments become defaults at the head of the template, which takes them wherever the model goes.
_TAG = "{# model.template_args #}"
_DEFAULT = re.compile("^" + re.escape(_TAG) + r"\{% set (\w+) = .*\n", re.MULTILINE)

_TEXT_AS_PARTS = (
    "{% set as_parts = namespace(turns=[]) %}{% for turn in messages %}"
    "{% set as_parts.turns = as_parts.turns + [dict(turn, content=[{'type': 'text', 'text': turn['content']}]) "
    "if turn['content'] is string else turn] %}{% endfor %}{% set messages = as_parts.turns %}\n"
)
_PARTS_TAG = "{# images as parts #}"
_PARTS_AS_TEXT = (
    _PARTS_TAG + "{% set as_text = namespace(turns=[], said='') %}{% for turn in messages %}"
    "{% set is_list = turn['content'] is sequence and turn['content'] is not string and turn['content'] %}"
    "{% set as_text.said = '' %}{% for part in (turn['content'] if is_list else []) %}"
    "{% set as_text.said = as_text.said ~ (part['text'] if part['type'] == 'text' else IMAGE) %}{% endfor %}"
    "{% set as_text.turns = as_text.turns + [dict(turn, content=as_text.said) if is_list else turn] %}"
    "{% endfor %}{% set messages = as_text.turns %}\n"
)

MARKER_IN_TEXT = "chat marker in the text"


class Spelling(NamedTuple):
    """How a template should write an image."""

    placeholder: str  # What the processor replaces. Empty if it takes none.
    around: tuple[str, str]


def without_image_parts(source: Any) -> Any:
    """A template as it was before `with_image_parts`."""
    return re.sub(re.escape(_PARTS_TAG) + ".*\n", "", source) if isinstance(source, str) else source


def stand_in_tool(name: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "description": "D", "parameters": schema}}


class Template:
    def __init__(
        self, tokenizer: Any, args: dict[str, Any] | None = None, spelling: Callable[[], Spelling] | None = None
    ) -> None:
        self.tokenizer, self.args, self.spelling = tokenizer, args or {}, spelling
        self._takes_images = functools.cache(self._probe_images)

    def render(self, turns: list[Turn], tools: Tools = None, generation: bool = False) -> str:
        """Each image's mark stands where the processor's placeholder would."""
        if not self.spelling or not any(marks_in(turn["content"]) for turn in turns):
            return self._render(turns, tools, generation)
        placeholder, around = spelling = self.spelling()
        if placeholder and any(placeholder in turn["content"] for turn in turns):
            raise Dropped(MARKER_IN_TEXT)
        given, marks = [], []
        for turn in turns:
            if (own := marks_in(turn["content"])) and self._takes_images(turn["role"], spelling):
                marks += own
                turn = turn | {"content": _as_parts(split(turn["content"]))}
            elif own:
                parts = (str(part).join(around) if isinstance(part, Mark) else part for part in split(turn["content"]))
                turn = turn | {"content": "".join(parts)}
            given.append(turn)
        text = self._render(given, tools, generation)
        first, *rest = text.split(placeholder) if marks else [text]
        if len(rest) != len(marks):
            raise Dropped(f"the template {'leaves out' if len(rest) < len(marks) else 'repeats'} an image")
        return first + "".join(f"{mark}{passage}" for mark, passage in zip(marks, rest, strict=True))

    def _probe_images(self, role: str, spelling: Spelling) -> bool:
        """Whether it writes an image that is a part of such a turn, and the text on both sides."""
        turn = {"role": role, "content": _as_parts(["Zq7", Mark(0, 1, 1), "Zq8"])}
        calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        result = turn | {"name": "f", "tool_call_id": CALL["id"]}
        try:
            text = self._render({"system": [turn, ASKED], "tool": [ASKED, calling, result]}.get(role, [turn]))
        except Malformed:
            return False
        return bool(spelling.placeholder) and all(text.count(w) == 1 for w in ("Zq7", spelling.placeholder, "Zq8"))

    def with_image_parts(self) -> str | None:
        """Its source, extended to take images as a processor hands them over. None if there is no need, or no way."""
        source, spelling = self.tokenizer.chat_template, self.spelling and self.spelling()
        if not (isinstance(source, str) and spelling and spelling.placeholder) or self._takes_images("user", spelling):
            return None
        tag = formats.RAW_TAG + "\n" if source.startswith(formats.RAW_TAG) else ""
        image = formats.literal(spelling.placeholder.join(spelling.around))
        return tag + _PARTS_AS_TEXT.replace("IMAGE", image) + source.removeprefix(tag)

    def _render(self, turns: list[Turn], tools: Tools = None, generation: bool = False) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    turns, tools, tokenize=False, add_generation_prompt=generation, **self.args
                )
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise Malformed(f"the chat template refuses the conversation ({str(error).rstrip('.')})") from error

    def tried(self, turns: list[Turn], tools: Tools = None, generation: bool = False) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self.render(turns, tools, generation)
        except (Malformed, Dropped):
            return ""

    @functools.cached_property
    def has_system(self) -> bool:
        return PROBE in self.tried([{"role": "system", "content": PROBE}, ASKED], generation=True)

    @functools.cached_property
    def has_tools(self) -> bool:
        calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        result = {"role": "tool", "content": "Zq3", "name": "f", "tool_call_id": CALL["id"]}
        text = self.tried([ASKED, calling, result], [stand_in_tool("Zq4")], generation=True)
        return all(word in text for word in (PROBE, "Zq3", "Zq4"))

    @property
    def source(self) -> str:
        """A tokenizer may have several templates by name, such as one for tools."""
        own = self.tokenizer.chat_template or ""
        return "".join(own.values()) if isinstance(own, dict) else str(own)

    @functools.cached_property
    def variables(self) -> set[str]:
        """The arguments that it reads. What steers `apply_chat_template` itself is not for a row or recipe to set."""
        steering = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        return _undeclared(self.source) - steering - {"messages", *self.tokenizer.SPECIAL_TOKENS_ATTRIBUTES}

    @property
    def defaults(self) -> dict[str, str]:
        """The arguments that recipes have set, each with the line that sets it."""
        return {found[1]: found[0] for found in _DEFAULT.finditer(self.source)}

    def set_defaults(self, inherited: dict[str, str], args: dict[str, Any]) -> None:
        """Write `args` over the `defaults` of an earlier run. None takes one back."""
        lines = inherited | {name: _default(name, value) for name, value in args.items()}
        head = "".join(line for name, line in sorted(lines.items()) if name in self.variables)
        self._rewrite(lambda source: head + _DEFAULT.sub("", source))

    def accept_strings(self) -> bool:
        """Extend a template that shows only content given as a list of parts. Returns whether it was one."""

        def shows(content: Any) -> bool:
            return self.tried([{"role": role, "content": content} for role in ("user", "assistant")]).count(PROBE) > 1

        if shows(PROBE) or not shows([{"type": "text", "text": PROBE}]):
            return False
        self._rewrite(lambda source: _TEXT_AS_PARTS + source)
        return True

    def _rewrite(self, change: Callable[[str], str]) -> None:
        own = self.tokenizer.chat_template
        self.tokenizer.chat_template = (
            {name: change(source) for name, source in own.items()} if isinstance(own, dict) else change(own)
        )


def _as_parts(parts: list[str | Mark]) -> list[dict[str, str]]:
    return [{"type": "image"} if isinstance(part, Mark) else {"type": "text", "text": part} for part in parts]


def _default(name: str, value: Any) -> str:
    given = f"{name} is defined and {name} is not none"
    return "" if value is None else f"{_TAG}{{% set {name} = {name} if {given} else {value!r} %}}\n"


@functools.lru_cache(maxsize=8)
def _undeclared(source: str) -> set[str]:
    from jinja2 import Environment, meta

    plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)  # A tag that only transformers knows.
    names = meta.find_undeclared_variables(Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain))
    return names - {"raise_exception", "strftime_now"}

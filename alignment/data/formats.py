"""The named chat formats, each a few strings from which a Jinja template is written."""

import json
from dataclasses import dataclass

BOS, EOS = "{bos}", "{eos}"
RAW_TAG = "{#- raw: prompt and answer with nothing between -#}"

# How tools are spelt in a format that has no markers of its own for them.
TOOLS_HEADING = "You can call these tools:\n"
CALL = ("<tool_call>\n", "\n</tool_call>")
RESULT = ("<tool_response>\n", "\n</tool_response>")


@dataclass(frozen=True)
class Format:
    """What stands before and after each role's text."""

    user: tuple[str, str]
    assistant: tuple[str, str]
    system: tuple[str, str] | None = None  # None: the system text opens the first user turn.
    start: str = ""
    between: str = ""  # After every assistant turn but the last.
    markers: tuple[str, ...] = ()  # Must be single tokens. Zephyr and Tulu were trained with theirs as plain text.
    trim: bool = False
    plain: bool = False  # Ordinary text, which opens with BOS wherever the tokenizer would put one.


def _headed(before: str, after: str, assistant: str = "assistant") -> dict[str, tuple[str, str]]:
    roles = {"system": "system", "user": "user", "assistant": assistant}
    return {role: (before.replace("ROLE", name), after) for role, name in roles.items()}


_ZEPHYR = _headed("<|ROLE|>\n", EOS + "\n")
_TULU = _headed("<|ROLE|>\n", "\n")
_CHATML = _headed("<|im_start|>ROLE\n", "<|im_end|>\n")
_LLAMA = _headed("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>")
_GEMMA = _headed("<start_of_turn>ROLE\n", "<end_of_turn>\n", assistant="model")

FORMATS = {
    "zephyr": Format(_ZEPHYR["user"], _ZEPHYR["assistant"], _ZEPHYR["system"]),
    "tulu": Format(_TULU["user"], ("<|assistant|>\n", EOS), _TULU["system"], between="\n"),
    "tulu_bos": Format(_TULU["user"], ("<|assistant|>\n", EOS), _TULU["system"], start=BOS, between="\n"),
    "chatml": Format(_CHATML["user"], _CHATML["assistant"], _CHATML["system"], markers=("<|im_start|>", "<|im_end|>")),
    "chatml_bos": Format(
        _CHATML["user"], _CHATML["assistant"], _CHATML["system"], start=BOS, markers=("<|im_start|>", "<|im_end|>")
    ),
    "llama3": Format(
        _LLAMA["user"],
        _LLAMA["assistant"],
        _LLAMA["system"],
        start=BOS,
        markers=("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        trim=True,
    ),
    "mistral": Format(("[INST] ", " [/INST]"), (" ", EOS), start=BOS),
    "gemma": Format(
        _GEMMA["user"], _GEMMA["assistant"], start=BOS, markers=("<start_of_turn>", "<end_of_turn>"), trim=True
    ),
    "idefics": Format(
        ("User: ", "<end_of_utterance>\n"),
        ("Assistant: ", "<end_of_utterance>"),
        start=BOS,
        between="\n",
        markers=("<end_of_utterance>",),
    ),
    # After EOS the model attends to no earlier image, so only the last answer is closed with it.
    "idefics_base": Format(("User: ", "\n"), ("Assistant: ", ""), start=BOS, between="\n"),
    "question_answer": Format(("Question: ", "\n\n"), ("Answer: ", EOS), ("", "\n\n"), between="\n\n", plain=True),
    "raw": Format(("", ""), ("", EOS), ("", ""), plain=True),
}

_TEMPLATE = """\
{%- set has_system = messages[0]['role'] == 'system' -%}
{%- set system = messages[0]['content'] if has_system else '' -%}
{%- if tools -%}
    {%- set system = (system ~ '\\n\\n' if system else '') ~ @heading ~ (tools | tojson) -%}
{%- endif -%}
{{- @start -}}
{%- if has_system or tools -%}
    {{- @first_system -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
    {%- set text = (message['content'] or '')@trim -%}
    {%- if message['role'] == 'assistant' -%}
        {{- @assistant_open ~ text -}}
        {%- for call in (message['tool_calls'] if 'tool_calls' in message else []) -%}
            {%- set called = call['function'] or call -%}
            {{- ('\\n' if text or not loop.first else '') ~ @call_open -}}
            {{- {'name': called['name'], 'arguments': called['arguments']} | tojson -}}
            {{- @call_close -}}
        {%- endfor -%}
        {{- @assistant_close -}}
    {%- elif message['role'] == 'system' -%}
        {{- @later_system -}}
    {%- elif message['role'] == 'tool' -%}
        {{- @result -}}
    {%- else -%}
        {{- @user -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- @generation -}}
{%- endif -%}
"""


def literal(text: str) -> str:
    """A Jinja expression for `text`, in which BOS and EOS stand for the tokenizer's own."""
    quoted = json.dumps(text, ensure_ascii=False)
    quoted = quoted.replace(BOS, '" ~ (bos_token or "") ~ "').replace(EOS, '" ~ eos_token ~ "')
    return quoted.removeprefix('"" ~ ').removesuffix(' ~ ""')


def template(name: str, tokenizer_adds_bos: bool) -> str:
    """The Jinja source of a named format."""
    form = FORMATS[name]
    trim = " | trim" if form.trim else ""

    def turn(around: tuple[str, str], text: str) -> str:
        return f"{literal(around[0])} ~ {text} ~ {literal(around[1])}"

    user_text = "text" if form.system else "(system ~ '\\n\\n' if system and loop.first else '') ~ text"
    between = f" ~ ('' if loop.last and not add_generation_prompt else {literal(form.between)})" if form.between else ""
    parts = {
        "heading": literal(TOOLS_HEADING),
        "start": literal(BOS if form.plain and tokenizer_adds_bos else form.start),
        "first_system": turn(form.system, f"(system{trim})") if form.system else "''",
        "trim": trim,
        "assistant_open": literal(form.assistant[0]),
        "assistant_close": literal(form.assistant[1]) + between,
        "call_open": literal(CALL[0]),
        "call_close": literal(CALL[1]),
        "later_system": turn(form.system or form.user, "text"),
        "result": turn(form.user, turn(RESULT, "text")),
        "user": turn(form.user, user_text),
        # A space belongs to the answer's first token; a prompt that ended with one would end on a token never trained.
        "generation": literal(form.assistant[0].rstrip(" ")),
    }
    source = _TEMPLATE
    for key, part in parts.items():
        source = source.replace(f"@{key}", part)
    return f"{RAW_TAG}\n{source}" if name == "raw" else source

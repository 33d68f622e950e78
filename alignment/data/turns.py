"""Every spelling of a conversation, as a list of role/content turns."""

import ast
import json
import os
import re
from typing import Any

from alignment.data.charsets import BAD_BYTES
from alignment.data.records import MAX_TURNS, Malformed, Turn

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
    "call": ("function_call", "tool_call"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_TEXT_KEYS = ("content", "value", "text", "parts")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_SPELT_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_ASSISTANT = "\n\nAssistant:"


def text(value: Any) -> str:
    """A value as it was typed."""
    if isinstance(value, str):
        if not value.isascii() and BAD_BYTES.search(value):
            raise Malformed("it has bytes that are not text in the file's encoding (data.encoding names another)")
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return "".join(map(_part, value))
    if isinstance(value, bytes):
        return text(value.decode(errors="surrogateescape"))
    if isinstance(value, dict):
        raise Malformed(f"expected text, not an object with the keys {', '.join(map(str, value))[:80]}")
    return getattr(value, "spelling", None) or str(value)


def _part(part: Any) -> str:
    if isinstance(part, dict) and part.get("text") is not None:
        return text(part["text"])
    kind = part.get("type", "object") if isinstance(part, dict) else type(part).__name__
    raise Malformed(f"a list of content parts has a part of type '{kind}', and only text parts can be trained on")


def unflatten(value: Any) -> Any:
    """A list or object that was saved as text, in JSON's or Python's spelling."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    # The second spelling is how pandas writes a NumPy array of turns: without commas.
    for parse, source in ((json.loads, value), (ast.literal_eval, value.strip().replace("}\n {", "}, {"))):
        try:
            return parse(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise Malformed(f"{value[:40]!r} starts like a list and cannot be read as one")


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in ("role", "from", "Role", "From", "speaker"))


def turns(value: Any, role: str, flat: bool = False) -> list[Turn]:
    """The turns of a conversation, of one message, or of bare text spoken by `role`."""
    if isinstance(value, str) and flat and _SPELT_TURNS.match(value) and re.search("[\"'](role|from)[\"']", value):
        value = unflatten(value)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list) or not any(map(_is_turn, value)):
        return [{"role": role, "content": text(value)}]
    if len(value) > MAX_TURNS:
        raise Malformed(f"the conversation has more turns than the limit of {MAX_TURNS:,}")
    return [_turn(item) for item in value]


def _turn(item: Any) -> Turn:
    if not _is_turn(item):
        raise Malformed(f"a turn has no role: {str(item)[:60]}")
    item = {key.lower(): value for key, value in item.items() if value is not None}
    speaker = str(item.get("role") or item.get("from") or item.get("speaker"))
    if (role := _ROLE_OF.get(speaker.strip().lower())) is None:
        raise Malformed(f"the role '{speaker[:40]}' is none of system, user, assistant and tool")
    content = next((item[key] for key in _TEXT_KEYS if key in item), None)
    if role == "call":
        return {"role": "assistant", "content": "", "tool_calls": _calls(content)}
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    turn: Turn = {"role": role, "content": text(content)}
    if calls := item.get("tool_calls") or item.get("function_call"):
        turn["tool_calls"] = _calls(calls)
    for key in ("name", "tool_call_id", "reasoning_content", "thinking"):
        if item.get(key):
            turn[key] = text(item[key])
    if item.get("weight") == 0:  # OpenAI's way to show a turn without training on it.
        turn["weight"] = 0
    return turn


def _plain(value: Any) -> Any:
    return json.loads(text(json.dumps(value, ensure_ascii=False, default=str)))


def _calls(value: Any) -> list[dict[str, Any]]:
    value = unflatten(value)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise Malformed("a tool call has no name")
        # Templates serialise the arguments themselves, so arguments left as JSON text would be quoted twice.
        called = {"name": function["name"], "arguments": unflatten(function.get("arguments")) or {}}
        calls.append({"type": "function", "function": called} | ({"id": call["id"]} if call.get("id") else {}))
    return list(_plain(calls))


def tools(value: Any) -> list[dict[str, Any]] | None:
    if not (value := unflatten(value)):
        return None
    listed = [unflatten(tool) for tool in (value if isinstance(value, list) else [value])]
    if not all(isinstance(tool, dict) for tool in listed):
        raise Malformed("the tools are not a list of objects")
    return list(_plain([tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]))


def history(value: Any) -> list[Turn]:
    """Earlier turns, also as [question, answer] pairs."""
    if not (value := unflatten(value)):
        return []
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = [{"role": role, "content": pair[i]} for pair in value for i, role in enumerate(("user", "assistant"))]
    if isinstance(value, str) and is_transcript(value):
        return transcript(value)
    if not isinstance(value, list) or not all(map(_is_turn, value)):
        raise Malformed("expected a list of turns with roles, or of [question, answer] pairs")
    return turns(value, "user")


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value[:40].lstrip().startswith("Human:") and _ASSISTANT in value


def has_speakers(value: str) -> bool:
    return is_transcript(value) or bool(_SPELT_TURNS.match(value))


def transcript(value: str) -> list[Turn]:
    """The turns of "Human: ... Assistant: ...". A speaker who speaks twice running has one turn."""
    pieces = _SPEAKER.split(text(value))
    found: list[Turn] = []
    for speaker, said in zip(pieces[1::2], pieces[2::2], strict=True):
        role = _ROLE_OF[speaker.lower()]
        if found and found[-1]["role"] == role:
            found[-1]["content"] = f"{found[-1]['content']}\n\n{said.strip()}".strip()
        else:
            found.append({"role": role, "content": said.strip()})
    return turns(found, "user")


def shared_start(texts: list[str]) -> int:
    """Where the prompt ends in texts that each repeat it: after the last shared "Assistant:", else between words."""
    common = os.path.commonprefix(texts)
    if is_transcript(common):
        return common.rindex(_ASSISTANT) + len(_ASSISTANT)
    end = len(common)
    if not all(whole[end : end + 1].isspace() or len(whole) == end for whole in texts):
        # Scripts written without spaces may be cut anywhere.
        while end and common[end - 1].isalnum() and ord(common[end - 1]) < 0x2E80:
            end -= 1
    return len(common[:end].rstrip(" "))

"""A turn's content, which may be a list of typed blocks, as its text, reasoning, tool calls and tool results."""

from collections.abc import Iterator
from typing import Any

from alignment.data import image_parts, tool_use
from alignment.data.records import Malformed
from alignment.data.values import Fields, as_json, normal, typed

_SPELLINGS = {
    "text": "text inputtext outputtext refusal",
    "reasoning": "thinking reasoning reasoningtext reasoningcontent reasoningsummary summarytext thought",
    "call": "tooluse toolcall functioncall",
    "result": "toolresult toolresponse functionresponse functioncalloutput",
    "opaque": "redactedthinking reasoningencrypted cachepoint stepstart",  # Nothing in these can be learnt.
}
_KINDS = {spelt: kind for kind, spellings in _SPELLINGS.items() for spelt in spellings.split()}
_MEDIA = ("image", "imageurl", "inputimage", "audio", "inputaudio", "video", "document")

Unread = dict[str, Any]
Piece = tuple[str, Any]  # text, cited (text that goes on mid-sentence), reasoning, call or result; and its value.


def kind_of(block: Any) -> str | None:
    return _KINDS.get(normal(str(block.get("type")))) if isinstance(block, dict) else None


def is_result(block: Any) -> bool:
    names = [block.get("type"), *block] if isinstance(block, dict) else []
    return any(_KINDS.get(normal(str(name))) == "result" for name in names)


def pieces(content: Any, unread: Unread) -> Iterator[Piece]:
    """Keys and blocks that are passed over go into `unread`."""
    for block in content if isinstance(content, list) else [content]:
        if isinstance(block, dict):
            yield from _block(block, unread)
        elif isinstance(block, list):
            raise _untrainable("list")
        else:
            yield "text", typed(block)


def _block(block: dict[str, Any], unread: Unread) -> Iterator[Piece]:
    fields = outer = Fields(block)
    name = str(outer.take("type", "contenttype") or "")
    kind = _KINDS.get(normal(name))
    if kind is None and image_parts.is_image(name, outer):
        yield "text", image_parts.reference(image_parts.source_in(outer))
        if name or outer.peek("text") is None:
            unread |= {f"content.{key}": value for key, value in outer.left.items()}
            return
    # Bedrock and Gemini have no types, and put a block under a key that says what it is.
    for key, value in list(outer.left.items()):
        if (
            isinstance(value, dict)
            and (inner := _KINDS.get(normal(key))) not in (None, "text")
            and kind in (None, inner)
        ):
            name, kind, fields = key, inner, Fields(outer.take(normal(key)))
            break
    if isinstance(outer.peek("thought"), bool) and outer.take("thought"):
        kind = "reasoning"
    if kind == "opaque":
        unread[f"{name} blocks"] = True
        return
    if kind == "call":
        yield "call", tool_use.calls(fields.left, unread)
        fields.left = {}
    elif kind == "result":
        result = result_text(fields.take("content", "output", "result", "response"), unread)
        keys = {
            "name": fields.take("name", "toolname"),
            "tool_call_id": fields.take("tooluseid", "toolcallid", "callid", "id"),
        }
        yield (
            "result",
            {"role": "tool", "content": result} | {key: typed(value) for key, value in keys.items() if value},
        )
    elif kind == "reasoning":
        said = fields.take("thinking", "reasoning", "reasoningtext", "thought", "text", "content", "summary")
        yield "reasoning", words(said, unread)
    elif (said := fields.take("text", "parts", *(("refusal", "content", "value") if kind else ()))) is not None:
        said = said["value"] if isinstance(said, dict) and "value" in said else said
        yield "cited" if fields.peek("citations") else "text", words(said, unread)
    elif block.get("text") is None and (kind is None or fields.left):
        raise _untrainable(name if kind is None and name else ", ".join(fields.left)[:60] or "object")
    unread |= {f"content.{key}": value for key, value in (outer.left | fields.left).items()}


def _untrainable(kind: str) -> Malformed:
    return Malformed(f"a list of content parts has a part of type '{kind}', and only text and images can be trained on")


def words(content: Any, unread: Unread) -> str:
    """Content that has a place for nothing but text."""
    found = list(pieces(content, unread))
    if other := next((kind for kind, _ in found if kind in ("call", "result")), None):
        raise _untrainable(f"tool {other}")
    return joined(found)


def joined(texts: list[Piece], streamed: bool = False) -> str:
    """Blocks are separate passages, and inference servers put a line break between them.

    Citations and streaming cut one passage anywhere, so there a break goes only between sentences that would touch.
    """
    parts: list[str] = []
    cut = False
    for kind, text in texts:
        if not text:
            continue
        if parts and not parts[-1][-1].isspace() and not text[0].isspace():
            flows = streamed or cut or kind == "cited"
            at_image = parts[-1].endswith(image_parts.SEAL) or text.startswith(image_parts.SEAL)
            if not at_image and (not flows or (parts[-1][-1] in ".!?" and text[0].isupper())):
                parts.append("\n")
        parts.append(text)
        cut = kind == "cited"
    return "".join(parts)


def result_text(content: Any, unread: Unread) -> str:
    """What a tool returned: blocks as their text, and any other structure as JSON."""
    if isinstance(content, list) and all(map(_is_block, content)):
        return words([as_json(block["json"]) if "json" in block else block for block in content], unread)
    return as_json(content) if isinstance(content, dict | list) else typed(content)


def _is_block(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    name = normal(str(next(iter(item)) if len(item) == 1 else item.get("type")))
    return name in _MEDIA or (
        name in ("text", "inputtext", "outputtext", "json") and bool(item.keys() & {"text", "json"})
    )

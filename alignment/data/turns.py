"""Every spelling of a conversation, as a list of role/content turns."""

import itertools
import os
import re
from typing import Any

from alignment.data import blocks, image_parts, tool_use
from alignment.data.records import MAX_TURNS, Malformed, Turn
from alignment.data.tool_use import tools as tools
from alignment.data.values import Fields, flag, normal, parsed, typed
from alignment.data.values import unflatten as unflatten

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai"),
    "tool": ("tool", "function", "observation", "functionresponse", "toolresponse", "toolresult", "ipython"),
    "call": ("functioncall", "toolcall"),
    "reasoning": ("reasoning", "thinking", "thought"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_SPEAKER_KEYS = ("role", "from", "speaker", "author", "sender")
_TEXT_KEYS = ("content", "value", "text", "parts", "message", "body", "utterance", "refusal")
_REASONING_KEYS = (
    "reasoningcontent", "reasoning", "thinking", "thought", "thoughts", "think", "reasoningtrace", "chainofthought",
    "cot", "reasoningdetails", "thinkingblocks",
)  # fmt: skip
BRANCH_KEYS = ("replies", "children", "candidates")
_BOOKKEEPING = re.compile(
    rf".*(?:id|ids|time|timestamp|edat|date|index)|type|model|status|lang|{'|'.join(BRANCH_KEYS)}"
)
_LEARNING = "(?:loss|train(?:ing|able|ed)?|learn(?:able)?|weight)"
_LEARN = re.compile(
    f"(?:do|is|should|has|compute|calculate|step|includein|usefor)?{_LEARNING}(?:on|mask|scale|weight)?s?"
)
_SKIP = re.compile(
    f"(?:is)?(?:mask(?:ed)?|ignored?|skip(?:ped)?|excluded?|contextonly)(?:(?:from|in|for)?{_LEARNING})?"
    f"|(?:no|not|dont|donot|non){_LEARNING}"
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_OPENS_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']""")
_SPELT_ROLE = re.compile(rf"""["'](?:{"|".join(_SPEAKER_KEYS)})["']\s*:\s*["'](?:{"|".join(_ROLE_OF)})["']""", re.I)
_ASSISTANT = "\n\nAssistant:"


class Annotated(dict[str, Any]):
    """A turn whose source had other keys too. They are not the template's business, nor part of its equality."""

    extra: dict[str, Any]


def extra(turn: Turn) -> dict[str, Any]:
    return turn.extra if isinstance(turn, Annotated) else {}


def _annotated(turn: Turn, keys: dict[str, Any]) -> Turn:
    if not keys:
        return turn
    turn = Annotated(turn)
    turn.extra = keys
    return turn


def changed(turn: Turn, **keys: Any) -> Turn:
    return _annotated(turn | keys, extra(turn))


def text(value: Any) -> str:
    """A value as it was typed, or a list of text blocks as one text."""
    return blocks.words(value, {}) if isinstance(value, list) else typed(value)


def is_turn(value: Any) -> bool:
    """An `author` may be a person's name, so it makes a turn only where it is a role."""
    return isinstance(value, dict) and (
        "role" in value or "from" in value or bool(value.keys() & {"Role", "From", "speaker"} or role_of(value))
    )


def role_of(item: Any) -> str | None:
    """Who speaks in an object that has not been read yet. None if it is no turn, or names nobody who could."""
    role = _ROLE_OF.get(normal(_speaker(Fields(item)))) if isinstance(item, dict) else None
    return "assistant" if role in ("call", "reasoning") else role


def _speaker(fields: Fields) -> str:
    speaker = fields.take(*_SPEAKER_KEYS)
    return str(speaker.get("role") if isinstance(speaker, dict) else speaker)


def looks_spelt(value: Any) -> bool:
    """Whether this is text that begins as turns in JSON do."""
    return isinstance(value, str) and bool(_OPENS_OBJECT.match(value) and _SPELT_ROLE.search(value))


def listed_turns(value: Any) -> list[Any] | None:
    """The objects of a value that is, or spells, a conversation or one message. A `role` alone does not make one."""
    value = parsed(value) if looks_spelt(value) else value
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list) or not any(role_of(item) and _has_place_for_text(item) for item in value):
        return None
    return value if all(is_turn(item) or blocks.kind_of(item) for item in value) else None


def _has_place_for_text(item: dict[Any, Any]) -> bool:
    return any(normal(str(key)) in (*_TEXT_KEYS, "toolcalls", "functioncall") for key in item)


def turns(value: Any, role: str, flat: bool = False) -> list[Turn]:
    """The turns of a conversation, of one message, or of bare content spoken by `role`."""
    if flat and looks_spelt(value):
        value = unflatten(value)
    if not isinstance(value, dict | list):
        return [{"role": role, "content": typed(value)}]
    if isinstance(value, dict):
        if "messages" in value:
            first, *rest = turns(value["messages"], role)
            beside = Fields({key: item for key, item in value.items() if key != "messages"}).left
            return [_annotated(first, extra(first) | beside), *rest]
        bare = not is_turn(value) and "type" not in value and value.keys() & {"content", "text", "parts"}
        value = [value | {"role": role} if bare else value]
    if not any(map(is_turn, value)):
        if not all(isinstance(block, dict) for block in value):
            raise Malformed(f"expected text or turns, not the list {str(value)[:60]}")
        value = [{"role": role, "content": value}]
    if len(value) > MAX_TURNS:
        raise Malformed(f"the conversation has more turns than the limit of {MAX_TURNS:,}")
    found: list[Turn] = []
    for item in value:
        for turn in _spoken(item):
            if found and _goes_on(found[-1], turn):
                turn = _merged(found.pop(), turn)
            found.append(turn)
    return found


def _goes_on(earlier: Turn, turn: Turn) -> bool:
    """Formats that give each call, or the reasoning, a message of its own still mean one turn with one stop token."""
    if not earlier["role"] == turn["role"] == "assistant":
        return False
    only_thought = "reasoning_content" in earlier and not earlier["content"] and "tool_calls" not in earlier
    return only_thought or "tool_calls" in turn


def _merged(earlier: Turn, later: Turn) -> Turn:
    turn = earlier | later
    for key in turn.keys() & {"content", "reasoning_content"}:
        turn[key] = blocks.joined([("text", each.get(key)) for each in (earlier, later)])
    if "tool_calls" in earlier:
        turn["tool_calls"] = earlier["tool_calls"] + later["tool_calls"]
    return _annotated(turn, extra(earlier) | extra(later))


def _spoken(item: Any) -> list[Turn]:
    """One message's turns: several where it holds tool results."""
    if not is_turn(item):
        if blocks.kind_of(item) not in ("reasoning", "call", "result"):  # The Responses API lists these among turns.
            raise Malformed(f"a turn has no role: {str(item)[:60]}")
        item = {"role": "assistant", "content": [item]}
    if len(item) == 2:  # Nearly every turn is this plain, so it is kept quick.
        role, said = _ROLE_OF.get(str(item.get("role") or item.get("from"))), item.get("content", item.get("value"))
        if role in ("user", "assistant", "system") and type(said) is str:
            return [{"role": role, "content": typed(said)}]
    fields = Fields(item)
    speaker = _speaker(fields)
    if (role := _ROLE_OF.get(normal(speaker))) is None:
        raise Malformed(f"the role '{speaker[:40]}' is none of system, user, assistant and tool")
    unread: blocks.Unread = {}
    streamed = role == "assistant" and fields.peek("parts") is not None
    pieces = _pieces(role, fields, unread)
    role = "assistant" if role in ("call", "reasoning") else role
    keys: Turn = {key: typed(value) for key in ("name", "tool_call_id") if (value := fields.take(normal(key)))}
    if _is_context_only(role, fields):
        keys["weight"] = 0
    if not pieces and not any(normal(str(key)) in _TEXT_KEYS and value is not None for key, value in item.items()):
        held = (key for key, value in fields.left.items() if isinstance(value, str | list | dict))
        if others := [key for key in held if not _BOOKKEEPING.fullmatch(normal(key))]:
            raise Malformed(
                f"a turn has no 'content', and has {', '.join(map(repr, others))[:80]}, which is not read; "
                "if that holds the text, rename it to 'content'"
            )
    found: list[Turn] = []
    for returned, group in itertools.groupby(pieces or [("text", "")], key=lambda piece: piece[0] == "result"):
        run: list[blocks.Piece] = list(group)
        found += [result for _, result in run] if returned else [_gathered(role, run, streamed) | keys]
    found[-1] = _annotated(found[-1], fields.left | unread)
    return found


def _pieces(role: str, fields: Fields, unread: blocks.Unread) -> list[blocks.Piece]:
    content = fields.take(*_TEXT_KEYS)
    if role == "call":
        if content is None:
            content, fields.left = fields.left, {}
        return [("call", tool_use.calls(content, unread))]
    pieces: list[blocks.Piece]
    if role == "reasoning" or (role == "assistant" and fields.peek("channel") == "analysis" and fields.take("channel")):
        pieces = [("reasoning", blocks.words(content, unread))]
    elif content is None:
        pieces = []
    elif role == "tool" and not _holds_results(content):
        pieces = [("text", blocks.result_text(content, unread))]
    else:
        pieces = list(blocks.pieces(content, unread))
    if isinstance(fields.peek("images"), list):  # Ollama's.
        pieces[:0] = [("text", image_parts.reference(image_parts.source_of(each))) for each in fields.take("images")]
    for key in _REASONING_KEYS if role == "assistant" else ():
        if isinstance(fields.peek(key), str | list | dict):
            piece = ("reasoning", blocks.words(fields.take(key), unread))
            pieces[:0] = [] if piece in pieces else [piece]  # Servers send the same trace under two keys.
    if calls := fields.take("toolcalls", "functioncall"):
        pieces.append(("call", tool_use.calls(calls, unread)))
    return pieces


def _holds_results(content: Any) -> bool:
    return isinstance(content, list) and any(map(blocks.is_result, content))


def _gathered(role: str, pieces: list[blocks.Piece], streamed: bool) -> Turn:
    turn: Turn = {"role": role, "content": blocks.joined([p for p in pieces if p[0] in ("text", "cited")], streamed)}
    if calls := [call for kind, listed in pieces if kind == "call" for call in listed]:
        turn["tool_calls"] = calls
    if reasoning := blocks.joined([piece for piece in pieces if piece[0] == "reasoning"]):
        if role != "assistant":
            raise Malformed(f"a {role} turn has a block of reasoning, which only an assistant's can have")
        turn["reasoning_content"] = reasoning
    return turn


def marks_learning(name: str) -> bool:
    """Whether a key or column with this name says which turns to train on."""
    return bool(_LEARN.fullmatch(normal(name)) or _SKIP.fullmatch(normal(name)))


def _is_context_only(role: str, fields: Fields) -> bool:
    """Whether a key such as OpenAI's `weight: 0` says to show the turn without training on it."""
    marked = False
    for key, value in list(fields.left.items()):
        name = normal(key)
        learn = _LEARN.fullmatch(name)
        if (learn or _SKIP.fullmatch(name)) and (said := flag(value)) is not None:
            # Some tools mask a turn out with true, and others in with 1.
            if name == "mask" and (not isinstance(value, bool) or (role == "user" and not said)):
                raise Malformed("a turn's 'mask' could mean trained or not trained; call it 'loss' or 'masked'")
            marked |= said != bool(learn)
            fields.take(name)
    return marked and role == "assistant"


def history(value: Any) -> list[Turn]:
    """Earlier turns, also as [question, answer] pairs or as objects whose keys are the speakers."""
    if not (value := unflatten(value)):
        return []
    if isinstance(value, str) and is_transcript(value):
        return transcript(value)
    if isinstance(value, list) and not any(map(is_turn, value)):
        value = [turn for exchange in value for turn in _exchange(exchange)]
    if not (isinstance(value, list) or listed_turns(value)):
        raise Malformed("expected a list of turns with roles, or of [question, answer] pairs")
    return turns(value, "user")


def _exchange(item: Any) -> list[dict[str, Any]]:
    if isinstance(item, list) and len(item) == 2:
        item = {"user": item[0], "assistant": item[1]}
    if not isinstance(item, dict) or not item or not all(normal(str(key)) in _ROLE_OF for key in item):
        raise Malformed("expected a list of turns with roles, or of [question, answer] pairs")
    order = sorted(item, key=lambda key: [*_ROLES].index(_ROLE_OF[normal(str(key))]))
    return [{"role": key, "content": item[key]} for key in order]


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value[:40].lstrip().startswith("Human:") and _ASSISTANT in value


def has_speakers(value: str) -> bool:
    return is_transcript(value) or looks_spelt(value)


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

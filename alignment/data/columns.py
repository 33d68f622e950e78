"""Which column plays which role, and so which shape a table has."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from alignment.data.records import Unclear
from alignment.errors import suggest
from alignment.recipe.data_schema import Columns

_ANSWER = "(?:response|answer|completion|output|reply)"
_SIDE = f"(?:{_ANSWER}|text|conversation|messages)"
# Matched against a name in lower case, without spaces or punctuation.
_ROLES = {
    "prompt": "(?:user)?(?:prompt|question|instruction|query)(?:text)?|problem|usermessage|userinput",
    "input": "input|inputs|inputtext|context",
    "system": "system(?:prompt|message|instruction)?",
    "history": "(?:chat|conversation)?history",
    "messages": "messages|conversations?|dialog(?:ue)?|chat|turns",
    "tools": "tools|functions",
    "completion": f"(?:model|assistant|bot|ai)?{_ANSWER}(?:text)?|targets?|solution",
    "chosen": f"{_SIDE}?(?:chosen|preferred|accepted)(?:{_SIDE})?|(?:good|better|winning){_ANSWER}|responsej",
    "rejected": f"{_SIDE}?(?:rejected|(?:non|dis|not)preferred)(?:{_SIDE})?|(?:bad|worse|losing){_ANSWER}|responsek",
    "label": "labels?|thumbs?(?:up)?(?:down)?|(?:user)?feedback|vote|liked?|(?:is)?(?:desirable|good|helpful)|ktotag",
    "rating": "(?:user|overall|star)?(?:rating|score)|stars|reward",
    "answers": "responses|answers|completions|outputs|candidates|generations",
    "winner": "winner|preference|choice|better(?:response)?(?:id)?|best",
    "scores": "scores|ratings|rewards",
    "ranks": "ranks?",
    "text": "text|content",
    "split": "(?:data)?split",
}
_NUMBERED = {
    "answers": rf"(?:{_SIDE}|option|candidate)(\d|[a-h])",
    "scores": rf"(?:score|rating|reward)(\d|[a-h])|{_ANSWER}(\d|[a-h])(?:score|rating)",
    "ranks": rf"rank(\d|[a-h])|{_ANSWER}(\d|[a-h])rank",
}
_SHAPES = {
    "pair": ("chosen", "rejected"),
    "contest": ("answers", "winner", "scores", "ranks"),
    "single": ("completion", "label"),
    "text": ("text",),
}
_CONTEXT = ("prompt", "system", "history", "messages", "tools")


@lru_cache(maxsize=4096)
def normal(name: str) -> str:
    """A column's name without case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


@lru_cache(maxsize=4096)
def _role(name: str) -> str | None:
    plain = normal(name)
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, plain)), None)


def tag(name: str, role: str = "answers") -> str | None:
    """The a of response_a."""
    match = re.fullmatch(_NUMBERED[role], normal(name))
    return match[match.lastindex or 0] if match else None


def is_known(name: str) -> bool:
    return len(name) < 60 and (_role(name) is not None or any(tag(name, role) for role in _NUMBERED))


def as_list(value: Any) -> list[Any]:
    """The values of a key that takes nothing, one value or a list."""
    if value is None:
        return []
    return [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)


def mapped_names(columns: Columns) -> set[str]:
    return {normal(str(name)) for value in dataclasses.asdict(columns).values() for name in as_list(value)}


@dataclass
class Layout:
    shape: str  # pair, contest, single, text or prompts.
    roles: dict[str, list[str]]  # Role to the columns that play it, as the file spells them.
    unused: list[str]
    rated: bool = False  # The label is a rating, so that a higher one is better.

    def describe(self) -> str:
        if self.shape == "pair":
            name = "pairs"
        elif self.shape == "contest":
            judge = next(role for role in ("winner", "scores", "ranks") if role in self.roles)
            name = "two answers and a winner" if judge == "winner" else f"answers with {judge}"
        elif self.shape == "text":
            name = "plain text"
        elif self.shape == "prompts":
            name = "prompts"
        elif "label" in self.roles:
            name = "rated answers"
        else:
            name = "prompts and answers" if "completion" in self.roles else "conversations"
        used = [role if names == [role] else f"{role}={'+'.join(names)}" for role, names in self.roles.items()]
        return f"{name} ({', '.join(used)})"

    def prompt_columns(self) -> set[str]:
        return {name for role in (*_CONTEXT, "text", "split") for name in self.roles.get(role, [])}


def recognise(names: list[str], sample: list[dict[str, Any]], columns: Columns) -> Layout:
    """The one reading of a table with these columns. `sample` holds some of its rows."""
    given, found, free = _candidates(names, sample, columns)
    shape = _shape(given, found, free, names)

    def one(role: str, *kinds: str) -> list[str]:
        if role in given:
            return given[role]
        return _only(role, [name for kind in kinds or (role,) for name in found.get(kind, [])], sample)

    roles = {} if shape == "text" else {role: one(role) for role in _CONTEXT}
    if shape != "text" and "prompt" not in given:
        roles["prompt"] = roles["prompt"] + found.get("input", [])  # Alpaca's input follows its instruction.
    if shape == "contest":
        roles |= _contest(given, found, free, sample)
    elif shape == "single":
        roles |= {"completion": one("completion"), "label": given.get("scores") or one("label", "label", "rating")}
    else:
        roles |= {role: one(role) for role in _SHAPES[shape]}
    roles["split"] = one("split")
    if shape == "pair":
        roles["scores"] = given["scores"] if "scores" in given else _pair_scores(names, sample)
    roles = {role: taken for role, taken in roles.items() if taken}
    _check_complete(shape, roles, names)
    rated = "label" in roles and (bool(given.get("scores")) or _role(roles["label"][0]) == "rating")
    return Layout(shape, roles, _unused(names, roles), rated)


def recognise_prompts(names: list[str], sample: list[dict[str, Any]], columns: Columns) -> Layout:
    """The same for a stage that ignores answers, and so need not tell which column holds them or which is better."""
    given, found, _ = _candidates(names, sample, columns)

    def one(role: str) -> list[str]:
        return given[role] if role in given else _only(role, found.get(role, []), sample)

    roles = {role: one(role) for role in (*_CONTEXT, "split")}
    if "prompt" not in given:
        roles["prompt"] = given.get("text") or roles["prompt"] + found.get("input", [])
    asks = bool(roles["prompt"] or roles["messages"])
    try:
        layout = recognise(names, sample, columns)
        # Whole conversations on each side may hold more of the prompt than its column does.
        if layout.shape == "pair" or (layout.shape == "contest" and not asks):
            return layout
    except Unclear:
        pass
    if not asks:
        roles["prompt"] = one("text")
    if not asks and not roles["prompt"]:
        listing = ", ".join(names[:20])
        raise Unclear(f"no column holds the prompt. The columns are {listing}. Add data.columns.prompt=NAME.")
    roles = {role: taken for role, taken in roles.items() if taken}
    return Layout("prompts", roles, _unused(names, roles))


def _unused(names: list[str], roles: dict[str, list[str]]) -> list[str]:
    used = {name.partition(".")[0] for taken in roles.values() for name in taken} | set().union(*roles.values())
    return [name for name in names if name not in used]


def _candidates(
    names: list[str], sample: list[dict[str, Any]], columns: Columns
) -> tuple[dict[str, list[str]], dict[str, list[str]], list[str]]:
    """By role, the columns that the recipe names and those whose names fit; and all that the recipe leaves free."""
    given = {
        role: [_find(role, str(name), names, sample) for name in as_list(value) if name != ""]
        for role, value in dataclasses.asdict(columns).items()
        if value is not None
    }
    free = [name for name in names if not any(name in taken for taken in given.values())]
    found: dict[str, list[str]] = {}
    for name in free:
        if (role := _role(name)) and given.get("label" if role == "rating" else role) != []:
            found.setdefault(role, []).append(name)
    return given, found, free


def value_at(values: dict[str, Any], name: str) -> Any:
    """A column's value; `a.b` reaches into a column that holds objects."""
    if name in values or "." not in name:
        return values.get(name)
    outer, _, inner = name.partition(".")
    return value_at(values[outer], inner) if isinstance(values.get(outer), dict) else None


def _find(role: str, wanted: str, names: list[str], sample: list[dict[str, Any]]) -> str:
    if wanted in names or any(value_at(values, wanted) is not None for values in sample):
        return wanted
    for name in names:
        if normal(name) == normal(wanted):
            return name
    raise Unclear(f"data.columns.{role}={wanted} names no column. {suggest(wanted, names)}")


def _only(role: str, candidates: list[str], sample: list[dict[str, Any]]) -> list[str]:
    filled = [name for name in candidates if any(values.get(name) not in (None, "") for values in sample)]
    if any(values.get(name) != values.get(filled[0]) for name in filled[1:] for values in sample):
        raise Unclear(
            f"{' and '.join(map(repr, filled))} could each be the {role}. Choose: data.columns.{role}='{filled[0]}'."
        )
    return (filled or candidates)[:1]


def _numbered(role: str, names: list[str]) -> list[str]:
    columns = sorted((name for name in names if tag(name, role)), key=lambda name: tag(name, role) or "")
    return columns if len(columns) > 1 else []


def _shape(given: dict[str, list[str]], found: dict[str, list[str]], free: list[str], names: list[str]) -> str:
    for shape, roles in _SHAPES.items():
        if any(given.get(role) for role in roles):
            if "scores" in given and "answers" not in given and "chosen" in found:
                return "pair"
            if len(given.get("scores", [])) == 1 and "answers" not in given | found:
                return "single"  # One answer to a row, with its rating.
            return shape
    if "rejected" in found or ("chosen" in found and not _numbered("answers", free) and "answers" not in found):
        return "pair"
    if _numbered("answers", free) or ("answers" in found and "completion" not in found):
        return "contest"
    if found.keys() & {"completion", "messages", "prompt"} or any(given.get(role) for role in _CONTEXT):
        return "single"
    if "text" in found and not found.keys() & {"label", "rating"}:
        return "text"
    raise Unclear(
        f"no known shape has the columns {', '.join(names[:20])}. Name them: data.columns.prompt=NAME with "
        "data.columns.chosen and .rejected, or with .completion (and .label); or data.columns.text=NAME."
    )


def _contest(
    given: dict[str, list[str]], found: dict[str, list[str]], free: list[str], sample: list[dict[str, Any]]
) -> dict[str, list[str]]:
    answers = given.get("answers") or _numbered("answers", free) or _only("answers", found.get("answers", []), sample)
    judges: dict[str, list[str]] = {role: given[role] for role in ("winner", "scores", "ranks") if given.get(role)}
    if not judges:
        verdicts = [name for kind in ("winner", "chosen", "label") for name in found.get(kind, [])]
        judges = {"winner": _only("winner", verdicts, sample)} if len(answers) == 2 and verdicts else {}
    if not judges:
        for role in ("scores", "ranks"):
            columns = _numbered(role, free)
            if columns and [tag(name, role) for name in columns] != [tag(name) for name in answers]:
                raise Unclear(f"the {role} do not match the answers. List them in order: data.columns.{role}=[A,B].")
            if columns := columns or _only(role, found.get(role, []), sample) or _inside(role, answers, sample):
                return {"answers": answers, role: columns}
    return {"answers": answers, **judges}


def _inside(role: str, answers: list[str], sample: list[dict[str, Any]]) -> list[str]:
    """The key that holds the score or rank, where every answer is an object that carries its own."""
    lists = (values.get(answers[0]) for values in sample) if len(answers) == 1 else ()
    items = [item for value in lists if isinstance(value, list) for item in value if isinstance(item, dict)]
    keys = dict.fromkeys(key for item in items for key in item)
    return _only(role, [key for key in keys if _role(key) == ("rating" if role == "scores" else role)], items)


def _pair_scores(names: list[str], sample: list[dict[str, Any]]) -> list[str]:
    nested = [f"{name}.{key}" for row in sample[:1] for name in row if isinstance(row[name], dict) for key in row[name]]
    sides = [
        [
            n
            for n in names + nested
            if re.fullmatch(f"(score|rating){side}|{side}(score|rating)", normal(n.split(".")[-1]))
        ]
        for side in ("chosen", "rejected")
    ]
    return [side[0] for side in sides] if all(len(side) == 1 for side in sides) else []


def _check_complete(shape: str, roles: dict[str, list[str]], names: list[str]) -> None:
    missing = [role for role in {"pair": _SHAPES["pair"], "contest": ("answers",)}.get(shape, ()) if role not in roles]
    if shape == "single" and "messages" not in roles:
        missing = [role for role in ("prompt", "completion") if role not in roles]
    listing = f"The columns are {', '.join(names[:20])}."
    if missing:
        raise Unclear(f"no column holds the {missing[0]}. {listing} Add data.columns.{missing[0]}=NAME.")
    if shape == "contest" and not roles.keys() & {"winner", "scores", "ranks"}:
        raise Unclear(
            f"nothing says which of {', '.join(roles['answers'])} is better. {listing} Add data.columns.winner=NAME "
            "(a list of columns is a vote), data.columns.scores=[A,B] or data.columns.ranks=[A,B]."
        )

"""Which column plays which role, and so which shape a table has. Names propose a reading, and values confirm it."""

import dataclasses
from typing import Any

from alignment.data import branches, contest_columns, doubts, rated_turns, turns
from alignment.data.advice import override
from alignment.data.candidates import Candidates
from alignment.data.layout import CONTEXT, JUDGES
from alignment.data.layout import Layout as Layout
from alignment.data.names import is_known as is_known
from alignment.data.names import leaf, polarity, role_of, side_of
from alignment.data.names import tag as tag
from alignment.data.records import Unclear
from alignment.data.sample import Sample, is_texts
from alignment.data.values import as_list as as_list
from alignment.data.values import normal as normal
from alignment.data.values import value_at as value_at
from alignment.recipe.data_schema import Columns

_SHAPES = {
    "pair": ("chosen", "rejected"),
    "contest": ("answers", "winner", "scores", "ranks"),
    "single": ("completion", "label"),
    "text": ("text",),
}


class Incomplete(Unclear):
    """The columns lack a role that a reading needs."""


def mapped_names(columns: Columns) -> set[str]:
    return {normal(str(name)) for value in dataclasses.asdict(columns).values() for name in as_list(value)}


def recognise(names: list[str], sample: list[dict[str, Any]], columns: Columns, judged: bool = False) -> Layout:
    """The one reading of a table with these columns. `sample` holds some of its rows; `judged` asks for preferences."""
    rows = Sample(names, sample)
    try:
        return _reading(Candidates(rows, columns), judged)
    except Incomplete:
        return _reading(Candidates(rows, columns, nested=True), judged)


def recognise_prompts(names: list[str], sample: list[dict[str, Any]], columns: Columns) -> Layout:
    """The same for a stage that ignores answers, and so need not tell which column holds them or which is better."""
    rows = Sample(names, sample)
    table = Candidates(rows, columns)
    roles = _context(table, table.given.get("text"))
    if not roles["prompt"] and roles["messages"] and rows.mostly(roles["messages"][0], is_texts, 1):
        # A list of questions, as in MT-Bench. The later ones follow answers that the row does not have.
        roles["prompt"], roles["messages"] = [f"{roles['messages'][0]}.0"], []
    asks = bool(roles["prompt"] or roles["messages"])
    try:
        layout = recognise(names, sample, columns)
        # Whole conversations on each side may hold more of the prompt than its column does.
        if layout.shape == "pair" or (layout.shape == "contest" and (layout.listed or not asks)):
            return layout
    except Unclear:
        pass
    if not asks:
        roles["prompt"] = table.one("text")
    if not asks and not roles["prompt"]:
        roles = _context(Candidates(rows, columns, nested=True))
    if not roles["prompt"] and not roles["messages"]:
        raise Unclear(f"no column holds the prompt. {_listing(rows)} Add data.columns.prompt=NAME.")
    return _layout("prompts", roles, rows)


def _layout(shape: str, roles: dict[str, list[str]], sample: Sample) -> Layout:
    roles = {role: taken for role, taken in roles.items() if taken}
    return Layout(shape, roles, sample.unused(set().union(*roles.values())))


def _listing(sample: Sample) -> str:
    return f"The columns are {', '.join([*sample.names, *sample.paths][:20])}."


def _context(table: Candidates, text: list[str] | None = None) -> dict[str, list[str]]:
    roles = {role: table.one(role) for role in (*CONTEXT, "template_args", "split")}
    if "prompt" not in table.given:
        roles["prompt"] = text or roles["prompt"] + table.found.get("input", [])  # Alpaca's follows its instruction.
    return roles


def _reading(table: Candidates, judged: bool) -> Layout:
    sample, shape = table.sample, _shape(table)
    roles = {"text": table.one("text"), "split": table.one("split")} if shape == "text" else _context(table)
    if shape == "pair":
        roles |= _pair(table, roles)
    elif shape == "contest":
        roles |= contest_columns.roles(table)
    elif shape == "single":
        roles |= _single(table, roles)
        spoken = (roles["messages"] or roles["prompt"])[:1]
        if not roles["completion"] and any(map(branches.forks, (v for name in spoken for v in sample.values(name)))):
            shape, roles["label"] = "branches", []
    turn_label = rated_turns.key_in(table, roles) if shape == "single" else None
    layout = _layout(shape, roles, sample)
    layout.turn_label = turn_label
    if label := layout.roles.get("label"):
        layout.rated = bool(table.given.get("scores")) or role_of(leaf(label[0])) in ("rating", "ranks")
    if len(prompt := layout.roles.get("prompt", [])) == 1:
        layout.listed = sample.lists_exchanges(prompt[0], layout.answer_columns())
    _check_complete(layout, sample)
    doubts.check(layout, table)
    if not layout.has_preferences() and "label" not in table.given:
        layout.verdicts = doubts.unused_verdicts(layout, sample)
    if judged and not layout.has_preferences():
        raise Incomplete(_no_preferences(layout, sample))
    return layout


def _shape(table: Candidates) -> str:
    given, found, numbered = table.given, table.found, table.answers
    for shape, roles in _SHAPES.items():
        if any(given.get(role) for role in roles):
            if "scores" in given and "answers" not in given and "chosen" in found:
                return "pair"
            if (
                len(given.get("scores", given.get("ranks", []))) == 1
                and "answers" not in given | found
                and not numbered
            ):
                return "single"  # One answer to a row, with its rating.
            return shape
    if found.keys() & {"chosen", "rejected"}:
        return "pair"
    if numbered or ("answers" in found and "completion" not in found):
        return "contest"
    if found.keys() & {"completion", "messages", "prompt"} or any(given.get(role) for role in CONTEXT):
        return "single"
    if "text" in found and not found.keys() & {"label", "rating"}:
        return "text"
    raise Incomplete(
        f"no known shape has the columns {', '.join([*table.sample.names, *table.sample.paths][:20])}. Name them: "
        "data.columns.prompt=NAME data.columns.chosen=NAME data.columns.rejected=NAME for pairs; "
        "data.columns.prompt=NAME data.columns.completion=NAME for demonstrations; "
        "data.columns.prompt=NAME data.columns.completion=NAME data.columns.label=NAME for rated answers; "
        "or data.columns.text=NAME for plain text."
    )


def _pair(table: Candidates, context: dict[str, list[str]]) -> dict[str, list[str]]:
    roles = {role: table.one(role) for role in _SHAPES["pair"]}
    if not roles["chosen"] and "chosen" not in table.given:
        # A demonstration with a rejected answer beside it: its own answer is the chosen one.
        answered = [name for name in context["messages"] if table.sample.mostly(name, rated_turns.ends_with_answer)]
        roles["chosen"] = table.only("chosen", table.found.get("completion", [])) or answered
    for role in ("scores", "reasoning"):
        names = [*table.sample.names, *table.sample.paths]
        sides = [[name for name in dict.fromkeys(names) if side_of(name, role) == side] for side in _SHAPES["pair"]]
        own = [side[0] for side in sides] if all(len(side) == 1 for side in sides) else []
        roles[role] = table.given.get(role, own)
    return roles


def _single(table: Candidates, context: dict[str, list[str]]) -> dict[str, list[str]]:
    given, thumbs = table.given, table.found.get("label", [])
    ticks = "label" not in given and sorted(map(polarity, thumbs)) == [-1, 1] and "rating" not in table.found
    rating = given.get("scores") or given.get("ranks")
    label = rating or (thumbs if ticks else table.one("label", "label", "rating"))
    roles = {"completion": table.one("completion"), "label": label, "reasoning": table.one("reasoning")}
    if label and "reasoning" not in given and [normal(leaf(name)) for name in roles["reasoning"]] == ["reasoning"]:
        name = roles["reasoning"][0]
        raise Unclear(
            f"'{name}' could hold the answer's own reasoning, or the reason for its label. To train on it, add "
            f"{override('columns.reasoning', name)}; to leave it out, {override('columns.reasoning', '')}."
        )
    if context["messages"] and not roles["completion"]:
        others = [] if label or "label" in given else table.found.get("scores", [])
        names = [*label, *others, *filter(turns.marks_learning, table.free)]
        roles["per_turn"] = [
            name for name in names if rated_turns.is_per_turn(table.sample, name, context["messages"][0])
        ]
        label = roles["label"] = [name for name in label if name not in roles["per_turn"]]
    if label and context["messages"]:
        conversation = context["messages"][0]
        roles["turn"] = given["turn"] if "turn" in given else rated_turns.naming_column(table.sample, conversation)
    return roles


def _check_complete(layout: Layout, sample: Sample) -> None:
    roles, needed = layout.roles, {"pair": _SHAPES["pair"], "contest": ("answers",)}.get(layout.shape, ())
    if layout.shape == "single" and "messages" not in roles:
        needed = ("prompt", "completion")
    if missing := [role for role in needed if role not in roles]:
        cure = " ".join(f"data.columns.{role}=NAME" for role in missing)
        raise Incomplete(f"no column holds the {' or the '.join(missing)}. {_listing(sample)} Add {cure}.")
    if layout.shape == "contest" and not roles.keys() & set(JUDGES):
        raise Incomplete(
            f"nothing says which of {', '.join(roles['answers'])} is better. {_listing(sample)} Add "
            "data.columns.winner=NAME (a list of columns is a vote), data.columns.scores=[NAME,NAME] or "
            "data.columns.ranks=[NAME,NAME]."
        )
    if "reasoning" in roles and len(roles["reasoning"]) > max(1, len(layout.answer_columns())):
        raise Unclear("data.columns.reasoning lists more columns than there are answers.")


def _no_preferences(layout: Layout, sample: Sample) -> str:
    cause = f"these are {layout.describe()}, which suit sft, and this stage needs preferences. {_listing(sample)}"
    if len(layout.verdicts) == 1:
        return (
            f"{cause} If '{layout.verdicts[0]}' rates the answers, add {override('columns.label', layout.verdicts[0])}."
        )
    return (
        f"{cause} If they hold some, add data.columns.label=NAME, "
        "or data.columns.chosen=NAME data.columns.rejected=NAME."
    )

"""Which figures of two runs mean the same thing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from alignment.files import file_hash
from alignment.planning.plan import Plan
from alignment.recipe.rewards import rewards_of
from alignment.recipe.schema import Recipe
from alignment.results.findings import Findings
from alignment.runs import Run

_JUDGED = ("judge_score", "win_rate")
_SAMPLED = ("kl", "length", "repetition", "unstopped", "surprise", "reward", *_JUDGED)
_LABELLED = ("loss", "accuracy", "margin", "chosen_loss", "preference_loss")


@dataclass
class Entry:
    name: str
    run: Run
    record: dict[str, Any]
    recipe: Recipe
    plan: Plan | None
    found: Findings
    grounds: list[str | None] = field(default_factory=list)  # From `grounds_of`.

    def observed(self, figure: str) -> dict[str, Any] | None:
        """The figure prompt by prompt, so that it can be taken on those that another run has too."""
        return (self.found.evaluation.get("observations") or {}).get(figure)

    def unobserved(self, *figures: str) -> tuple[str, ...]:
        return tuple(figure for figure in figures if not self.observed(figure))

    def footing(self, figure: str) -> tuple[str | None, ...]:
        """Equal for the runs whose values of this figure are comparable."""
        figure = "reward" if figure.startswith("rewards/") else figure
        return tuple(own for own, each in zip(self.grounds, _GROUNDS, strict=True) if figure in each.figures(self))


@dataclass
class _Ground:
    value: Callable[[Entry], Any]  # What must agree. None where it does not apply.
    figures: Callable[[Entry], tuple[str, ...]]  # Those that rest on it.
    text: str  # What is said when it does not agree.
    cautions_always: bool = False  # The verdict rests on it too.


def _held_out(entry: Entry) -> str:
    # The run's digest also covers its training rows.
    file = entry.run.data / "eval.arrow"
    return file_hash(file) if file.is_file() else entry.record["data"]["digest"]


def _scored(entry: Entry) -> tuple[Any, ...]:
    """The seed picks the rows when they are not all scored."""
    rows, prompts = (entry.found.evaluation.get(key, 0) for key in ("rows", "prompts"))
    return rows, prompts, entry.recipe.train.seed if rows < entry.record["data"]["eval_rows"] else None


def _sampling(entry: Entry) -> tuple[Any, ...]:
    return tuple(entry.found.evaluation.get(key) for key in ("max_new_tokens", "temperature", "generation"))


def _ranks_by_itself(entry: Entry) -> bool:
    return entry.recipe.stage_spec.ranks_answers and not entry.recipe.stage_spec.reference


def _relative(entry: Entry) -> tuple[str, ...]:
    return ("kl", "win_rate", *(_LABELLED if entry.recipe.stage_spec.reference else ()))


_GROUNDS = [
    _Ground(
        lambda entry: entry.recipe.stage,
        lambda _: _LABELLED,
        "The stages differ, and each has figures of its own",
        cautions_always=True,
    ),
    _Ground(
        _held_out,
        lambda entry: (*_LABELLED, *entry.unobserved(*_SAMPLED)),
        "The held-out rows or their tokens differ, so the table's figures from them are not comparable",
        cautions_always=True,
    ),
    _Ground(
        _scored,
        lambda entry: entry.unobserved(*_LABELLED, *_SAMPLED),
        "Other held-out rows were scored, so the table's figures are not comparable",
        cautions_always=True,
    ),
    _Ground(
        lambda entry: entry.record["weights"],
        _relative,
        "The starting models differ, and verdicts, KL, win rates and DPO's and KTO's figures are relative to them",
        cautions_always=True,
    ),
    _Ground(
        lambda entry: entry.recipe.loss.beta if entry.recipe.stage_spec.ranks_answers else None,
        lambda _: ("margin", "preference_loss"),
        "A margin is scaled by loss.beta, so margins are not comparable",
    ),
    _Ground(
        lambda entry: entry.recipe.loss_types if _ranks_by_itself(entry) else None,
        lambda _: ("accuracy", "margin", "preference_loss"),
        "Each loss ranks answers by its own reward, so accuracies and margins are not comparable",
    ),
    _Ground(
        lambda entry: entry.found.evaluation.get("judge"),
        lambda _: _JUDGED,
        "The judges differ, so their figures are not comparable",
    ),
    _Ground(
        lambda entry: entry.found.evaluation.get("judge_commit"),
        lambda _: (),  # An earlier release recorded none, and its runs are still ranked with the others.
        "The judges are different commits on the Hub, so their figures may not be comparable",
        cautions_always=True,
    ),
    _Ground(
        lambda entry: sorted((each.spec, each.weight, each.label or "") for each in rewards_of(entry.recipe)) or None,
        lambda _: ("reward",),
        "The rewards differ, so their scores are not comparable",
    ),
    _Ground(
        _sampling, lambda _: _SAMPLED, "Replies were sampled with other settings, so their figures are not comparable"
    ),
]


def grounds_of(entry: Entry) -> list[str | None]:
    return [None if (value := each.value(entry)) is None else str(value) for each in _GROUNDS]


def cautions(entries: list[Entry]) -> list[dict[str, Any]]:
    found = []
    for place, ground in enumerate(_GROUNDS):
        groups: dict[str, list[str]] = {}
        for entry in entries:
            bears = ground.cautions_always or entry.found.figures.keys() & ground.figures(entry)
            if bears and (value := entry.grounds[place]) is not None:
                groups.setdefault(value, []).append(entry.name)
        if len(groups) > 1:
            found.append({"text": ground.text, "groups": list(groups.values())})
    return found

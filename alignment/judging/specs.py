"""What the name of a judge or a reward points at. Checking one needs no torch and no weights."""

import re
from dataclasses import dataclass
from pathlib import Path

from alignment.errors import UserError, suggest
from alignment.judging.functions import find_function
from alignment.recipe.commits import resolve_pinned
from alignment.recipe.origin import Origin
from alignment.recipe.rewards import SHIPPED, names_function
from alignment.specs import STAGES

_GOOD = ("positive", "pos", "good", "helpful", "safe", "nontoxic", "nottoxic", "polite", "acceptable", "correct")
Commits = dict[str, str] | None


@dataclass(frozen=True)
class Network:
    origin: Origin
    output: int | None  # The label whose probability is the score. None: there is one output, and it is the score.


def check_scorer(spec: str, label: str | None = None, key: str = "eval.judge", commits: Commits = None) -> None:
    if names_function(spec):
        if label:
            raise UserError(f"{key}={spec} is a function, which has no labels. Remove the label '{label}'.")
        find_function(spec, key)
    else:
        find_network(spec, label, key, commits)


def is_reward_model(origin: Origin) -> bool:
    if origin.chain:
        return STAGES[origin.chain[-1]["stage"]].is_scorer
    return any(name.endswith("ForSequenceClassification") for name in origin.config.get("architectures") or [])


def find_network(spec: str, label: str | None, key: str, commits: Commits = None) -> Network:
    """A model on the Hub is taken at its commit in `commits`. If it has none there, today's is entered."""
    path, commits = str(Path(spec).expanduser()) if spec.startswith("~") else spec, {} if commits is None else commits
    try:
        origin = resolve_pinned(path, None, commits, commits)
    except UserError as error:
        shipped = f" The shipped rewards are {', '.join(SHIPPED)}." if re.fullmatch(r"\w+", spec) else ""
        raise UserError(f"Cannot use {key}={spec}. {str(error).replace('model.path', key)}{shipped}") from None
    if not is_reward_model(origin):
        raise UserError(
            f"{key}={spec} writes text and gives no score. Give a run of `alignment reward`, a sequence classifier, "
            "or FILE.py:FUNCTION."
        )
    # transformers leaves its default, two unnamed labels, out of config.json.
    named = origin.config.get("id2label") or {index: f"LABEL_{index}" for index in range(2)}
    labels = {str(name).lower(): int(index) for index, name in named.items()}
    if origin.chain or len(labels) == 1:
        if label:
            raise UserError(f"{key}={spec} gives one score, and has no labels. Remove the label '{label}'.")
        return Network(origin, None)
    if label is not None:
        if str(label).lower() not in labels:
            raise UserError(f"{key}={spec} has no label '{label}'. {suggest(str(label), named.values())}")
        return Network(origin, labels[str(label).lower()])
    good = [index for name, index in labels.items() if re.sub(r"[\W_]", "", name) in _GOOD]
    if len(good) != 1:
        option = f"{key}-label " if key.startswith("--") else f"{key}_label="
        raise UserError(
            f"{key}={spec} has the labels {', '.join(list(named.values())[:20])}. Name the good one: {option}LABEL."
        )
    return Network(origin, good[0])

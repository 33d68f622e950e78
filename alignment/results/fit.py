"""How well a model fits the held-out labels, against the model that it started from."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from alignment.models.scoring import Answer
from alignment.recipe.schema import Loss, listed
from alignment.results.bootstrap import Bootstrap, Figure, Statistic, mean, share_ordered, share_positive
from alignment.training.stages.sft import trained_mask
from alignment.training.trainer import Row

_CONFIDENCE_BINS = 5
_PER_TOKEN = {"sigmoid_norm", "ipo"}  # These losses rank answers by their mean log-ratio, and not by its sum.
_ACCURACY, _MARGIN, _LONGER = "Preference accuracy", "Margin", "Accuracy of picking the longer answer"


@dataclass
class Labelled:
    """Held-out rows as answers to score. The two of a pair follow each other, the chosen one first."""

    stage: str
    answers: list[Answer]
    good: np.ndarray
    topics: list[Hashable]  # Equal for the answers to one prompt.

    @classmethod
    def of(cls, stage: str, rows: list[Row]) -> "Labelled":
        answers = [answer for row in rows for answer in _answers(stage, row)]
        good = (
            [row["label"] for row in rows]
            if stage == "kto"
            else [stage == "sft" or n % 2 == 0 for n in range(len(answers))]
        )
        return cls(stage, answers, np.array(good, dtype=bool), [prompt_ids(answer) for answer in answers])

    @property
    def lengths(self) -> np.ndarray:
        return np.array([answer.weights.sum() for answer in self.answers])

    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self.topics[:: 2 if self.stage in ("dpo", "reward") else 1])


def prompt_ids(answer: Answer) -> tuple[int, ...]:
    """The ids before its first scored token."""
    return tuple(answer.ids[: answer.weights.argmax()].tolist())


def _answers(stage: str, row: Row) -> list[Answer]:
    if stage != "sft":
        sides = ("completion_ids",) if stage == "kto" else ("chosen_ids", "rejected_ids")
        return [Answer.after(row["prompt_ids"], row[side]) for side in sides]
    edges = list(itertools.accumulate(row.get("seq_lengths", [])[:-1]))
    ids, weights = np.array(row["input_ids"], dtype=np.int64), np.array(trained_mask(row), dtype=np.float32)
    return [Answer(*document) for document in zip(np.split(ids, edges), np.split(weights, edges), strict=True)]


def fit_figures(held: Labelled, after: np.ndarray, before: np.ndarray | None, loss: Loss) -> dict[str, Figure]:
    """`after` and `before` are log-probabilities, or a reward model's scores. A new reward model has no `before`."""
    figure, lengths = held.bootstrap().figure, held.lengths
    if held.stage == "reward":
        margins, earlier = _margins(after), None if before is None else _margins(before)
        return {
            "accuracy": figure(_ACCURACY, share_positive(margins), 0.5 if earlier is None else share_positive(earlier)),
            "longer_accuracy": figure(_LONGER, share_positive(_margins(lengths))),
            "margin": figure(_MARGIN, mean(margins), 0.0 if earlier is None else mean(earlier)),
            "calibration_error": figure("Calibration error", _calibration_error(margins)),
        }
    assert before is not None
    if held.stage == "sft":
        return {"loss": figure("Loss per token", mean(-after, lengths), mean(-before, lengths))}
    types = set(listed(loss.type))
    per_token = types & _PER_TOKEN and not types - _PER_TOKEN - {"sft"}
    rewards = loss.beta * (after - before) / (lengths if per_token else 1)
    if held.stage == "dpo":
        figures = {
            "accuracy": figure(_ACCURACY, share_positive(_margins(rewards)), 0.5),
            "longer_accuracy": figure(_LONGER, share_positive(_margins(lengths))),
            "margin": figure(_MARGIN, mean(_margins(rewards)), 0.0),
        }
        if types in ({"sigmoid"}, {"sigmoid_norm"}):
            figures["preference_loss"] = figure("DPO loss", mean(np.logaddexp(0, -_margins(rewards))), float(np.log(2)))
        return figures
    if held.good.all() or not held.good.any():
        return {}
    good, bad = (mean(rewards * side, side) for side in (held.good, ~held.good))
    return {
        "accuracy": figure(_ACCURACY, share_ordered(rewards, held.good), 0.5),
        "longer_accuracy": figure(_LONGER, share_ordered(lengths, held.good)),
        "margin": figure(_MARGIN, lambda weights: good(weights) - bad(weights), 0.0),
    }


def _margins(values: np.ndarray) -> np.ndarray:
    return values[0::2] - values[1::2]


def _confidence(margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pair: the probability that the model gives its own pick, whether that is right, and its bin."""
    confidence = 1 / (1 + np.exp(-np.abs(margins)))
    bins = np.minimum((confidence - 0.5) * 2 * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
    return confidence, (np.sign(margins) + 1) / 2, bins


def _calibration_error(margins: np.ndarray) -> Statistic:
    confidence, right, bins = _confidence(margins)
    return lambda weights: np.abs(np.bincount(bins, weights * (confidence - right))).sum() / weights.sum()


def calibration(scores: np.ndarray) -> list[dict[str, float]]:
    confidence, right, bins = _confidence(_margins(scores))
    return [
        {"confidence": float(confidence[own].mean()), "accuracy": float(right[own].mean()), "rows": int(own.sum())}
        for own in (bins == number for number in np.unique(bins))
    ]

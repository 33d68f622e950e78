"""How well a model fits the held-out labels, against the model that it started from."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from alignment.models.scoring import Answer
from alignment.results.bootstrap import Bootstrap, Figure, Statistic, mean, share_ordered, share_positive
from alignment.training.stages.sft import trained_mask
from alignment.training.trainer import Row

_CONFIDENCE_BINS = 5
_ACCURACY, _MARGIN, _LONGER = "Preference accuracy", "Margin", "Accuracy of picking the longer answer"


@dataclass
class Labelled:
    """Held-out rows as answers to score. The two of a pair follow each other, the chosen one first."""

    stage: str
    answers: list[Answer]
    good: np.ndarray

    @classmethod
    def of(cls, stage: str, rows: list[Row]) -> "Labelled":
        answers = [answer for row in rows for answer in _answers(stage, row)]
        good = (
            [row["label"] for row in rows]
            if stage == "kto"
            else [stage == "sft" or n % 2 == 0 for n in range(len(answers))]
        )
        return cls(stage, answers, np.array(good, dtype=bool))

    @property
    def lengths(self) -> np.ndarray:
        return np.array([answer.weights.sum() for answer in self.answers])

    @property
    def prompts(self) -> list[tuple[int, ...]]:
        """The ids before each answer's first scored token."""
        return [tuple(answer.ids[: answer.weights.argmax()].tolist()) for answer in self.answers]

    @property
    def topics(self) -> list[Hashable]:
        """What answers are grouped by: their prompt, or all their text when every token of it is trained."""
        whole = (ids if len(ids) > 1 or self.stage != "sft" else None for ids in self.prompts)
        return [ids or answer.key for ids, answer in zip(whole, self.answers, strict=True)]

    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self.topics[:: 2 if self.stage in ("dpo", "reward") else 1])


def _answers(stage: str, row: Row) -> list[Answer]:
    if stage != "sft":
        sides = ("completion_ids",) if stage == "kto" else ("chosen_ids", "rejected_ids")
        return [Answer.after(row["prompt_ids"], row[side]) for side in sides]
    edges = list(itertools.accumulate(row.get("seq_lengths", [])[:-1]))
    ids, weights = np.array(row["input_ids"], dtype=np.int64), np.array(trained_mask(row), dtype=np.float32)
    return [Answer(*document) for document in zip(np.split(ids, edges), np.split(weights, edges), strict=True)]


def fit_figures(held: Labelled, after: np.ndarray, before: np.ndarray | None, beta: float) -> dict[str, Figure]:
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
    rewards = beta * (after - before)
    if held.stage == "dpo":
        return {
            "accuracy": figure(_ACCURACY, share_positive(_margins(rewards)), 0.5),
            "longer_accuracy": figure(_LONGER, share_positive(_margins(lengths))),
            "margin": figure(_MARGIN, mean(_margins(rewards)), 0.0),
        }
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

"""Figures with 95% bootstrap intervals. Whole prompts are resampled, since one prompt's rows are not independent."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
# From how often each row was drawn, to a number; NaN where those rows give none.
Statistic = Callable[[np.ndarray], float]
Interval = tuple[float, float]


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    interval: Interval | None = None
    before: float | None = None
    change: Interval | None = None  # Of value less before, with both taken on the same resamples.

    @property
    def direction(self) -> int:
        """1 if it surely rose, -1 if it surely fell, else 0."""
        return 0 if self.change is None else int(self.change[0] > 0) - int(self.change[1] < 0)


class Bootstrap:
    def __init__(self, prompts: Sequence[Hashable]) -> None:
        """`prompts` has an entry for each row."""
        numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
        self.prompts, self._owner = len(numbers), np.array([numbers[prompt] for prompt in prompts])

    def figure(self, label: str, after: Statistic, before: Statistic | float | None = None) -> Figure:
        """A number as `before` is a level that is known exactly, such as chance."""
        baseline = before if callable(before) else lambda _: before or 0.0
        generator = np.random.RandomState(0)
        draws = np.empty((RESAMPLES, 2))
        with np.errstate(invalid="ignore", divide="ignore"):
            for draw in draws:
                counts = np.bincount(generator.randint(self.prompts, size=self.prompts), minlength=self.prompts)
                weights = counts[self._owner]
                draw[:] = after(weights), baseline(weights)
        once = np.ones(len(self._owner))
        value, interval = float(after(once)), _middle(draws[:, 0])
        if before is None:
            return Figure(label, value, interval)
        return Figure(label, value, interval, float(baseline(once)), _middle(draws[:, 0] - draws[:, 1]))


def _middle(values: np.ndarray) -> Interval | None:
    values = values[np.isfinite(values)]
    return (float(np.quantile(values, 0.025)), float(np.quantile(values, 0.975))) if len(values) else None


def mean(values: Sequence[float] | np.ndarray, per: Sequence[float] | np.ndarray | None = None) -> Statistic:
    """The mean over rows, or with `per` the ratio of the two sums."""
    top = np.asarray(values, dtype=float)
    bottom = np.ones(len(top)) if per is None else np.asarray(per, dtype=float)
    return lambda weights: (weights @ top) / (weights @ bottom)


def share_positive(margins: np.ndarray) -> Statistic:
    """A tie counts half, so that an unchanged model scores 0.5."""
    return mean((np.sign(margins) + 1) / 2)


def share_ordered(values: np.ndarray, good: np.ndarray) -> Statistic:
    """Of all pairs of a good and a bad row, the share in which the good one is higher. A tie counts half."""
    _, level = np.unique(values, return_inverse=True)

    def statistic(weights: np.ndarray) -> float:
        goods, bads = np.bincount(level, weights * good), np.bincount(level, weights * ~good)
        return goods @ (bads.cumsum() - bads / 2) / (goods.sum() * bads.sum())

    return statistic

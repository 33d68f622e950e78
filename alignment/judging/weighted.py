"""A recipe's rewards together: each one's scores, and their weighted sum."""

from collections.abc import Collection
from typing import Any

import numpy as np

from alignment.judging.functions import FunctionScorer
from alignment.judging.prompts import Prompt
from alignment.judging.scorers import load_scorer
from alignment.recipe.rewards import Reward


class WeightedRewards:
    def __init__(self, rewards: list[Reward], device: str, precision: str, commits: dict[str, str]) -> None:
        self.weights = {each.name: each.weight for each in rewards}
        self.scorers = {
            each.name: load_scorer(each.spec, each.label, device, precision, "online.reward", commits)
            for each in rewards
        }
        self._functions = [each for each in self.scorers.values() if isinstance(each, FunctionScorer)]

    def tell(self, state: Any, columns: Collection[str]) -> None:
        """The trainer's state, and the columns that any row of the data has."""
        for function in self._functions:
            function.state, function.known_columns = state, columns

    def score(self, prompts: list[Prompt], replies: list[str]) -> dict[str, np.ndarray]:
        """By name, unweighted, and NaN where a reward does not apply."""
        return {name: np.array(scorer.score(prompts, replies)) for name, scorer in self.scorers.items()}

    def total(self, scores: dict[str, np.ndarray]) -> np.ndarray:
        """NaN where none applies. One that is only watched has no say in that either."""
        terms = np.array([weight * scores[name] for name, weight in self.weights.items() if weight])
        return np.where(np.isnan(terms).all(axis=0), np.nan, np.nansum(terms, axis=0))

    def take_logged(self) -> list[tuple[str, float]]:
        """What the functions have given to `log_metric` since the last call."""
        logged = [entry for function in self._functions for entry in function.logged]
        for function in self._functions:
            function.logged.clear()
        return logged

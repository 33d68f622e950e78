"""A reward model: the chosen conversation should score above the rejected one."""

from typing import Any

from trl import RewardConfig, RewardTrainer

from alignment.recipe.schema import Recipe
from alignment.training.trainer import Row, StepTrainer


class Reward(StepTrainer, RewardTrainer):
    config_class = RewardConfig
    filler = {"prompt_ids": [0], "chosen_ids": [0], "rejected_ids": [1]}

    @classmethod
    def config_fields(cls, recipe: Recipe, summary: dict[str, Any], flatten: bool) -> dict[str, Any]:
        return {"disable_dropout": False}

    def counts(self, row: Row) -> dict[str, int]:
        return {"tokens": sum(len(ids) for ids in self.example(row).values()), "scored_tokens": 2}

    def example(self, row: Row) -> Row:
        return {side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")}

"""Supervised fine-tuning. The loss is the mean over the step's trained tokens."""

import itertools
from typing import Any

from trl import SFTConfig, SFTTrainer

from alignment.recipe.schema import Recipe
from alignment.training.trainer import Row, StepTrainer


class Sft(StepTrainer, SFTTrainer):
    config_class = SFTConfig
    filler = {"input_ids": [0, 0], "loss_mask": [0, 1]}
    loss_unit = "scored_tokens"
    metric_units = dict.fromkeys(("entropy", "mean_token_accuracy"), "scored_tokens")

    @classmethod
    def config_fields(cls, recipe: Recipe, summary: dict[str, Any], flatten: bool) -> dict[str, Any]:
        return {"loss_type": recipe.loss_types[0], "padding_free": recipe.train.packing and flatten}

    def counts(self, row: Row) -> dict[str, int]:
        return {"tokens": len(row["input_ids"]), "scored_tokens": sum(trained_mask(row))}

    def example(self, row: Row) -> Row:
        labels = [
            token if trained else -100 for token, trained in zip(row["input_ids"], trained_mask(row), strict=True)
        ]
        lengths = {"seq_lengths": row["seq_lengths"]} if "seq_lengths" in row else {}
        return {"input_ids": row["input_ids"], "labels": labels, **lengths}


def trained_mask(row: Row) -> list[int]:
    """The loss mask without each document's first token, which nothing predicts."""
    mask = list(row["loss_mask"])
    for start in (0, *itertools.accumulate(row.get("seq_lengths", [])[:-1])):
        mask[start] = 0
    return mask

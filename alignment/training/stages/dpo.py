"""Direct preference optimization, with any of TRL's losses."""

from typing import Any

from trl import DPOConfig, DPOTrainer

from alignment.models.scoring import Answer
from alignment.recipe.schema import Recipe
from alignment.training.trainer import Row, StepTrainer


class Dpo(StepTrainer, DPOTrainer):
    config_class = DPOConfig
    filler = {"prompt_ids": [0], "chosen_ids": [0], "rejected_ids": [0]}
    metric_units = {
        "entropy": "scored_tokens",
        "mean_token_accuracy": "chosen_tokens",
        "logits/chosen": "chosen_tokens",
        "logits/rejected": "rejected_tokens",
    }

    @classmethod
    def config_fields(cls, recipe: Recipe, summary: dict[str, Any], flatten: bool) -> dict[str, Any]:
        loss = recipe.loss
        return {
            "loss_type": recipe.loss_types,
            "loss_weights": loss.weights,
            "beta": loss.beta,
            "label_smoothing": loss.label_smoothing,
            "disable_dropout": False,
        }

    def counts(self, row: Row) -> dict[str, int]:
        chosen, rejected = len(row["chosen_ids"]), len(row["rejected_ids"])
        return {
            "tokens": 2 * len(row["prompt_ids"]) + chosen + rejected,
            "scored_tokens": chosen + rejected,
            "chosen_tokens": chosen,
            "rejected_tokens": rejected,
        }

    def reference_answers(self, row: Row) -> list[Answer]:
        answers = [Answer.after(row["prompt_ids"], row[side]) for side in ("chosen_ids", "rejected_ids")]
        if self.args.ld_alpha is not None:
            # LD-DPO discounts the tokens by which one answer outlasts the other.
            common = min(len(answer.ids) for answer in answers)
            for answer in answers:
                answer.weights[common:] = self.args.ld_alpha
        return answers

    def example(self, row: Row) -> Row:
        chosen, rejected = self.reference_of(row)
        return {**row, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}

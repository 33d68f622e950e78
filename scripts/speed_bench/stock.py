"""Stock TRL on the rows of a run directory. Most of it is in the package, since `alignment selftest` uses it too."""

from typing import Any

from alignment.inputs import stored_inputs
from alignment.runs import Run
from alignment.selftest import stock
from alignment.selftest.stock import ordered_rows, stock_classes
from alignment.stages.reference_free import gamma, is_cpo
from alignment.training.trl_private import experimental

CLASSES = {stage: stock_classes(stage) for stage in ("sft", "reward", "dpo", "kto")}
EXPERIMENTAL = {"orpo": "orpo:ORPO", "simpo": "cpo:CPO"}

__all__ = ["CLASSES", "EXPERIMENTAL", "ordered_rows", "sorted_rows", "stock_trainer"]


class _GivenIds:
    @staticmethod
    def tokenize_row(row: dict[str, list[int]]) -> dict[str, list[int]]:
        prompt, columns = row["prompt_ids"], {}
        for side in ("chosen", "rejected"):
            answer = row[f"{side}_ids"]
            columns[f"{side}_input_ids"] = prompt + answer
            columns[f"{side}_attention_mask"] = [1] * len(prompt + answer)
            columns[f"{side}_labels"] = [-100] * len(prompt) + answer
        return columns


def stock_trainer(run: Run, plan: dict[str, Any], micro_batch: int, **fields: Any) -> Any:
    """For ORPO, SimPO and CPO it is one of TRL's experimental trainers, which ours are not built on."""
    recipe = run.recipe()
    if name := EXPERIMENTAL.get(recipe.stage):
        fields.pop("pad_to_multiple_of", None)  # They pad to the longest row.
        fields["classes"] = experimental(f"{name}Trainer"), experimental(f"{name}Config")
        fields |= {"mixins": (_GivenIds,), "remove_unused_columns": False}
    if recipe.stage == "simpo":
        loss = recipe.loss
        fields |= {"loss_type": "sigmoid" if is_cpo(loss) else "simpo", "label_smoothing": loss.label_smoothing}
        fields |= {"simpo_gamma": gamma(loss), "cpo_alpha": loss.nll_weight or 0.0}
    return stock.stock_trainer(run, plan, micro_batch, **fields)


def sorted_rows(run: Run) -> list[dict[str, Any]]:
    """Longest first, which leaves a micro-batch of several rows the least padding."""
    rows = ordered_rows(run, stored_inputs(run).data.train)
    return sorted(rows, key=lambda row: -len(row.get("prompt_ids", ())) - _longest_answer(row))


def _longest_answer(row: dict[str, Any]) -> int:
    return max(len(ids) for name, ids in row.items() if name.endswith("_ids") and name != "prompt_ids")

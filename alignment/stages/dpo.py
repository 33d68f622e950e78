from typing import Any

from alignment.errors import UserError
from alignment.recipe.schema import Loss, Recipe, listed
from alignment.specs import Rows, Stage

_PER_TOKEN = {"sigmoid_norm", "ipo"}  # These losses rank answers by their mean log-ratio, and not by its sum.


class _Dpo(Stage):
    def check(self, recipe: Recipe) -> None:
        if "exo_pair" in recipe.loss_types and not recipe.loss.label_smoothing:
            raise UserError("loss.type=exo_pair needs label smoothing. Add loss.label_smoothing=1e-3.")

    def rewards(self, loss: Loss, log_probs: Any, lengths: Any) -> Any:
        types = set(listed(loss.type))
        per_token = types & _PER_TOKEN and not types - _PER_TOKEN - {"sft"}
        return loss.beta * log_probs / (lengths if per_token else 1)

    def pair_losses(self, loss: Loss, margins: Any) -> Any:
        import numpy as np

        return np.logaddexp(0, -margins) if set(listed(loss.type)) in ({"sigmoid"}, {"sigmoid_norm"}) else None


DPO = _Dpo(
    name="dpo",
    summary="align on pairs",
    rows=Rows.PAIRS,
    trainer="alignment.training.stages.dpo:Dpo",
    losses=(
        "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot",
        "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo",
    ),
    measured="whether training made preferred held-out answers more likely than rejected ones",
    reference=True,
    combines_losses=True,
    losses_across_rows=("aot", "aot_unpaired", "sft"),
    smoothed_losses=("aot", "aot_unpaired", "exo_pair", "robust", "udpo"),
    losses_reaching_zero=("hinge",),
    trl_fields=(
        "activation_offloading", "router_aux_loss_coef", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef",
        "use_weighting", "discopop_tau",
    ),
)  # fmt: skip

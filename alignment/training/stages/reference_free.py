"""ORPO, SimPO and CPO, by the loss functions of TRL's experimental trainers.

Those trainers take the NLL term as a mean over the tokens of a micro-batch. Here it is a mean over the tokens of the
whole step, which is theirs with one micro-batch a step.
"""

from typing import Any

from torch import Tensor

from alignment.stages.reference_free import gamma, is_cpo
from alignment.training import trl_private
from alignment.training.stages.pairwise import Metrics, PairTrainer, Scores

# An answer whose probability rounds to 1 has infinite odds, and a gradient that is not a number.
_SUREST = -1e-6


class _ReferenceFree(PairTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Unlike TRL's other trainers, these add a router's loss only where it is asked for.
        asked = getattr(self.model.config.get_text_config(), "output_router_logits", False)
        if not asked and self.args.router_aux_loss_coef is None:
            trl_private.without_router_loss(self)


class Orpo(_ReferenceFree):
    @property
    def nll_on_prompt(self) -> bool:
        return bool(self.recipe.loss.nll_on_prompt)

    def pair_loss(self, chosen: Scores, rejected: Scores) -> tuple[Tensor, Metrics]:
        means = chosen.mean_log_prob, rejected.mean_log_prob
        gains, _, _, ratio, odds = trl_private.odds_ratio_loss(self, *(each.clamp(max=_SUREST) for each in means))
        metrics = {"logps/chosen": means[0], "logps/rejected": means[1], "nll_loss": chosen.nll}
        metrics |= {"log_odds_ratio": ratio.expand_as(gains), "log_odds_chosen": odds.expand_as(gains)}
        return chosen.nll - gains, metrics


class Simpo(_ReferenceFree):
    def pair_loss(self, chosen: Scores, rejected: Scores) -> tuple[Tensor, Metrics]:
        loss = self.recipe.loss
        scores = [each.log_prob if is_cpo(loss) else each.mean_log_prob for each in (chosen, rejected)]
        losses, _, _ = trl_private.cpo_loss(self, *scores, gamma=gamma(loss), label_smoothing=loss.label_smoothing)
        metrics = {"logps/chosen": scores[0], "logps/rejected": scores[1], "nll_loss": chosen.nll}
        return losses + (loss.nll_weight or 0) * chosen.nll, metrics

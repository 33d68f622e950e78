from alignment.errors import UserError
from alignment.recipe.checks import above_zero, one_of
from alignment.recipe.ppo_schema import Ppo
from alignment.recipe.schema import Recipe
from alignment.specs import Rows
from alignment.stages.online import MEASURED, SHARED_TRL_FIELDS, Online


class _Ppo(Online):
    def check(self, recipe: Recipe) -> None:
        super().check(recipe)
        ppo = recipe.ppo
        one_of("ppo.value", ppo.value, ["head", "reward"])
        one_of("ppo.kl_estimator", ppo.kl_estimator, ["k1", "k3"])
        above_zero("ppo", ppo, "value_lr", "value_weight", "value_clip", "kl_target", "kl_horizon")
        for name in ("gamma", "lam"):
            if not 0 <= (value := getattr(ppo, name)) <= 1:
                raise UserError(f"ppo.{name} is {value}. Set it from 0 to 1.")
        samples = recipe.train.global_batch * recipe.online.samples_per_prompt
        if samples < 2:
            raise UserError("ppo whitens advantages over a step's samples. Set train.global_batch to 2 or more.")
        _check_kl(recipe, samples)
        if recipe.method_spec.mixin and (ppo.value != "head" or ppo.value_lr):
            key = "value_lr" if ppo.value == "head" else "value"
            raise UserError(
                f"method={recipe.method} would ignore ppo.{key}, since it picks and updates the weights in its own "
                "way. Remove it, or use method=lora or full."
            )


def _check_kl(recipe: Recipe, samples: int) -> None:
    ppo = recipe.ppo
    if ppo.kl_target is None:
        if ppo.kl_horizon != Ppo.kl_horizon:
            raise UserError("ppo.kl_horizon is for an adaptive KL coefficient. Add ppo.kl_target, or remove it.")
    elif not recipe.loss.beta:
        raise UserError("ppo.kl_target adapts loss.beta by factors, so it would stay 0. Set loss.beta above 0.")
    elif ppo.kl_horizon < samples:
        raise UserError(
            f"ppo.kl_horizon={ppo.kl_horizon} counts samples, and one step has {samples}. Set it to that or more."
        )


PPO = _Ppo(
    name="ppo",
    summary="raise a reward on sampled answers, each token against a learned value",
    rows=Rows.PROMPTS,
    trainer="alignment.training.stages.ppo:Ppo",
    losses=("ppo",),
    measured=MEASURED,
    trl_fields=SHARED_TRL_FIELDS,
    learns_values=True,
)

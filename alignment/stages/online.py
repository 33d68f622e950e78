from alignment.errors import UserError
from alignment.recipe.checks import above_zero
from alignment.recipe.ppo_schema import Ppo
from alignment.recipe.schema import Recipe
from alignment.specs import Rows, Stage

MEASURED = "the training reward of replies to held-out prompts"
SHARED_TRL_FIELDS = (
    "router_aux_loss_coef", "vllm_model_impl", "vllm_enable_sleep_mode", "vllm_tensor_parallel_size",
    "vllm_server_timeout", "vllm_group_port",
)  # fmt: skip
_TRL_FIELDS = (*SHARED_TRL_FIELDS, "mask_truncated_completions")


class Online(Stage):
    def check(self, recipe: Recipe) -> None:
        online = recipe.online
        above_zero("online", online, "epochs", "mini_batches", "clip", "clip_high", "stop_kl")
        if (online.clip or 0) >= 1:
            raise UserError(f"online.clip is {online.clip}, so no ratio could fall to 1 minus that. Set it below 1.")
        if (online.mini_batches or 1) > recipe.train.global_batch:
            raise UserError(
                f"online.mini_batches={online.mini_batches} is more than a step's {recipe.train.global_batch} prompts, "
                "whose samples stay together. Lower it, or raise train.global_batch."
            )
        # cispo caps the ratio itself at the upper limit, so that counts in any update.
        keys = {"online.clip": online.clip, "online.stop_kl": online.stop_kl, "trl.delta": recipe.trl.get("delta")}
        keys |= {} if recipe.loss_types == ["cispo"] else {"online.clip_high": online.clip_high}
        if online.updates == 1 and (key := next((key for key, value in keys.items() if value), None)):
            raise UserError(
                f"{key} would be ignored, since a step's only update finds the policy unmoved. Raise online.epochs or "
                f"online.mini_batches, or add {key}=null."
            )
        if not self.learns_values and (
            key := next((k for k, v in vars(Ppo()).items() if vars(recipe.ppo)[k] != v), "")
        ):
            raise UserError(f"{self.name} has no value model, and would ignore ppo.{key}. Remove it, or run ppo.")


class _Grpo(Online):
    def check(self, recipe: Recipe) -> None:
        super().check(recipe)
        corrected = recipe.online.vllm and recipe.trl.get("vllm_importance_sampling_correction", True)
        if corrected and (recipe.online.top_k or recipe.online.top_p < 1):
            raise UserError(
                "grpo corrects for vLLM's rounding by comparing probabilities, which online.top_p and top_k distort. "
                "Remove them, or add trl.vllm_importance_sampling_correction=false."
            )


RLOO = Online(
    name="rloo",
    summary="raise a reward on sampled answers, each against the mean of the others",
    rows=Rows.PROMPTS,
    trainer="alignment.training.stages.online:Rloo",
    losses=("rloo",),
    measured=MEASURED,
    trl_fields=(*_TRL_FIELDS, "normalize_advantages", "reward_clip_range"),
)
GRPO = _Grpo(
    name="grpo",
    summary="raise a reward on sampled answers, each against its group",
    rows=Rows.PROMPTS,
    trainer="alignment.training.stages.online:Grpo",
    losses=("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    measured=MEASURED,
    trl_fields=(
        *_TRL_FIELDS, "scale_rewards", "importance_sampling_level", "use_bias_correction_kl", "sapo_temperature_neg",
        "sapo_temperature_pos", "vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg",
        "delta", "off_policy_mask_threshold", "vllm_importance_sampling_correction", "vllm_importance_sampling_mode",
        "vllm_importance_sampling_clip_max", "vllm_importance_sampling_clip_min",
    ),
)  # fmt: skip

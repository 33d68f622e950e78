from alignment.errors import UserError
from alignment.recipe.schema import Recipe
from alignment.specs import Rows, Stage

_MEASURED = "the training reward of replies to held-out prompts"
_TRL_FIELDS = (
    "router_aux_loss_coef", "mask_truncated_completions", "vllm_model_impl", "vllm_enable_sleep_mode",
    "vllm_tensor_parallel_size", "vllm_server_timeout", "vllm_group_port",
)  # fmt: skip


class _Grpo(Stage):
    def check(self, recipe: Recipe) -> None:
        corrected = recipe.online.vllm and recipe.trl.get("vllm_importance_sampling_correction", True)
        if corrected and (recipe.online.top_k or recipe.online.top_p < 1):
            raise UserError(
                "grpo corrects for vLLM's rounding by comparing probabilities, which online.top_p and top_k distort. "
                "Remove them, or add trl.vllm_importance_sampling_correction=false."
            )


RLOO = Stage(
    name="rloo",
    summary="raise a reward on sampled answers, each against the mean of the others",
    rows=Rows.PROMPTS,
    trainer="alignment.training.stages.online:Rloo",
    losses=("rloo",),
    measured=_MEASURED,
    trl_fields=(*_TRL_FIELDS, "normalize_advantages", "reward_clip_range"),
)
GRPO = _Grpo(
    name="grpo",
    summary="raise a reward on sampled answers, each against its group",
    rows=Rows.PROMPTS,
    trainer="alignment.training.stages.online:Grpo",
    losses=("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    measured=_MEASURED,
    trl_fields=(
        *_TRL_FIELDS, "scale_rewards", "importance_sampling_level", "use_bias_correction_kl", "sapo_temperature_neg",
        "sapo_temperature_pos", "vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg",
        "off_policy_mask_threshold", "vllm_importance_sampling_correction", "vllm_importance_sampling_mode",
        "vllm_importance_sampling_clip_max", "vllm_importance_sampling_clip_min",
    ),
)  # fmt: skip

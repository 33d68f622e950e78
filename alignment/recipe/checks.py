"""Refuses recipes whose values have the right types and still make no sense."""

import math
from collections.abc import Sequence
from typing import Any

from alignment.errors import UserError, suggest
from alignment.recipe import trl_names, trl_values
from alignment.recipe.data_schema import check_data
from alignment.recipe.eval_schema import check_eval
from alignment.recipe.hardware_schema import check_hardware
from alignment.recipe.image_schema import check_images
from alignment.recipe.rewards import check_rewards
from alignment.recipe.schema import Recipe, listed
from alignment.recipe.validation import check_validation
from alignment.specs import AUTO, METHODS, STAGES, Rows

_POSITIVE = (
    "train.global_batch train.lr train.epochs train.max_steps train.max_length train.max_prompt_length "
    "train.adam_epsilon train.log_steps train.save_steps train.save_minutes train.keep_checkpoints lora.r lora.alpha "
    "loss.beta loss.desirable_weight loss.undesirable_weight train.eval_rows train.patience"
)
_NOT_NEGATIVE = (
    "train.warmup_steps train.weight_decay train.max_grad_norm train.seed loss.gamma_beta_ratio loss.nll_weight "
    "train.eval_steps"
)
_FRACTIONS = {"train.warmup_ratio": 1.0, "lora.dropout": 1.0, "loss.label_smoothing": 0.5}


def check_recipe(recipe: Recipe) -> None:
    _check_choices(recipe)
    _check_numbers(recipe)
    _check_loss(recipe)
    _check_trl_fields(recipe)
    check_data(recipe.data)
    check_hardware(recipe.hw)
    check_eval(recipe.eval)
    check_images(recipe.images)
    check_method(recipe)
    check_online(recipe)
    check_validation(recipe)
    recipe.stage_spec.check(recipe)
    trl_values.check_values(recipe.trl)
    trl_values.check_schedule(recipe.train.schedule, recipe.train.lr, recipe.trl)
    if recipe.train.packing and recipe.stage_spec.rows != Rows.CONVERSATIONS:
        raise UserError(f"train.packing is for sft; {recipe.stage} computes no padding anyway. Remove it.")
    if recipe.lora.targets == []:
        raise UserError("lora.targets is empty, so nothing would train. Remove it to adapt every linear layer.")
    limit = recipe.model.shape.max_positions if recipe.model.shape else 0
    if 0 < limit < recipe.train.max_length:
        raise UserError(
            f"train.max_length={recipe.train.max_length} is more than this model's {limit} positions. "
            f"Set train.max_length={limit} or less."
        )


def one_of(key: str, value: Any, known: Sequence[str]) -> None:
    if value not in known:
        raise UserError(f"There is no {key}={value}. {suggest(str(value), known)}")


def _check_choices(recipe: Recipe) -> None:
    one_of("method", recipe.method, [AUTO, *METHODS])
    one_of("train.schedule", recipe.train.schedule, trl_names.SCHEDULES)
    one_of("train.optimizer", recipe.train.optimizer, ["adamw", *trl_names.OPTIMIZERS])
    one_of("quant.type", recipe.quant.type, ["nf4", "fp4"])
    for name in listed(recipe.report_to):
        one_of("report_to", name, ["tensorboard", "wandb"])


def _check_numbers(recipe: Recipe) -> None:
    def value_of(key: str) -> float | None:
        section, name = key.split(".")
        return getattr(getattr(recipe, section), name)

    for key in _POSITIVE.split():
        # An online stage can do without a reference.
        if key == "loss.beta" and recipe.is_online and recipe.loss.beta == 0:
            continue
        if (value := value_of(key)) is not None and not 0 < value < math.inf:
            raise UserError(f"{key} is {value}. Set it above 0.")
    for key in _NOT_NEGATIVE.split():
        if (value := value_of(key)) is not None and not 0 <= value < math.inf:
            raise UserError(f"{key} is {value}. Set it to 0 or more.")
    for key, limit in _FRACTIONS.items():
        if not 0 <= (value_of(key) or 0) < limit:
            raise UserError(f"{key} is {value_of(key)}. Set it to at least 0 and less than {limit:g}.")
    if recipe.train.seed >= 2**32:
        raise UserError(f"train.seed is {recipe.train.seed}. Set it below 2**32.")


def _check_loss(recipe: Recipe) -> None:
    loss, types, stage = recipe.loss, recipe.loss_types, recipe.stage_spec
    for name in types or ["null"]:
        other = next((each.name for each in STAGES.values() if name in each.losses), None)
        if other and name not in stage.losses:
            raise UserError(
                f"{stage.name} has no loss.type={name}. That is `alignment {other} loss.type={name}`. For "
                f"{stage.name}, choose from: {', '.join(stage.losses)}."
            )
        one_of("loss.type", name, stage.losses)
    if len(types) > 1 and not stage.combines_losses:
        raise UserError(f"Only dpo combines several losses. Give {recipe.stage} one loss.type.")
    if loss.weights is not None and (not stage.combines_losses or len(loss.weights) != len(types)):
        raise UserError(f"loss.weights is for dpo, and needs one weight for each of loss.type={types}.")
    if loss.weights and not (all(0 <= weight < math.inf for weight in loss.weights) and any(loss.weights)):
        raise UserError(
            f"loss.weights is {loss.weights}. A negative weight trains toward the rejected answers, and with all at 0 "
            "nothing trains. Set each to 0 or more, and one above 0."
        )
    if loss.label_smoothing and not set(stage.smoothed_losses) & set(types):
        others = f", or choose a loss that uses it: {', '.join(stage.smoothed_losses)}" * bool(stage.smoothed_losses)
        raise UserError(f"loss.type={','.join(types)} would ignore loss.label_smoothing. Remove it{others}.")
    for key in dict.fromkeys(key for each in STAGES.values() for key in each.loss_keys):
        if getattr(loss, key) is not None and not set(stage.loss_keys.get(key, ())) & set(types):
            readers = dict.fromkeys(name for each in STAGES.values() for name in each.loss_keys.get(key, ()))
            raise UserError(
                f"loss.type={','.join(types)} would ignore loss.{key}, which is for {' and '.join(readers)}. Remove "
                f"it, or add loss.{key}=null."
            )
    if stage.rows != Rows.LABELLED and (loss.desirable_weight or loss.undesirable_weight):
        raise UserError(f"Class weights are for kto; {recipe.stage} would ignore them. Remove them.")


def _check_trl_fields(recipe: Recipe) -> None:
    free = trl_names.free_fields(recipe.stage)
    for name in recipe.trl:
        if name in trl_names.OWNED_FIELDS:
            raise UserError(f"trl.{name} belongs to the recipe or the plan: {trl_names.OWNED_FIELDS[name]}.")
        if name not in free:
            raise UserError(f"TRL's {recipe.stage} config has no field '{name}'. {suggest(name, free)}")


def check_method(recipe: Recipe) -> None:
    recipe.method_spec.check(recipe)


def above_zero(section: str, values: object, *names: str) -> None:
    for name in names:
        if (value := getattr(values, name)) is not None and not 0 < value < math.inf:
            raise UserError(f"{section}.{name} is {value}. Set it above 0.")


def refuse_ignored(recipe: Recipe, why: str, *fields: str) -> None:
    for name in fields:
        if name in recipe.trl:
            raise UserError(f"method={recipe.method} {why}, so it would ignore trl.{name}. Remove it.")


def check_online(recipe: Recipe) -> None:
    online = recipe.online
    if not recipe.is_online:
        if online.reward:
            raise UserError(f"online.reward is for rloo, grpo and ppo; {recipe.stage} would ignore it. Try eval.judge.")
        return
    if online.samples_per_prompt < 2 and not recipe.stage_spec.learns_values:
        raise UserError(
            f"online.samples_per_prompt is {online.samples_per_prompt}, and {recipe.stage} learns by comparing a "
            "prompt's samples. Set it to 2 or more."
        )
    above_zero("online", online, "samples_per_prompt", "max_new_tokens", "temperature")
    if not 0 < online.top_p <= 1:
        raise UserError(f"online.top_p is {online.top_p}. Set it above 0 and at most 1.")
    if online.top_k < 0 or online.top_k == 1:
        raise UserError(f"online.top_k is {online.top_k}. Set it to 0, or to 2 or more so that samples can differ.")
    if not 0 <= (online.unstopped_penalty or 0) < math.inf:
        raise UserError(
            f"online.unstopped_penalty is {online.unstopped_penalty}. It is subtracted, so set it to 0 or more."
        )
    check_rewards(recipe)
    _check_vllm(recipe)


def _check_vllm(recipe: Recipe) -> None:
    online = recipe.online
    if not 0 < online.vllm_memory < 1:
        raise UserError(f"online.vllm_memory is {online.vllm_memory}. Set it above 0 and below 1.")
    if not online.vllm:
        keys = ["online.vllm_url"] * bool(online.vllm_url) + [f"trl.{n}" for n in recipe.trl if n.startswith("vllm_")]
        if keys:
            raise UserError(f"{keys[0]} would be ignored. Add online.vllm=true, or remove it.")
        return
    if recipe.method_spec.bits == 8:
        raise UserError("vLLM cannot take its weights from an 8-bit model. Use method=qlora, or online.vllm=false.")

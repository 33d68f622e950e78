"""Builds a stage's trainer, ready to train: TRL's config, the model, the adapter and the fast forward pass."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel, PrinterCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from alignment.data.prepare import Prepared
from alignment.data.tokenizer import Chat
from alignment.data.validation_rows import ValidationPlan, plan_validation
from alignment.errors import UserError
from alignment.models import recurrent
from alignment.models.dropout import noise_rates, without_noise
from alignment.models.feature_cache import FeatureCache
from alignment.models.head import install_head
from alignment.models.loading import DTYPES, Start, check_fit, load_config, load_start, lora_config, plain_path_reason
from alignment.models.route import Route
from alignment.models.sharded import gather_in_call, trainable
from alignment.models.speed import accelerate_model, unwrap_adapter
from alignment.models.subset import train_token_rows
from alignment.models.vision import see_images
from alignment.planning.host import GIB
from alignment.planning.plan import Plan
from alignment.recipe.image_schema import LANGUAGE
from alignment.recipe.origin import Origin
from alignment.recipe.quantization import base_quantization
from alignment.recipe.schema import Recipe
from alignment.runs import Run
from alignment.specs import METHODS, STAGES
from alignment.training import ranks, strategy, trl_private
from alignment.training.arguments import common_fields
from alignment.training.batching import Schedule
from alignment.training.methods.freeze import FreezeSteps
from alignment.training.trainer import StepTrainer


def trainer_class(stage: str, method: str) -> type[StepTrainer]:
    own, mixin = STAGES[stage].trainer_class, METHODS[method].mixin_class
    return type(own.__name__, (mixin, own), {}) if mixin else own


@dataclass
class Built:
    trainer: StepTrainer
    start: Start
    validation: ValidationPlan = ValidationPlan()


def build(recipe: Recipe, plan: Plan, origin: Origin, chat: Chat, data: Prepared, folder: Path) -> Built:
    if not data.images and (idle := set(recipe.images.parts) - {LANGUAGE}):
        raise UserError(f"images.train names the {min(idle)}, and no row has an image to train it on. Remove it.")
    stage = trainer_class(recipe.stage, recipe.method)
    if recipe.trains_subset and not issubclass(stage, FreezeSteps):
        stage = type(stage.__name__, (FreezeSteps, stage), {})
    config = load_config(recipe, origin)
    if plan.sharding == "zero3" or base_quantization(recipe, origin):
        check_fit(recipe, origin)
    fast = plain_path_reason(recipe, config) is None
    schedule = Schedule(len(data.train), recipe.train, stage.reshuffles)
    # SDPA on the plain path masks a joined row densely.
    flatten = fast or plan.attention != "sdpa"
    fields = common_fields(recipe, plan, schedule.steps, folder, fast) | stage.config_fields(
        recipe, data.summary, flatten
    )
    trains_part = recipe.has_frozen_weights
    hidden_tie = (
        plan.sharding == "fsdp" and trains_part and chat.new_ids and getattr(config, "tie_word_embeddings", False)
    )
    if plan.sharding == "fsdp":
        # Reading the weights on one rank a node ends with tying them again, which the wrapper for new tokens breaks.
        # 4-bit weights are split already, by every rank as it reads them.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = str(not hidden_tie and recipe.method_spec.bits != 4)
    try:
        args = strategy.start(plan, lambda: stage.config_class(**fields | recipe.trl))
        start = load_start(recipe, plan, origin, chat)
        trainer = stage(
            recipe,
            plan,
            schedule,
            data.train,
            fast,
            model=start.model,
            args=args,
            processing_class=chat.tokenizer,
            peft_config=lora_config(recipe, start),
            **({"chat": chat} if recipe.is_online else {}),
        )
    except (ValueError, TypeError, NotImplementedError) as error:
        if not recipe.trl:
            raise
        raise UserError(f"TRL refuses these settings: {error} Check trl.{', trl.'.join(recipe.trl)}.") from None
    for default in (PrinterCallback, DEFAULT_PROGRESS_CALLBACK):  # A bar, or in a notebook a table.
        trainer.remove_callback(default)

    validation = plan_validation(recipe, data)
    trainer.hold_out(data.eval.select(validation.rows, keep_in_memory=True))
    if recipe.trains_subset:
        train_token_rows(trainer.model, start.new_ids)
    _cast_trainable(trainer.model, recipe, plan)
    if plan.sharding == "zero3" and not fast:
        _check_head_can_be_gathered(trainer.model.get_output_embeddings(), start)
    trl_private.expose_head_bias(trainer.model)
    if data.images:
        _give_eyes(trainer, chat, data, Run(folder))
    if plan.sharding == "ddp" and trainer.takes_gradients and _may_leave_weights_unused(trainer):
        trainer.accelerator.ddp_handler.find_unused_parameters = True
    if fast:
        accelerate_model(trainer.model, plan.attention, fuse=plan.sharding != "zero3")
    else:
        unwrap_adapter(trainer.model).chosen_route = Route()
        recurrent.serve_layouts(unwrap_adapter(trainer.model))
    if not recipe.stage_spec.is_scorer:
        install_head(unwrap_adapter(trainer.model))
        if plan.sharding == "zero3":
            gather_in_call(trainer.model.get_output_embeddings())
    for part in trainer.add_parts():
        _cast_trainable(part, recipe, plan, is_part=True)
        # It was not there to be asked, and one with layers of its own may have idle ones.
        if plan.sharding == "ddp" and any(isinstance(layer, PreTrainedModel) for layer in part.modules()):
            trainer.accelerator.ddp_handler.find_unused_parameters = True
    if hidden_tie:
        trl_private.keep_token_tables_together(trainer.model)
    return Built(trainer, start, validation)


def _give_eyes(trainer: StepTrainer, chat: Chat, data: Prepared, run: Run) -> None:
    recipe, plan, trainer.image_settings = trainer.recipe, trainer.plan, chat.vision.fingerprint
    cache = FeatureCache(run.image_cache, recipe.images.cache_gib, plan.disk_gib * GIB, ranks.world_size())
    most = (lambda count: max(ranks.gather(count))) if plan.splits_weights else int
    assert data.images is not None
    see_images(trainer.model, chat.vision, data.images.picture, recipe, cache, most)


def _may_leave_weights_unused(trainer: StepTrainer) -> bool:
    """DDP waits for every gradient unless it is told to look. One token reaches the fewest weights, such as experts."""
    model, weights = trainer.model, list(trainable(trainer.model).values())
    if not weights or any(name.endswith("layerdrop") for name in noise_rates(model)):
        return True
    with without_noise(model), trainer.accelerator.autocast():
        logits = model(input_ids=torch.ones(1, 1, dtype=torch.long, device=trainer.args.device), use_cache=False).logits
    # Walking the graph takes none of the memory that gradients would.
    seen, waiting = set(), [logits.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return not {getattr(node, "variable", None) for node in seen}.issuperset(weights)


def _cast_trainable(model: torch.nn.Module, recipe: Recipe, plan: Plan, is_part: bool = False) -> None:
    # TRL rounds the adapters of a quantized model to bf16, in which a small update is no update.
    if recipe.has_frozen_weights and plan.sharding not in ("zero2", "zero3"):
        dtype = torch.float32
    elif plan.sharding == "zero3" and (is_part or recipe.method_spec.bits == 4):
        # DeepSpeed keeps the fp32 copy itself, and casts nothing in a model that is already split in part.
        dtype = DTYPES[plan.precision]
    else:
        return
    for parameter in trainable(model).values():
        if not (is_part and hasattr(parameter, "ds_id")):  # One that was split as it loaded keeps its shard's dtype.
            parameter.data = parameter.data.to(dtype)


def _check_head_can_be_gathered(head: torch.nn.Module | None, start: Start) -> None:
    """TRL's head gathers one plain weight. With rows for new tokens, the weight is computed from two."""
    if head is not None and start.new_ids and "weight" not in dict(head.named_parameters(recurse=False)):
        raise UserError(
            f"zero3 cannot train the rows of new tokens on the plain padded path ({start.plain_because}). Use "
            "hw.sharding=fsdp, or a model.template whose markers the model knows."
        )

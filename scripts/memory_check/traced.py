"""The memory model against our own forward and backward pass, run on fake tensors that have shapes and no data."""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import bitsandbytes
import torch
import torch.nn.functional as F
from peft import get_peft_model
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves

from alignment.models import head, subset
from alignment.models.architecture import attention_for, config_from, skeleton
from alignment.models.dropout import disable_dropout
from alignment.models.lora import new_adapter
from alignment.models.parts import frozen_weights, train_parts
from alignment.models.quantizing import quantize_stacks, quantized_weights, settled
from alignment.models.route import Route
from alignment.models.speed import accelerate_model, unwrap_adapter
from alignment.models.split_linear import PackedMatrix, SplitLinear
from alignment.models.tracing import RealIndices, give_fake_weights
from alignment.planning import earlier_run, hardware
from alignment.planning.host import GIB
from alignment.planning.memory import moments
from alignment.planning.settings import Strategy
from alignment.planning.step_sizes import Step
from alignment.planning.workload import Choice, build_step
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import config_of
from alignment.recipe.targets import is_stack
from alignment.training.methods.galore import Galore
from alignment.training.methods.mezo import AlongNoise
from alignment.training.methods.noise import Noise
from alignment.training.methods.perturbation import Perturber
from scripts.memory_check import shown
from scripts.memory_check.cases import Case
from scripts.memory_check.live_tensors import LiveTensors

_DTYPES = {2: torch.bfloat16, 4: torch.float32}


def compare(case: Case) -> dict[str, Any]:
    recipe = case.recipe()
    choice = Choice(Strategy("none"), case.checkpointing, case.micro_batch)
    # Fake CUDA tensors need a CUDA build. So this is the CPU's step, but with the head's blocks as wide as on a card.
    step = dataclasses.replace(build_step(recipe, hardware.resolve(recipe.hw), choice), head_block=None)
    # A trace loads nothing, and in a model of a few layers loading may be the fullest moment.
    peak = max(each.peak for each in moments(step) if each.moment != "loading" or not case.layers)
    return case.result(peak / GIB, trace(recipe, step) / GIB)


def trace(recipe: Recipe, step: Step) -> int:
    """The peak in bytes of a pass that follows another, and of the update, with the optimizer's state in place."""
    ids = torch.arange(step.tokens).reshape(step.sequences, step.length) % (step.shape.vocab_size // 2) + 1000
    ids[:, 0] = torch.arange(step.sequences) + 1000  # No two sequences share a prefix.
    mask = torch.ones_like(ids)
    model = build(recipe, step)
    give_fake_weights(model)
    if step.seen:
        shown.show_images(recipe, step, model, ids)
    if step.anatomy.crossing:
        unwrap_adapter(model).chosen_route = Route(head="logits")
    else:
        accelerate_model(model, attention="sdpa")
    if recipe.stage != "reward":
        head.install_head(unwrap_adapter(model))
    forward = torch.autocast("cpu", torch.bfloat16, enabled=step.autocast)(model.forward)
    take_step = _forward_step if step.perturbation else _backward_step
    with RealIndices(), shown.fakes_are_equal(), mock.patch.object(head, "CPU_BLOCK_WORDS", step.shape.vocab_size):
        return take_step(recipe, step, model, lambda: _loss(recipe.stage, forward, ids, mask))


def _backward_step(recipe: Recipe, step: Step, model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> int:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = _galore(recipe, model) if step.projection else torch.optim.AdamW(trained, fused=True)
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    if not step.accumulates:
        optimizer.zero_grad()
    with LiveTensors() as live:
        live.watch([*model.parameters(), *model.buffers(), *(parameter.grad for parameter in trained)])
        live.watch(tree_leaves(list(optimizer.state.values())))
        loss().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
    return live.peak


def _galore(recipe: Recipe, model: torch.nn.Module) -> torch.optim.Optimizer:
    """Every step renews the projections, since that one needs the most."""
    recipe = dataclasses.replace(recipe, galore=dataclasses.replace(recipe.galore, update_gap=1))
    args = SimpleNamespace(learning_rate=1e-5, adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8)
    trainer: Any = SimpleNamespace(recipe=recipe, model=model, args=args, state=SimpleNamespace(global_step=1))
    optimizer = Galore([{"params": list(model.parameters())}], trainer)
    if recipe.galore.layerwise:
        optimizer.update_as_gradients_arrive(lambda: True)
    return optimizer


def _forward_step(recipe: Recipe, step: Step, model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> int:
    """Fake tensors cannot say which elements of a table are kept aside, so the planner's share of them is."""
    assert step.perturbation is not None
    share, perturber = step.perturbation.lost, Perturber(model)
    optimizer = AlongNoise([{"params": list(perturber.numbers), "weight_decay": 0}], 1e-7, perturber.numbers)
    with (
        mock.patch.object(torch.Tensor, "nonzero", _with_fake_share(share)),
        _fake_is_never_zero(),
        LiveTensors() as live,
    ):
        live.watch([*model.parameters(), *model.buffers()])
        optimizer.noise = Noise(0, 0, perturber.size)
        with perturber.perturbed(optimizer.noise, recipe.mezo.eps):
            loss()
        optimizer.step()
    return live.peak


def _fake_is_never_zero() -> Any:
    own = torch.Tensor.any

    def any_of(tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
        return (is_fake(tensor) and not args and not options) or own(tensor, *args, **options)

    return mock.patch.object(torch.Tensor, "any", any_of)


def _with_fake_share(share: float) -> Callable[..., Any]:
    own = torch.Tensor.nonzero

    def nonzero(mask: torch.Tensor, **options: Any) -> Any:
        return torch.zeros(int(share * len(mask)), 1, dtype=torch.long) if is_fake(mask) else own(mask, **options)

    return nonzero


def build(recipe: Recipe, step: Step) -> torch.nn.Module:
    """On the meta device, by the loader's own functions. Nothing of the survey's result is used."""
    config, dtype = config_from(config_of(step.shape) | {"quantization_config": None}), _DTYPES[step.weight]
    config.get_text_config().pad_token_id = 0
    model = skeleton(config, recipe.stage_spec.is_scorer, dtype=dtype, attn_implementation=attention_for(config))
    disable_dropout(model)
    train_parts(model, recipe.images.parts)
    for name in frozen_weights(model):
        model.get_parameter(name).requires_grad_(False)
    new_ids = [1, 2] if step.token_rows else []
    with torch.device("meta"):
        if step.quantization:
            _quantize(model, earlier_run.quantization(recipe) or {}, dtype)
        settled(model, None, dtype, stays_quantized=True)
        if step.checkpointing:
            model.activation_checkpointing_enable()
        if step.rank:
            model = get_peft_model(model, new_adapter(recipe, model, new_ids))
            for weight in (each for each in model.parameters() if each.requires_grad):
                weight.data = weight.data.to(_DTYPES[step.adapter])
        if step.subset:
            if recipe.method_spec.trains_chosen:
                subset.freeze_the_rest(model, recipe)
            subset.train_token_rows(model, new_ids)
            subset.hold_in_two_dtypes(model, dtype, None, wide_norms=False)
            model.disable_input_require_grads()
    return model.train()


def _quantize(model: Any, quantization: dict[str, Any], dtype: torch.dtype) -> None:
    """The linear layers become those that sharded runs have, whose bytes are all in one parameter."""
    kind, double = quantization["type"], quantization["double"]
    linears = [name for name in quantized_weights(model, 4, quantization) if not is_stack(name)]
    quantize_stacks(model, quantization, dtype)
    for name in linears:
        path = name.removesuffix(".weight")
        layer = model.get_submodule(path)
        codes, state = bitsandbytes.functional.quantize_4bit(layer.weight, quant_type=kind, compress_statistics=double)
        model.set_submodule(path, SplitLinear(PackedMatrix(codes, state, torch.uint8), layer.bias, dtype))


def _loss(stage: str, model: Callable[..., Any], ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The calls that each stage's trainer makes. The losses hold a few numbers a row, so simple forms stand in."""
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    if stage == "reward":
        chosen, rejected = model(**inputs).logits.chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()
    if stage == "kto":
        # On CPU the fused adapter skips itself here while it is all zeros, which a fake tensor cannot tell.
        with torch.no_grad(), _fake_is_never_zero():
            model(**inputs, labels=ids, fused_lm_head=True)
    return -F.logsigmoid(model(**inputs, labels=ids, fused_lm_head=True).log_probs.sum(1)).mean()

"""The memory model against our own forward and backward pass, run on fake tensors that have shapes and no data."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import bitsandbytes
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake, unset_fake_temporarily
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from alignment.models import head, shared_prefix, subset
from alignment.models.adapters import lora_targets
from alignment.models.fused import with_own_dora
from alignment.models.speed import accelerate_model, unwrap_adapter
from alignment.planning import hardware
from alignment.planning.host import GIB
from alignment.planning.memory import estimate
from alignment.planning.settings import Strategy
from alignment.planning.step_sizes import Step
from alignment.planning.workload import Choice, build_step
from alignment.recipe.schema import Recipe
from alignment.training.methods.galore import Galore
from alignment.training.methods.mezo import AlongNoise
from alignment.training.methods.noise import Noise
from alignment.training.methods.perturbation import Perturber
from scripts.memory_check.cases import Case, transformers_config
from scripts.memory_check.live_tensors import LiveTensors

_DTYPES = {2: torch.bfloat16, 4: torch.float32}


def compare(case: Case) -> dict[str, Any]:
    recipe = case.recipe()
    choice = Choice(Strategy("none"), case.checkpointing, case.micro_batch)
    # Fake CUDA tensors need a CUDA build. So this is the CPU's step, but with the head's blocks as wide as on a card.
    step = dataclasses.replace(build_step(recipe, hardware.resolve(recipe.hw), choice), head_block=None)
    return case.result(estimate(step).peak / GIB, trace(recipe, step) / GIB)


def trace(recipe: Recipe, step: Step) -> int:
    """The peak in bytes of a pass that follows another, and of the update, with the optimizer's state in place."""
    ids = torch.arange(step.tokens).reshape(step.sequences, step.length) % (step.shape.vocab_size - 1) + 1
    ids[:, 0] = torch.arange(step.sequences) + 1  # No two sequences share a prefix.
    mask = torch.ones_like(ids)
    with torch.device("meta"):
        model = _build(recipe, step)
    with FakeTensorMode(allow_non_fake_inputs=True), _indices_from_real_ids(step):
        _give_fake_weights(model, step)
        accelerate_model(model, attention="sdpa")
        if recipe.stage != "reward":
            head.install_head(unwrap_adapter(model))
        forward = torch.autocast("cpu", torch.bfloat16, enabled=step.autocast)(model.forward)
        take_step = _forward_step if step.perturbation else _backward_step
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
        mock.patch.object(torch.Tensor, "any", return_value=True),
        LiveTensors() as live,
    ):
        live.watch([*model.parameters(), *model.buffers()])
        optimizer.noise = Noise(0, 0, perturber.size)
        with perturber.perturbed(optimizer.noise, recipe.mezo.eps):
            loss()
        optimizer.step()
    return live.peak


def _with_fake_share(share: float) -> Callable[..., Any]:
    own = torch.Tensor.nonzero

    def nonzero(mask: torch.Tensor, **options: Any) -> Any:
        return torch.zeros(int(share * len(mask)), 1, dtype=torch.long) if is_fake(mask) else own(mask, **options)

    return nonzero


def _build(recipe: Recipe, step: Step) -> torch.nn.Module:
    auto_class = AutoModelForSequenceClassification if recipe.stage == "reward" else AutoModelForCausalLM
    model = auto_class.from_config(transformers_config(step.shape), dtype=_DTYPES[step.weight])
    if step.quantization:
        _replace_linears(model, step)
    if step.rank:
        task = "SEQ_CLS" if recipe.stage == "reward" else "CAUSAL_LM"
        targets = lora_targets(model, recipe.lora.targets)
        config = LoraConfig(
            task_type=task, r=step.rank, lora_dropout=recipe.lora.dropout, use_dora=step.dora, target_modules=targets
        )
        if step.token_rows:
            tied = step.shape.tied_embeddings or recipe.stage == "reward"
            config.trainable_token_indices = dict.fromkeys(["embed_tokens", *([] if tied else ["lm_head"])], [1, 2])
        model = get_peft_model(model, with_own_dora(config))
    if step.checkpointing:
        unwrap_adapter(model).activation_checkpointing_enable()
    if step.subset:
        subset.freeze_the_rest(model, recipe)
        subset.train_token_rows(model, [1, 2] if step.token_rows else [])
        subset.hold_in_two_dtypes(model, _DTYPES[step.weight], None, wide_norms=False)
        model.disable_input_require_grads()
    return model.train()


def _replace_linears(model: torch.nn.Module, step: Step) -> None:
    for layer in list(model.base_model.modules()):
        for name, child in layer.named_children():
            if isinstance(child, torch.nn.Linear):
                sizes = (child.in_features, child.out_features, child.bias is not None)
                quantized = bitsandbytes.nn.Linear4bit(*sizes, _DTYPES[step.compute], quant_type="nf4")
                quantized.support_avx512bf16_for_cpu = False
                setattr(layer, name, quantized)
    model.is_loaded_in_4bit = True


def _give_fake_weights(model: torch.nn.Module, step: Step) -> None:
    """PEFT cannot wrap a model of fake tensors, so the model is put together on the meta device first."""
    made: dict[torch.Tensor, torch.Tensor] = {}  # Tied weights stay tied.
    for layer in model.modules():
        for name, old in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            new = torch.empty(old.shape, dtype=old.dtype)
            if isinstance(old, bitsandbytes.nn.Params4bit):
                packed, state = bitsandbytes.functional.quantize_4bit(new.to(_DTYPES[step.compute]), quant_type="nf4")
                new = torch.nn.Parameter(packed, requires_grad=False)
                new.quant_state = layer.quant_state = state
                layer.register_buffer("scales", state.absmax)
            elif isinstance(old, torch.nn.Parameter):
                new = torch.nn.Parameter(new, old.requires_grad)
            setattr(layer, name, made.setdefault(old, new))


def _loss(stage: str, model: Callable[..., Any], ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The calls that each stage's trainer makes. The losses hold a few numbers a row, so simple forms stand in."""
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    if stage == "reward":
        chosen, rejected = model(**inputs).logits.chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()
    if stage == "kto":
        # On CPU the fused adapter skips itself here while it is all zeros, which a fake tensor cannot tell.
        with torch.no_grad(), mock.patch.object(torch.Tensor, "any", return_value=True):
            model(**inputs, labels=ids, fused_lm_head=True)
    return -F.logsigmoid(model(**inputs, labels=ids, fused_lm_head=True).log_probs.sum(1)).mean()


@contextlib.contextmanager
def _indices_from_real_ids(step: Step) -> Iterator[None]:
    """Layouts and scored positions depend on values, which fake tensors lack."""

    def on_real(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with unset_fake_temporarily():
                return function(*args)

        return call

    with (
        mock.patch.object(shared_prefix, "_array", on_real(shared_prefix._array)),
        mock.patch.object(head, "scored_positions", on_real(head.scored_positions)),
        mock.patch.object(head, "CPU_BLOCK_WORDS", step.shape.vocab_size),
    ):
        yield

"""What an earlier run adds to the plan of one that starts from it. Only local folders are read."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from alignment.planning import images, weights
from alignment.planning.plan import Plan
from alignment.recipe.address import locate, step_at
from alignment.recipe.origin import Origin, resolve_origin
from alignment.recipe.quantization import base_quantization, left_unquantized, stored_format
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import anatomy_of, config_of
from alignment.recipe.targets import chosen_targets, is_stack
from alignment.runs import Run

LORA_AFTER_DORA = (
    "saving plain LoRA on top of a DoRA adapter needs whole weights, and it splits them; add lora.use_dora=true, or "
    "start from a merged model, as `alignment export` writes"
)
VLLM_AFTER_ADAPTER = (
    "vLLM would sample without the earlier run's adapter. Start from that run's `alignment export`, or set "
    "online.vllm=false."
)


def _local_origin(recipe: Recipe) -> Origin | None:
    path = recipe.model.path
    if run := _unwritten(recipe):
        return _as_it_will_be(run, str(path))
    return resolve_origin(path) if path and (Path(path).exists() or step_at(path)) else None


def _unwritten(recipe: Recipe) -> Run | None:
    """The run whose checkpoint the recipe starts from, until that has been written as a model. Planning writes none."""
    address = step_at(str(recipe.model.path))
    return Run(address.run) if address and address.run and locate(address.model).checkpoint else None


def _as_it_will_be(run: Run, folder: str) -> Origin:
    recipe, began, chain = run.recipe(), run.origin(), run.record()["chain"]
    if recipe.uses_adapter:
        rounding = base_quantization(recipe, began, Plan.of(run).precision)
        return replace(began, adapter=folder, quantization=rounding, chain=chain)
    config = {key: value for key, value in began.config.items() if key != "quantization_config"}
    return Origin(folder, chain=chain, config=config | {"dtype": "float32"})


def notes(recipe: Recipe) -> list[str]:
    address = step_at(str(recipe.model.path))
    if address is None or address.run is None or (run := Run(address.run)).model.is_dir():
        return []
    of = f" of {steps:,}" if (steps := run.record().get("steps")) else ""
    return [f"The starting model is step {address.step:,}{of} of the run in {run.folder}, which has not finished."]


def start(recipe: Recipe) -> Origin:
    """Of a model on the Hub, only its config."""
    assert recipe.model.shape is not None
    origin = _local_origin(recipe) or Origin(str(recipe.model.path), config=config_of(recipe.model.shape))
    return replace(origin, predates_experts=_predates_experts(recipe))


def _predates_experts(recipe: Recipe) -> bool:
    """Whether the recipe's own run exists, and began before experts were adapted and quantized."""
    run = Run(Path(recipe.output_dir).expanduser()) if recipe.output_dir else None
    return run is not None and run.exists() and run.origin().predates_experts


def adaptable(recipe: Recipe) -> dict[str, bool]:
    assert recipe.model.shape is not None
    found = weights.adaptable(anatomy_of(recipe.model.shape), images.parts_of(recipe))
    if _predates_experts(recipe):
        return {name: default for name, default in found.items() if not is_stack(name)}
    return found


def targets(recipe: Recipe) -> tuple[str, ...] | None:
    """`lora.targets`, spelt out for a run that goes on without adapters on its experts."""
    if recipe.uses_adapter and _predates_experts(recipe):
        return tuple(name.removesuffix(".weight") for name in chosen_targets(adaptable(recipe), recipe.lora.targets))
    return None if recipe.lora.targets is None else tuple(recipe.lora.targets)


def quantization(recipe: Recipe) -> dict[str, Any] | None:
    return base_quantization(recipe, start(recipe))


def left_whole(recipe: Recipe) -> frozenset[str]:
    assert recipe.model.shape is not None
    found = quantization(recipe) if recipe.method_spec.bits else None
    return left_unquantized(found, anatomy_of(recipe.model.shape)) if found else frozenset()


def expands(recipe: Recipe) -> bool:
    return stored_format(start(recipe).config) is not None and not (quantization(recipe) or {}).get("stored")


def frozen_adapter_bytes(recipe: Recipe, compute: int = 4) -> int:
    """An earlier adapter stays whole on every device, in the compute dtype. Full fine-tuning merges it instead."""
    origin = _local_origin(recipe) if recipe.uses_adapter else None
    if origin is None or origin.adapter is None:
        return 0
    if run := _unwritten(recipe):
        return Plan.of(run).trainable_parameters * compute + frozen_adapter_bytes(run.recipe(), compute)
    in_fp32 = sum(file.stat().st_size for file in Path(origin.adapter).glob("adapter_model.safetensors"))
    return in_fp32 * compute // 4


def is_lora_after_dora(recipe: Recipe) -> bool:
    origin = _local_origin(recipe) if recipe.uses_adapter and not recipe.lora.use_dora else None
    if origin and origin.adapter and (run := _unwritten(recipe)):
        return run.recipe().lora.use_dora or is_lora_after_dora(run.recipe())
    if origin is None or origin.adapter is None or not Path(origin.adapter).is_dir():
        return False
    return bool(json.loads(Path(origin.adapter, "adapter_config.json").read_bytes()).get("use_dora"))


def dequantizes(recipe: Recipe) -> bool:
    return not recipe.method_spec.bits and quantization(recipe) is not None


def has_trained_base(recipe: Recipe, precision: str = "fp32") -> bool:
    """Whether an earlier run's small changes lie in the base weights, where this half precision would round them."""
    origin = _local_origin(recipe)
    if origin is None or origin.adapter:
        return origin is not None and not recipe.uses_adapter
    return bool(origin.chain) and origin.config.get("dtype") != {"bf16": "bfloat16", "fp16": "float16"}.get(
        precision, ""
    )

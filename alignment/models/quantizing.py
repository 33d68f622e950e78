"""Quantizes a base as it loads, and says which weights that affects."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoQuantizationConfig, HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from alignment.models.architecture import kept_in_fp32
from alignment.models.expert_lists import call_every_expert
from alignment.models.experts import Stack, put_stack, stacks, use_own_forward
from alignment.models.linears import read_directly, routers
from alignment.models.parts import textless_weights
from alignment.models.sharded import is_packed, split_if_whole
from alignment.planning.plan import Plan
from alignment.recipe.quantization import BITSANDBYTES, as_stored, stored_format

BLOCK = 64  # The weights that share a scale in bitsandbytes' 4-bit formats.


def quantized_weights(model: PreTrainedModel, bits: int, quantization: dict[str, Any] | None = None) -> set[str]:
    """By name, the parameters of an unquantized model, which may be on the meta device, that a load would quantize.

    `quantization` is the run's `base_quantization`, and by default that of a new chain. The loader asks here too, and
    leaves out the linear layers that a bitsandbytes checkpoint does not hold quantized.
    """
    quantization = quantization or {"experts": bits == 4}
    kept = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    linears = {name for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D)}
    linears = {name for name in linears if should_convert_module(name, kept)}
    if "experts" in quantization:
        linears -= read_directly(model)
    found = {f"{name}.weight" for name in linears}
    if quantization.get("experts"):
        found -= {f"{name}.weight" for name in routers(model)}
        found |= {name for name, stack in stacks(model).items() if stack.shape[1:].numel() % BLOCK == 0}
    return found - textless_weights(model)


@contextlib.contextmanager
def quantizing(
    quantization: dict[str, Any] | None,
    config: Any,
    dtype: torch.dtype,
    plan: Plan,
    split: bool,
    through: torch.device | None = None,
) -> Iterator[dict[str, Any]]:
    """Around `from_pretrained`, for which it yields options. `split`: the ranks share out the 4-bit matrices.

    `through`: the device that quantizes each matrix of a model that is loaded on the host.
    """
    stored: dict[str, Any] = {}
    for part in (config, config.get_text_config()):  # Left there, it would overrule the options.
        stored = vars(part).pop("quantization_config", None) or stored
    kind = stored_format({"quantization_config": stored})
    expands = kind not in (None, BITSANDBYTES)
    expansion = AutoQuantizationConfig.from_dict(stored | {"dequantize": True}) if expands else None
    if quantization or kind == BITSANDBYTES:
        from alignment.models import quantizers  # It imports bitsandbytes.

        settings = _bitsandbytes(quantization or as_stored(stored), dtype, plan)
        choose = (lambda model: quantized_weights(model, quantization["bits"], quantization)) if quantization else None
        job = quantizers.Job(choose, kind == BITSANDBYTES, expansion, plan if split else None, through)
        with quantizers.doing(job, settings):
            yield {"quantization_config": settings}
    else:
        if expansion:
            config.quantization_config = expansion.to_dict() | {"dequantize": True}
        yield {}


def quantize_stacks(model: PreTrainedModel, quantization: dict[str, Any], dtype: torch.dtype) -> None:
    """What a load does to the stacked experts, for a model that was built and not loaded."""
    from alignment.models.split_linear import PackedStack, QuantizedStack

    for name in quantized_weights(model, quantization["bits"], quantization) & stacks(model).keys():
        transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
        stack = model.get_parameter(name).detach()
        packed = PackedStack.of(stack.mT if transposed else stack, quantization["type"], quantization["double"])
        put_stack(model, name, QuantizedStack(packed, dtype))


def settled(
    model: PreTrainedModel, quantization: dict[str, Any] | None, dtype: torch.dtype, stays_quantized: bool
) -> PreTrainedModel:
    """A model that has just been loaded, made ready for its method."""
    if quantization:
        _recast_quantized(model, dtype)
    if quantization and not stays_quantized:
        _dequantize_stacks(model, dtype)
        model = model.dequantize(dtype=dtype).requires_grad_(True)
    if not quantization:
        split_if_whole(model)
    use_own_forward(model)
    call_every_expert(model)
    for layer in model.modules():
        # With AVX512-bf16, bitsandbytes repacks 4-bit weights in eval mode, and later gradients are wrong.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def _bitsandbytes(quantization: dict[str, Any], dtype: torch.dtype, plan: Plan) -> transformers.BitsAndBytesConfig:
    if quantization["bits"] == 8:
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quantization["type"],
        bnb_4bit_use_double_quant=quantization["double"],
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype if plan.sharding == "zero2" and not quantization.get("stored") else torch.uint8,
    )


def _recast_quantized(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """For a chain that was first quantized in another precision. transformers refuses `to` on a quantized model."""
    wide = kept_in_fp32(model, dtype)
    for name, parameter in model.named_parameters():
        if getattr(parameter, "quant_state", None) is not None:
            parameter.quant_state.dtype = dtype
        elif type(parameter) is nn.Parameter and not is_packed(name):
            parameter.data = parameter.data.to(torch.float32 if name in wide else dtype)
    model.config.dtype = dtype


def _dequantize_stacks(model: PreTrainedModel, dtype: torch.dtype) -> None:
    for name in list(stacks(model)):
        holder = model.get_submodule(name.rpartition(".")[0])
        if isinstance(stack := getattr(holder, name.rpartition(".")[2]), Stack):
            values = stack.matrix.reader(dtype)(slice(0, stack.count))
            put_stack(model, name, nn.Parameter((values.mT if holder.is_transposed else values).contiguous()))

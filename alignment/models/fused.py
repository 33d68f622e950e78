"""Layers rewritten to make fewer passes over memory, and to keep less for the backward pass. The maths is the same."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraConfig, LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from alignment.models import attention_kernels
from alignment.models.dora import DoraLinear

_PLAIN_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


def fuse_layers(model: nn.Module) -> Callable[[], None]:
    """Returns what undoes it. Not for ZeRO-3, which gathers a weight only when the module that owns it is called."""
    earlier = {}
    for layer in model.modules():
        is_lora = isinstance(layer, LoraLayer) and list(layer.lora_A) == ["default"] and not layer.lora_variant
        if is_lora or type(layer).__name__ in _PLAIN_NORMS:
            earlier[layer] = layer.forward
            (_fuse_lora if is_lora else _fuse_norm)(layer)

    def undo() -> None:
        for layer, forward in earlier.items():
            layer.forward = forward

    return undo


def with_own_dora(config: LoraConfig) -> LoraConfig:
    """Has PEFT build our DoRA layer in place of its own. That one serves every path, so `fuse_layers` leaves it."""
    if config.use_dora:
        config._register_custom_module({nn.Linear: DoraLinear, Conv1D: DoraLinear})
    return config


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product with `tensor` would run."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def _fuse_lora(layer: LoraLayer) -> None:
    """PEFT copies the input to fp32 and back, then scales and adds the update in passes of their own."""
    own_forward = layer.forward

    def forward(inputs: Tensor) -> Tensor:
        if layer.disable_adapters or layer.merged:
            return own_forward(inputs)
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        dtype = compute_dtype(down)
        flat = inputs.flatten(0, -2)
        output = layer.base_layer(flat)
        # A new adapter adds exactly nothing to the reference pass. Only on a CPU is it free to look.
        if torch.is_grad_enabled() or not flat.is_cpu or up.any():
            reduced = F.linear(layer.lora_dropout["default"](flat).to(dtype), down.to(dtype))
            # Other layers may return a view, or a tensor that their backward pass needs.
            add = Tensor.addmm_ if type(layer.base_layer) is nn.Linear else Tensor.addmm
            output = add(output, reduced.to(output.dtype), up.to(output.dtype).T, alpha=layer.scaling["default"])
        return output.unflatten(0, inputs.shape[:-1])

    layer.forward = forward


def _fuse_norm(layer: nn.Module) -> None:
    def forward(hidden: Tensor) -> Tensor:
        weight, epsilon = layer.weight, layer.variance_epsilon
        hidden = hidden.to(weight.device)  # This forward replaces a device map's hook.
        if attention_kernels.gpu_capability(hidden.device) is None:
            return _RmsNorm.apply(hidden, weight, epsilon)
        # The fused kernel takes one dtype and accumulates in fp32. Autocast would also have it return fp32.
        dtype = torch.promote_types(hidden.dtype, weight.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            return F.rms_norm(hidden.to(dtype), weight.shape, weight.to(dtype), epsilon)

    layer.forward = forward


class _RmsNorm(torch.autograd.Function):
    """Keeps its input and one number a token, as torch's CUDA kernel does."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse)
        return (hidden * inverse).mul_(weight).to(torch.promote_types(hidden.dtype, weight.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse = ctx.saved_tensors
        scaled = upstream * inverse
        to_weight = (scaled * hidden).flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        scaled.mul_(weight)
        along = (scaled * hidden).mean(-1, keepdim=True).mul_(inverse.square())
        return scaled.addcmul_(hidden, along, value=-1).to(hidden.dtype), to_weight, None

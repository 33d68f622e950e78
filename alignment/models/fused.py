"""Layers rewritten to make fewer passes over memory, and to keep less for the backward pass. The maths is the same."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraConfig, LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from alignment.models import attention_kernels
from alignment.models.dora import DoraLinear


@dataclass(frozen=True)
class _Norm:
    """An RMS norm that multiplies by `offset + weight`."""

    epsilon: float
    offset: float
    promotes: bool  # Whether a weight of a wider dtype than the input widens the result.


_norms: dict[tuple[Any, ...], _Norm | None] = {}


def fuse_layers(model: nn.Module) -> Callable[[], None]:
    """Returns what undoes it. Not for ZeRO-3, which gathers a weight only when the module that owns it is called."""
    earlier = {}
    for layer in model.modules():
        if is_linear_lora(layer):
            earlier[layer] = layer.forward
            _fuse_lora(layer)
        elif norm := _as_norm(layer):
            earlier[layer] = layer.forward
            _fuse_norm(layer, norm)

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


def is_linear_lora(layer: nn.Module) -> bool:
    """One of PEFT's own, with one plain adapter. Adapters on experts wrap no linear layer."""
    return (
        isinstance(layer, LoraLayer)
        and type(layer).__module__.startswith("peft.")
        and not hasattr(layer, "parameter_name")
        and isinstance(layer.get_base_layer(), nn.Linear | Conv1D)
        and list(layer.lora_A) == ["default"]
        and not (layer.lora_variant or layer.lora_bias["default"])
    )


def _as_norm(layer: nn.Module) -> _Norm | None:
    """By what it computes. It is asked once for each class and settings."""
    epsilon = getattr(layer, "variance_epsilon", None) or getattr(layer, "eps", None)
    if not isinstance(epsilon, float) or list(layer.state_dict(keep_vars=True)) != ["weight"] or layer.weight.ndim != 1:
        return None
    settings = [(name, value) for name, value in vars(layer).items() if isinstance(value, int | float | str | tuple)]
    key = (type(layer), len(layer.weight), *settings)
    if key not in _norms:
        # Another thread is outside the caller's autocast, default device and fake tensors.
        with ThreadPoolExecutor(1) as thread:
            _norms[key] = thread.submit(_try_norm, layer, len(layer.weight), epsilon).result()
    return _norms[key]


def _try_norm(layer: nn.Module, width: int, epsilon: float) -> _Norm | None:
    # Copying a layer that FSDP has sharded would call its class anew, without its arguments.
    forward, twin = type(layer).forward, object.__new__(type(layer))
    vars(twin).update(vars(layer))
    if len(inspect.signature(forward).parameters) != 2:
        return None
    generator = torch.Generator().manual_seed(0)
    vars(twin)["weight"] = weight = torch.randn(width, generator=generator)
    # From far below epsilon to far above any limit that a layer might clamp to.
    hidden = torch.randn(2, 3, width, generator=generator) * torch.tensor([[0.3 * epsilon**0.5], [1], [1e4]])
    try:
        found, dtype = forward(twin, hidden), forward(twin, hidden.bfloat16()).dtype
    except Exception:  # Another kind of layer may raise anything at such an input.
        return None
    for offset in (0.0, 1.0):
        expected = F.rms_norm(hidden, (width,), weight + offset, epsilon)
        if found.shape == expected.shape and torch.allclose(found.float(), expected, rtol=1e-5, atol=1e-6):
            return _Norm(epsilon, offset, promotes=dtype == torch.float32)
    return None


def _fuse_lora(layer: LoraLayer) -> None:
    """PEFT copies the input to fp32 and back, then scales and adds the update in passes of their own."""
    own_forward = layer.forward

    def forward(inputs: Tensor) -> Tensor:
        if layer.disable_adapters or layer.merged:
            return own_forward(inputs)
        held = vars(layer).get("held")  # Cast already, while sampling.
        down, up = held or (layer.lora_A["default"].weight, layer.lora_B["default"].weight)
        dtype = compute_dtype(down)
        flat = inputs.flatten(0, -2)
        output = layer.base_layer(flat)
        # A new adapter adds exactly nothing to the reference pass. Only on a CPU is it free to look.
        if held or torch.is_grad_enabled() or not flat.is_cpu or up.any():
            reduced = F.linear(layer.lora_dropout["default"](flat).to(dtype), down.to(dtype))
            # Other layers may return a view, or a tensor that their backward pass needs.
            add = Tensor.addmm_ if type(layer.base_layer) is nn.Linear else Tensor.addmm
            output = add(output, reduced.to(output.dtype), up.to(output.dtype).T, alpha=layer.scaling["default"])
        return output.unflatten(0, inputs.shape[:-1])

    layer.forward = forward


def _fuse_norm(layer: nn.Module, norm: _Norm) -> None:
    def forward(hidden: Tensor) -> Tensor:
        weight = layer.weight
        hidden = hidden.to(weight.device)  # This forward replaces a device map's hook.
        dtype = torch.promote_types(hidden.dtype, weight.dtype) if norm.promotes else hidden.dtype
        if norm.offset:
            weight = weight.float() + norm.offset  # Half precision would round away most of a small weight.
        # The fused kernel takes one dtype and accumulates in fp32. Autocast would also have it return fp32.
        if attention_kernels.gpu_capability(hidden.device) is None or torch.promote_types(dtype, weight.dtype) != dtype:
            return _RmsNorm.apply(hidden, weight, norm.epsilon, dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            return F.rms_norm(hidden.to(dtype), weight.shape, weight.to(dtype), norm.epsilon)

    layer.forward = forward


class _RmsNorm(torch.autograd.Function):
    """Keeps its input and one number a token, as torch's CUDA kernel does."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse)
        return (hidden * inverse).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, inverse = ctx.saved_tensors
        scaled = upstream * inverse
        to_weight = (scaled * hidden).flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        scaled.mul_(weight)
        along = (scaled * hidden).mean(-1, keepdim=True).mul_(inverse.square())
        return scaled.addcmul_(hidden, along, value=-1).to(hidden.dtype), to_weight, None, None

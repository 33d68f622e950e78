"""The layer that trains DoRA (Liu et al., 2024): each row of W + BA is rescaled to a trained magnitude.

It computes what PEFT's layer does, and is saved in PEFT's format. PEFT's own cannot see an earlier adapter under it or
read a split 4-bit matrix, and in half precision it does not start as the model that it adapts. It also builds W + BA
and an identity matrix in every forward pass, where the rows' norms follow from W A^T, which has only r columns.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.lora.layer import LoraVariant
from torch import Tensor, nn
from transformers.integrations.fsdp import is_fsdp_enabled
from transformers.pytorch_utils import Conv1D

from alignment.models.adapters import MAGNITUDES, rescaled, with_earlier
from alignment.models.row_norms import TINY, dense_weight, row_norms
from alignment.models.sharded import gather_in_call

_CHANGE = f"{MAGNITUDES}.default.change"


class _Variant(LoraVariant):
    @staticmethod
    def init(module: Any, adapter_name: str, **kwargs: Any) -> None:
        base = module.base_layer
        # No buffer, since DeepSpeed would cast it to half precision.
        earlier = getattr(base, "earlier_norms", None)
        module.start_norms = row_norms(base, from_main=is_fsdp_enabled()) if earlier is None else earlier
        # What trains is the magnitudes' change. ZeRO and FSDP compute with a half-precision copy of each parameter,
        # which would round a magnitude by far more than a run moves it.
        module.lora_magnitude_vector[adapter_name] = holder = nn.Module()
        holder.change = nn.Parameter(module.lora_B[adapter_name].weight.new_zeros(len(module.start_norms)))
        if hasattr(base.weight, "ds_id"):  # Not at once, since PEFT goes on to replace the parameters that it casts.
            module.register_forward_pre_hook(lambda layer, _: gather_in_call(layer), prepend=True)

    @staticmethod
    def merge_safe(module: Any, active_adapter: str, orig_weight: Tensor) -> Tensor:
        """How TRL makes the weights that it sends to vLLM."""
        gains = 1 + module.excess(orig_weight.dtype)
        merged = orig_weight.float() + module.get_delta_weight(active_adapter)
        return (merged * (gains if module.fan_in_fan_out else gains[:, None])).to(orig_weight.dtype)

    @staticmethod
    def merge_unsafe(module: Any, active_adapter: str, orig_weight: Tensor) -> None:
        raise NotImplementedError("A DoRA model cannot be merged while it trains. Use `alignment export` on its run.")


class DoraLinear(lora.Linear):
    start_norms: Tensor  # Of the rows of the starting model's matrix, with any earlier adapter.
    held: Tensor | None = None

    def __init__(self, base_layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        super().__init__(base_layer, *args, **kwargs)
        self.fan_in_fan_out = isinstance(base_layer, Conv1D)

    @property
    def lora_variants(self) -> dict[tuple[str, ...], Any]:
        return {("use_dora",): _Variant}

    def excess(self, dtype: torch.dtype) -> Tensor:
        """Each row's magnitude over its norm, less 1. As in the paper, no gradient goes through the norm."""
        change = self.lora_magnitude_vector["default"].change
        start = self.start_norms = self.start_norms.to(change.device)
        with torch.no_grad(), torch.autocast(change.device.type, enabled=False):
            down, up = self.lora_A["default"].weight, self.lora_B["default"].weight.float() * self.scaling["default"]
            across = with_earlier(
                self.base_layer, down, F.linear(down.to(dtype), dense_weight(self.base_layer).to(dtype))
            )
            # |w + bA|^2 = |w|^2 + b . (2 Aw + bAA^T)
            growth = torch.addmm(across.T.float(), up, down.float() @ down.float().T, beta=2).mul_(up).sum(1)
            norms = (start.square() + growth).clamp(min=TINY**2).sqrt()
        return (start - norms + change) / norms

    def forward(self, inputs: Tensor) -> Tensor:  # type: ignore[override]
        base, dropout, flat = self.base_layer, self.lora_dropout["default"], inputs.flatten(0, -2)
        output = base(flat)
        if not self.disable_adapters:
            dtype, dropped = output.dtype, dropout(flat)
            down, up = (each["default"].weight.to(dtype) for each in (self.lora_A, self.lora_B))
            excess = (self.excess(dtype) if self.held is None else self.held).to(dtype)
            reduced = F.linear(dropped.to(dtype), down)
            scaled = output = torch.addmm(output, reduced, up.T, alpha=self.scaling["default"])
            if self.training and getattr(dropout, "p", 0):  # PEFT rescales the product with the dropped input.
                scaled = torch.addmm(base(dropped), reduced, up.T, alpha=self.scaling["default"])
            output = rescaled(output, scaled, base.bias, excess)
        return output.unflatten(0, inputs.shape[:-1])


@contextlib.contextmanager
def norms_held(model: nn.Module, within: nn.Module | None = None) -> Iterator[None]:
    """For sampling, which would otherwise take the same norms again for every token. Those held already stay."""
    layers = [layer for layer in (within or model).modules() if isinstance(layer, DoraLinear) and layer.held is None]
    try:
        with torch.no_grad():
            for layer in layers:
                layer.held = layer.excess(model.get_input_embeddings().weight.dtype)
        yield
    finally:
        for layer in layers:
            layer.held = None


def with_magnitudes(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model's trained weights, with PEFT's magnitudes in place of their changes."""
    weights = dict(weights)
    for name in [name.removesuffix(_CHANGE) for name in weights if name.endswith(_CHANGE)]:
        weights[name + MAGNITUDES] = model.get_submodule(name).start_norms.cpu() + weights.pop(name + _CHANGE)
    return weights

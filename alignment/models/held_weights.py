"""Weights in the form that is cheapest for a few tokens at a time, held for as long as sampling lasts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from alignment.models.dora import norms_held
from alignment.models.fused import compute_dtype, is_linear_lora
from alignment.models.route import route_of
from alignment.models.tuning import SMALLEST_SIDE, onednn_is_faster
from alignment.planning.online import CPU_COPY_BYTES

_WORTH_COPYING = 16  # Forward passes.
_USUAL_ROWS = 64


@contextlib.contextmanager
def weights_held(model: nn.Module, passes: int, split: bool = False) -> Iterator[None]:
    """For about this many forward passes, in which no weight changes. `split`: they exist only in their layer's call.

    Adapters are cast once, and not in every pass. In fp32 on a CPU they are merged into copies of the weights, laid out
    as oneDNN reads them. Half precision would round a small update away in such a sum.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(norms_held(model))
        if not split and getattr(route_of(model), "fused_layers", False):
            copies = _Copies(stack) if passes >= _WORTH_COPYING and onednn_is_faster() else None
            for layer in model.modules():
                if is_linear_lora(layer) and not layer.disable_adapters and not layer.merged:
                    _hold_adapter(layer, stack)
                    if copies and not hasattr(layer.base_layer, "earlier_down"):
                        copies.offer(layer, layer.base_layer)
                elif copies:
                    copies.offer(layer, layer)
        yield


def _hold_adapter(layer: Any, stack: contextlib.ExitStack) -> None:
    weights = (each["default"].weight.detach() for each in (layer.lora_A, layer.lora_B))
    layer.held = tuple(each.to(compute_dtype(each)) for each in weights)
    stack.callback(delattr, layer, "held")


class _Copies:
    """A layer is copied at its first call, while there is room. So a part that sampling never calls takes none."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack, self.room = stack, CPU_COPY_BYTES

    def offer(self, layer: Any, base: Any) -> None:
        if type(base) not in (nn.Linear, Conv1D) or not base.weight.is_cpu or min(base.weight.shape) < SMALLEST_SIDE:
            return
        if not base.weight.dtype == compute_dtype(base.weight) == torch.float32:
            return
        own, copy = layer.forward, None

        def forward(inputs: Tensor) -> Tensor:
            nonlocal copy
            if copy is None:
                if base.weight.nbytes > self.room:
                    return own(inputs)
                weight, self.room = base.weight.detach(), self.room - base.weight.nbytes
                weight = weight.T.contiguous() if type(base) is Conv1D else weight
                if layer is not base:
                    down, up = (each.float() for each in layer.held)
                    weight = torch.addmm(weight, up, down, alpha=layer.scaling["default"])
                copy = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
            return torch.ops.mkldnn._linear_pointwise.default(inputs, copy, base.bias, "none", [], "")

        if "forward" in vars(layer):
            self.stack.callback(setattr, layer, "forward", own)
        else:
            self.stack.callback(delattr, layer, "forward")
        layer.forward = forward

"""A linear layer's matrix and the norms of its rows, however it is stored: transposed, quantized or split."""

from typing import Any

import torch
import torch.distributed as dist
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from alignment.models.sharded import editing

TINY = 1e-8  # Stands in for the norm of a row of zeros, which DoRA would divide by.
_ROWS = 1024  # Widened to fp32 at a time.


def dense_weight(layer: Any) -> Tensor:
    """As [outputs, inputs]. Under ZeRO-3 the weight must be gathered. Under FSDP every rank must call this."""
    if hasattr(layer, "dequantized"):
        return layer.dequantized()
    if state := getattr(layer.weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight.data, state)
    if layer.weight.dtype == torch.int8:
        return dequantize_bnb_weight(layer.weight, layer.state)
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def row_norms(layer: Any, factors: tuple[Tensor, Tensor] | None = None, from_main: bool = False) -> Tensor:
    """Of the matrix plus a LoRA update, in fp32 on the host. `from_main`: FSDP has left other ranks without weights."""
    parts = []
    with editing(layer.weight):
        weight = dense_weight(layer)
        for start in range(0, len(weight), _ROWS):
            rows = weight[start : start + _ROWS].float()
            if factors:
                rows = rows.addmm(factors[1][start : start + _ROWS].to(rows), factors[0].to(rows))
            parts.append(torch.ones(len(rows)) if rows.is_meta else rows.norm(dim=1).cpu())
    found = [torch.cat(parts).clamp(min=TINY)]
    if from_main:
        dist.broadcast_object_list(found)
    return found[0]

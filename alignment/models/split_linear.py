"""A 4-bit linear layer that FSDP and ZeRO-3 can split whole, scales included.

bitsandbytes' own layer keeps its scales beside its parameter, where no sharding sees them. It also keeps a view of its
weight for the backward pass, which under ZeRO-3 holds every gathered matrix until then. Here all of a matrix's bytes
are one frozen parameter, which is read only while it is gathered. The arithmetic is bitsandbytes'.
"""

import copy
from typing import Any

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from bitsandbytes.functional import QuantState
from torch import Tensor, nn

from alignment.models.sharded import whole

_ALIGNMENT = 16  # Bytes in the widest load of a CUDA kernel.


class PackedMatrix(nn.Module):
    """The unit that is split. `storage` is the dtype that its bytes are passed off as, and must never be cast."""

    def __init__(self, codes: Tensor, state: QuantState, storage: torch.dtype) -> None:
        super().__init__()
        parts = [codes, state.absmax, *([state.state2.absmax, state.offset] if state.nested else [])]
        self.layout = [(part.nbytes, part.dtype, part.shape) for part in parts]
        raw = [F.pad(part.reshape(-1).view(torch.uint8), (0, -part.nbytes % _ALIGNMENT)) for part in parts]
        self.widths = [len(part) for part in raw]
        self.packed = nn.Parameter(torch.cat(raw).view(storage)[:, None], requires_grad=False)
        self.state = _with_scales(state, None)
        self.offloaded = False  # Whether the shard waits in host RAM.

    def unpack(self, packed: Tensor | None = None) -> tuple[Tensor, QuantState]:
        """Views of the gathered parameter. The split fails if something has cast it, or has not gathered it."""
        raw = (self.packed if packed is None else packed).detach().view(-1).view(torch.uint8).split(self.widths)
        codes, *scales = (
            part[:size].view(dtype).view(shape) for part, (size, dtype, shape) in zip(raw, self.layout, strict=True)
        )
        return codes, _with_scales(self.state, *scales)

    def forward(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        return _Product.apply(inputs, bias, self)


def _with_scales(
    state: QuantState, scales: Tensor | None, their_scales: Tensor | None = None, offset: Tensor | None = None
) -> QuantState:
    state = copy.copy(state)
    state.absmax = scales
    if state.nested:
        state.state2, state.offset = _with_scales(state.state2, their_scales), offset
    return state


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, matrix: PackedMatrix) -> Tensor:
        ctx.matrix = matrix
        return bnb.matmul_4bit(inputs, *matrix.unpack(), bias=bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        weight = bnb.functional.dequantize_4bit(*ctx.matrix.unpack()).to(upstream.dtype)
        return upstream @ weight, upstream.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None


class SplitLinear(nn.Linear):
    """To PEFT this is a plain linear layer. Its bias and adapters are sharded with the decoder layer that it is in."""

    def __init__(self, matrix: PackedMatrix, bias: nn.Parameter | None, compute_dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = matrix.state.shape
        self.matrix, self.compute_dtype = matrix, compute_dtype
        self.register_parameter("bias", bias)
        matrix.state.dtype = compute_dtype

    @property
    def weight(self) -> nn.Parameter:  # type: ignore[override]
        return self.matrix.packed

    def dequantized(self) -> Tensor:
        """FSDP gathers the matrix only inside its own call. ZeRO-3 must have gathered it already."""
        packed = self.weight if hasattr(self.weight, "ds_id") else whole(self.weight)
        return bnb.functional.dequantize_4bit(*self.matrix.unpack(packed))

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.compute_dtype)
        return self.matrix(inputs.to(self.compute_dtype), bias).to(inputs.dtype)

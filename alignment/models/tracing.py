"""Runs a model of any size without its memory or its arithmetic: numbers are fake, and only indices are real."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_INDICES = (torch.int64, torch.int32, torch.bool)


def give_fake_weights(model: nn.Module, dtype: torch.dtype | None = None) -> FakeTensorMode:
    """To a model on the meta device. Whatever is computed from them is fake too. `dtype` is for its parameters."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    made: dict[Tensor, Tensor] = {}  # Tied weights stay tied.
    for layer in model.modules():
        for name, old in [*layer._parameters.items(), *layer._buffers.items(), *vars(layer).items()]:
            if not isinstance(old, Tensor) or not old.is_meta:
                continue
            is_weight = isinstance(old, nn.Parameter)
            if old not in made and old.dtype in _INDICES and not is_weight:
                made[old] = torch.zeros((), dtype=old.dtype).expand(old.shape)
            elif old not in made:
                with mode:
                    new = torch.empty(old.shape, dtype=(is_weight and old.is_floating_point() and dtype) or old.dtype)
                    made[old] = nn.Parameter(new, old.requires_grad) if is_weight else new
            setattr(layer, name, made[old])
    return mode


def _as_numbers(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """A fake tensor would not look at a mask, and so could not say how much it picks."""
    return index.nonzero(as_tuple=True) if index is not None and index.dtype == torch.bool else (index,)


class RealIndices(TorchDispatchMode):
    """Makes up the indices and flags that come of fake numbers, so that code can branch and route by them.

    `spread` sends the tokens to all the experts in turn. Otherwise they all take the first ones.
    """

    def __init__(self, spread: bool = False) -> None:
        super().__init__()
        self.spread = spread

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 0
        if func is torch.ops.aten.index.Tensor and isinstance(args[0], FakeTensor):
            args = (args[0], [each for index in args[1] for each in _as_numbers(index)])
        result = func(*args, **(kwargs or {}))
        if func.namespace == "prim":
            return result
        return tree_map_only(FakeTensor, self._made_up(func, args), result)

    def _made_up(self, func: Any, args: Any) -> Callable[[Tensor], Tensor]:
        def real(fake: Tensor) -> Tensor:
            if fake.dtype not in _INDICES or func._schema.is_mutable:
                return fake
            if func.overloadpacket not in (torch.ops.aten.topk, torch.ops.aten.sort):
                return torch.zeros(fake.shape, dtype=fake.dtype)
            choices = args[0].shape[-1] if self.spread else fake.shape[-1]
            return torch.arange(fake.numel()).view(fake.shape) % choices

        return real

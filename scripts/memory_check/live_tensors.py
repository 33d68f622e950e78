"""Counts the bytes of the tensors that are alive, real or fake."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """Sees the result of every operation, and so not the scratch space inside a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self.now = 0
        self._sizes: dict[int, int] = {}

    def watch(self, tensors: Iterable[Any]) -> None:
        """Count these too. Tensors made before the mode was entered are otherwise unknown to it."""
        for tensor in tensors:
            if not isinstance(tensor, torch.Tensor):
                continue
            local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
            storage = local if local.is_mkldnn else local.untyped_storage()  # oneDNN shows none.
            size = local.numel() * local.element_size() if storage is local else storage.nbytes()
            key = id(storage)
            if key not in self._sizes:
                weakref.finalize(storage, self._forget, key)
            self.now += size - self._sizes.get(key, 0)
            self._sizes[key] = size
        self.peak = max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.watch(tree_leaves(result))
        return result

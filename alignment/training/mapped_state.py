"""Resuming from files that are mapped, not read: state goes to the GPU without a copy of it all in host RAM.

Mapped pages are the system's to drop, and ranks that read one file share them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from alignment.training import trl_private


@contextlib.contextmanager
def loading_mapped(optimizer: Optimizer) -> Iterator[None]:
    """While `optimizer` is given mapped tensors. It keeps none, since their file will be removed."""
    own_load = optimizer.load_state_dict

    # Wrapped, since bitsandbytes' optimizers run no hooks and DeepSpeed takes views of the state straight afterwards.
    def load(state: dict[str, Any]) -> None:
        with trl_private.no_copy_of_loaded_state():
            own_load(state)
        for own in optimizer.state.values():
            _copy_host_tensors(own)

    with trl_private.replaced(optimizer, "load_state_dict", load):
        yield


def _copy_host_tensors(state: dict[str, Any]) -> None:
    for name, value in state.items():
        if isinstance(value, dict):
            _copy_host_tensors(value)
        elif isinstance(value, Tensor) and value.is_cpu:
            state[name] = value.clone()

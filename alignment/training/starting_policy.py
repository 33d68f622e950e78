"""The online stages' reference: the policy itself, with its trainable weights put back to their starting values.

So there is no second model, only a copy of what trains. An earlier adapter stays in place, and before the first update
policy and reference agree to the last bit.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from alignment.models.sharded import own_part
from alignment.models.value import policy_weights


class StartingPolicy(TrainerCallback):
    """Comes before the callback that loads a checkpoint. Of split weights, each rank keeps its own shards."""

    def __init__(self, drop_gathered: Callable[[], None] = lambda: None) -> None:
        """`drop_gathered` discards whole copies of split weights, which would outlast an exchange of their shards."""
        self._drop_gathered = drop_gathered
        self._parameters: list[nn.Parameter] = []
        self._others: list[Tensor] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, model: nn.Module, **kwargs: Any) -> None:
        self._drop_gathered()
        self._parameters = list(policy_weights(model).values())
        self._others = [own_part(parameter).clone() for parameter in self._parameters]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Enter autocast inside this, not around it: autocast remembers its casts of each parameter."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        """By value, since ZeRO and FSDP read a parameter through views of its memory."""
        self._drop_gathered()
        for parameter, other in zip(self._parameters, self._others, strict=True):
            own = own_part(parameter)
            spare = own.clone()
            own.copy_(other)
            other.copy_(spare)
        if torch.cuda.is_initialized():  # ZeRO-3 gathers on a stream of its own, which does not wait for these copies.
            torch.cuda.synchronize()

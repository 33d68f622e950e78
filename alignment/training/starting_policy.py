"""The online stages' reference: the policy itself, with its trainable weights put back to their starting values.

So there is no second model, only a copy of what trains. An earlier adapter stays in place, and before the first update
policy and reference agree to the last bit.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import TrainerCallback

from alignment.models.sharded import trainable


class StartingPolicy(TrainerCallback):
    """Comes before the callback that loads a checkpoint."""

    def __init__(self) -> None:
        self._parameters: list[nn.Parameter] = []
        self._others: list[Tensor] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, model: nn.Module, **kwargs: Any) -> None:
        self._parameters = list(trainable(model).values())
        self._others = [parameter.detach().clone() for parameter in self._parameters]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Enter autocast inside this, not around it: autocast remembers its casts of each parameter."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for index, parameter in enumerate(self._parameters):
            parameter.data, self._others[index] = self._others[index], parameter.data

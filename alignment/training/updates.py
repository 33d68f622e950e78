"""Several optimizer updates within one step.

A step stays the unit of the learning rate's schedule, the log, validation and checkpoints, so no checkpoint has to hold
samples. Trainer is handed the whole step as one micro-batch, and itself takes the last update.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from alignment.recipe.schema import Recipe
from alignment.training import trl_private
from alignment.training.trainer import StepTrainer

Batch = dict[str, Any]


def mini_batches(recipe: Recipe, step: int, prompts: int) -> Iterator[tuple[int, list[int]]]:
    """Each update's epoch, and the places of its prompts in the step. An epoch's last step may have too few for all."""
    online = recipe.online
    for epoch in range(online.epochs or 1):
        order = np.random.RandomState([recipe.train.seed, step, epoch]).permutation(prompts)
        for places in np.array_split(order, min(prompts, online.mini_batches or 1)):
            yield epoch, sorted(places.tolist())


def take(trainer: StepTrainer, model: nn.Module, updates: list[list[Batch]], go_on: Callable[[], bool]) -> Tensor:
    """`updates` holds this rank's micro-batches of each. `go_on` is asked once an update's gradient is complete."""
    total: Any = 0.0
    for number, batches in enumerate(updates, 1):
        for batch in batches:
            is_last = batch is batches[-1]
            trl_private.ends_update(trainer, is_last)
            defers = trainer.plan.sharding == "ddp" and not is_last
            with trainer.accelerator.no_sync(model) if defers else contextlib.nullcontext():
                total = total + trainer.training_step(model, dict(batch))
        if not go_on() or number == len(updates):
            break
        trl_private.update_weights(trainer, model)
    return total / number

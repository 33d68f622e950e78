"""Which rows make each optimizer step, and how a step is dealt out to ranks and micro-batches.

The first depends on the recipe alone. Only the second knows the hardware, and it does not change the step's gradient.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from alignment.recipe.schema import Train


class Schedule:
    """Rows in a seeded order. An epoch ends with a smaller step when the global batch does not divide it."""

    def __init__(self, rows: int, train: Train, reshuffle: bool = True) -> None:
        self.rows, self.batch, self.seed, self.reshuffle = rows, train.global_batch, train.seed, reshuffle
        self.steps_per_epoch = math.ceil(rows / self.batch)
        self.steps = train.max_steps or math.ceil(round(train.epochs * self.steps_per_epoch, 9))

    def rows_of(self, step: int) -> list[int]:
        """`step` counts from 0."""
        order, start = self._place(step)
        return order[start : start + self.batch].tolist()

    def partners_of(self, step: int) -> list[int]:
        """For each row of the step, another row: the one before it in the step, in a circle.

        A lone row borrows the last row of the step before.
        """
        rows = self.rows_of(step)
        if len(rows) > 1:
            return [rows[-1], *rows[:-1]]
        order, start = self._place(step)
        return [int(order[start - 1])]

    def _place(self, step: int) -> tuple[np.ndarray, int]:
        epoch, within = divmod(step, self.steps_per_epoch)
        return _order(self.rows, self.seed, epoch if self.reshuffle else 0), within * self.batch


@functools.lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # numpy promises that RandomState, unlike its newer generators, gives the same numbers in every release.
    return np.random.RandomState([seed, epoch]).permutation(rows)


def deal(lengths: Sequence[int], micro_batch: int, ranks: int, passes: int) -> list[list[list[int]]]:
    """Indices into `lengths`, by rank and then micro-batch. A micro-batch with none is a filler.

    The longest rows go first, each to the lightest micro-batch with room. That evens out the ranks' work and memory.
    """
    used = min(len(lengths), ranks * math.ceil(len(lengths) / (micro_batch * ranks)))
    slots: list[list[int]] = [[] for _ in range(ranks * passes)]
    loads = [0] * used
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        slot = min((slot for slot in range(used) if len(slots[slot]) < micro_batch), key=loads.__getitem__)
        slots[slot].append(index)
        loads[slot] += lengths[index]
    return [[sorted(slot) for slot in slots[rank::ranks]] for rank in range(ranks)]

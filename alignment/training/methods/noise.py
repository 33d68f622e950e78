"""One step's random numbers for every weight, the same on any device, and never stored at the weights' size.

A GPU's own generator gives other numbers than another GPU's or the CPU's. So the host draws one small table
for the step, and each block of a weight takes a slice of it, at a random offset and with a random sign. Elements are
standard normal and uncorrelated, which is all that an unbiased estimate needs.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from alignment.planning.methods import noise_span

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


class Noise:
    """A weight is known by its `number`: its place among the trainable ones. `weights` is their total size."""

    def __init__(self, seed: int, step: int, weights: int) -> None:
        self.seed, self.span = (seed, step), noise_span(weights)
        self._tables: dict[tuple[str, torch.device], Tensor] = {}
        self._places: dict[int, list[list[int]]] = {}

    def normal(self, number: int, weight: Tensor) -> Iterator[tuple[slice, Tensor, int]]:
        """Slices of the flattened weight, each with its noise and the sign to give that."""
        table = self._table("normal", weight.device)
        for block, offset, _, sign in self._blocks(number, weight):
            yield block, table[offset : offset + block.stop - block.start], sign

    def round_into(self, number: int, weight: Tensor, wide: Tensor, start: int = 0) -> None:
        """Store `wide`, which is fp32 and is spent, as the flattened `weight` from `start` on.

        Rounding to the nearest half-precision value would lose every update below half a step of that grid, which is
        nearly all of them. Random bits below the last kept one round up with just the right probability.
        """
        flat, wide = weight.view(-1), wide.view(-1)
        if weight.dtype in _DROPPED_BITS:
            table, bits = self._table(weight.dtype, weight.device), wide.view(torch.int32)
            for block, _, offset, _ in self._blocks(number, weight, start, start + len(wide)):
                own = bits[block.start - start : block.stop - start]
                own.add_(table[offset : offset + len(own)]).bitwise_and_(-(1 << _DROPPED_BITS[weight.dtype]))
        flat[start : start + len(wide)] = wide

    def _blocks(
        self, number: int, weight: Tensor, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[slice, int, int, int]]:
        if number not in self._places:
            count = -(-weight.numel() // self.span)
            self._places[number] = self._random(2, number).integers(self.span, size=(count, 3)).tolist()
        stop = weight.numel() if stop is None else stop
        for first in range(start, stop, self.span):
            for_noise, for_bits, coin = self._places[number][first // self.span]
            yield slice(first, min(first + self.span, stop)), for_noise, for_bits, 1 if 2 * coin < self.span else -1

    def _table(self, kind: str | torch.dtype, device: torch.device) -> Tensor:
        if (key := (str(kind), device)) not in self._tables:
            drawn = next((table for (other, _), table in self._tables.items() if other == key[0]), None)
            self._tables[key] = (self._draw(kind) if drawn is None else drawn).to(device)
        return self._tables[key]

    def _draw(self, kind: str | torch.dtype) -> Tensor:
        if isinstance(kind, torch.dtype):
            return torch.from_numpy(
                self._random(1).integers(1 << _DROPPED_BITS[kind], size=2 * self.span, dtype=np.int32)
            )
        return torch.from_numpy(self._random(0).standard_normal(2 * self.span, dtype=np.float32))

    def _random(self, purpose: int, number: int = 0) -> np.random.Generator:
        return np.random.default_rng([*self.seed, purpose, number])

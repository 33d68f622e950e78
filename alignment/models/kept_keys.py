"""The key-value cache of a batch that rows join and leave, and attention over it.

A row's keys are in two parts: a *prefix*, which is held once for all the rows that begin with it, and its *own*.
Keys carry their positions, so their order is free: no row is padded, and a sliding window is a ring.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from alignment.models.attention import SegmentAttention
from alignment.models.attention_kernels import Options
from alignment.models.fused import compute_dtype

_ALIGNMENT = 16  # Columns. With fewer, a GPU's attention would pad the mask in every layer.
_KEYS_IN_A_CALL = 256  # On a CPU, about what one more call of the attention kernel costs.
_SCORE_BYTES = 12  # For each key and query head, while a layer attends.


class Shelf(NamedTuple):
    """The size of one part of the cache."""

    rows: int = 0
    tokens: int = 0

    def columns(self, window: int | None) -> int:
        return -(-min(self.tokens, window or self.tokens) // _ALIGNMENT) * _ALIGNMENT

    def covering(self, other: "Shelf") -> "Shelf":
        return Shelf(max(self.rows, other.rows), max(self.tokens, other.tokens))


@dataclass
class _Layer:
    window: int | None
    heads: int  # Of queries.
    own: list[Tensor]  # Keys and values, each [rows, key heads, columns, width].
    prefixes: list[Tensor]  # The same, with a prefix's last token in column 0.


@dataclass
class KeptKeys:
    """Layers are known by the order in which they attend, and are made in the first pass."""

    longest: int  # No row will have more tokens.
    own: Shelf = Shelf()
    prefixes: Shelf = Shelf()
    layers: list[_Layer] = field(default_factory=list)

    def size(self, own: Shelf, prefixes: Shelf) -> int:
        """Bytes with such shelves, and with what one layer needs besides to attend or to be resized."""
        sizes, scores = [0], [0]
        for layer in self.layers:
            token = sum(part.shape[1] * part.shape[3] * part.element_size() for part in layer.own)
            sizes.append(token * sum(each.rows * each.columns(layer.window) for each in (own, prefixes)))
            scores.append(_SCORE_BYTES * layer.heads * own.rows * sum(e.columns(layer.window) for e in (own, prefixes)))
        return sum(sizes) + max(*sizes, *scores)

    def resize(self, own: Shelf, prefixes: Shelf) -> None:
        self.own, self.prefixes = own, prefixes
        for layer in self.layers:
            layer.own = [_resized(part, own, layer.window) for part in layer.own]
            layer.prefixes = [_resized(part, prefixes, layer.window) for part in layer.prefixes]

    def move(self, shelf: str, sources: Sequence[int], tokens: int) -> None:
        """Row n of `own` or `prefixes` becomes what row `sources[n]` was, in its first `tokens` columns."""
        if moves := [(row, source) for row, source in enumerate(sources) if row != source]:
            on = functools.cache(functools.partial(sent, np.array(moves).T))
            for part in (part for layer in self.layers for part in getattr(layer, shelf)):
                rows, origins = on(part.device)
                part[rows, :, :tokens] = part[origins, :, :tokens]


def _resized(part: Tensor, shelf: Shelf, window: int | None) -> Tensor:
    shape = (shelf.rows, part.shape[1], shelf.columns(window), part.shape[3])
    if shape == part.shape:
        return part
    new, kept = part.new_zeros(shape), tuple(map(slice, map(min, shape, part.shape)))  # A mask would not hide a NaN.
    new[kept] = part[kept]
    return new


def sent(values: np.ndarray | Sequence[int], device: torch.device) -> Tensor:
    """Without waiting for the work that a GPU has queued."""
    return torch.as_tensor(np.ascontiguousarray(values), device="cpu").to(device, non_blocking=True)


class Pass:
    """Answers the attention of one forward pass."""

    def __init__(self, kept: KeptKeys) -> None:
        self.kept, self.calls = kept, 0
        self._indices: dict[tuple[int | None, torch.device], list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options, sinks: Tensor | None) -> Tensor:
        """[tokens, heads, width] each, and the result too."""
        kept, dtype, window = self.kept, compute_dtype(value), options.window
        query, key, value = (part.to(dtype) for part in (query, key, value))
        if self.calls == len(kept.layers):
            empty = [part[:0, :, None] for part in (key, value)]
            shelves = ([_resized(part, shelf, window) for part in empty] for shelf in (kept.own, kept.prefixes))
            kept.layers.append(_Layer(window, query.shape[1], *shelves))
        layer, self.calls = kept.layers[self.calls], self.calls + 1
        # Layers share these, and under a device map they lie on several GPUs.
        if (name := (window, key.device)) not in self._indices:
            self._indices[name] = self.indices(window, key)
        with torch.autocast(key.device.type, enabled=False):
            return self.attend(layer, query, key, value, options, sinks, self._indices[name])

    def indices(self, window: int | None, like: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def attend(
        self, layer: _Layer, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None, at: list[Tensor]
    ) -> Tensor:
        raise NotImplementedError


class Prefill(Pass):
    """Attends as training does, and keeps the keys. `own` and `prefixes` give each new row its tokens of this pass."""

    def __init__(
        self, kept: KeptKeys, attention: SegmentAttention, own: dict[int, np.ndarray], prefixes: dict[int, np.ndarray]
    ) -> None:
        super().__init__(kept)
        self.attention, self.own = attention, own
        self.prefixes = {row: tokens[::-1] for row, tokens in prefixes.items()}

    def indices(self, window: int | None, like: Tensor) -> list[Tensor]:
        reach = window or self.kept.longest
        own = [(row, np.arange(len(each))[-reach:] % reach, each[-reach:]) for row, each in self.own.items()]
        prefixes = [(row, np.arange(len(each))[:reach], each[:reach]) for row, each in self.prefixes.items()]
        tables = ([np.stack(np.broadcast_arrays(*row)) for row in rows] for rows in (own, prefixes))
        return [sent(np.concatenate([np.zeros((3, 0), int), *table], 1), like.device) for table in tables]

    def attend(
        self, layer: _Layer, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None, at: list[Tensor]
    ) -> Tensor:
        for shelf, (rows, columns, tokens) in zip((layer.own, layer.prefixes), at, strict=True):
            for part, new in zip(shelf, (k, v), strict=True):
                part[rows, :, columns] = new[tokens]
        return self.attention(q, k, v, options.scale, 0.0, layer.window, options.softcap, sinks)


class Step(Pass):
    """One new token for each row, which has `lengths` tokens of its own after the prefix numbered `prefix_of`."""

    def __init__(
        self, kept: KeptKeys, lengths: Sequence[int], prefix_of: Sequence[int], prefix_lengths: Sequence[int]
    ) -> None:
        super().__init__(kept)
        self.lengths, self.prefix_of, self.prefix_lengths = map(np.array, (lengths, prefix_of, prefix_lengths))

    def indices(self, window: int | None, like: Tensor) -> list[Tensor]:
        reach, rows, device = window or self.kept.longest, np.arange(len(self.lengths)), like.device

        def mask(counts: np.ndarray) -> Tensor:
            columns = torch.arange(Shelf(tokens=max(1, int(counts.max()))).columns(None), device=device)
            return torch.where(columns < sent(counts, device)[:, None, None, None], 0.0, -torch.inf)

        own = [sent(rows, device), sent(self.lengths % reach, device), mask((self.lengths + 1).clip(max=reach))]
        if not len(self.prefix_lengths):
            return [*own, own[-1].to(like.dtype)]
        hidden = torch.cat([own[-1], mask(self.prefix_lengths[self.prefix_of].clip(max=reach - self.lengths - 1))], -1)
        return [*own, hidden, *(sent(each, device) for each in self._seating(like.shape[1]))]

    @functools.cached_property
    def _runs(self) -> list[tuple[slice, int]]:
        """Neighbouring rows of like length, with the longest's. A CPU's kernel would compute what the mask hides."""
        runs, start, most, total = [], 0, 0, 0
        for row, length in enumerate((self.lengths + 1).tolist()):
            if max(most, length) * (row + 1 - start) - total - length > _KEYS_IN_A_CALL:
                runs.append((slice(start, row), most))
                start, most, total = row, 0, 0
            most, total = max(most, length), total + length
        return [*runs, (slice(start, None), most)]

    def _seating(self, heads: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of a prefix take seats beside each other, so that one product reads its keys for them all.

        Gives the row and head in each of [prefixes, heads, seats], and the seat of each of [rows, heads].
        """
        order, counts = np.argsort(self.prefix_of, kind="stable"), np.bincount(self.prefix_of)
        places = np.empty_like(order)
        places[order] = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
        seats = ((self.prefix_of[:, None] * heads + np.arange(heads)) * counts.max() + places[:, None]).ravel()
        sitters = np.zeros(len(counts) * heads * counts.max(), dtype=np.int64)
        sitters[seats] = np.arange(len(seats))
        return sitters, seats

    def attend(
        self, layer: _Layer, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None, at: list[Tensor]
    ) -> Tensor:
        rows, columns, own_mask, mask, *seating = at
        (count, heads, _), width = k.shape, own_mask.shape[-1]
        for part, new in zip(layer.own, (k, v), strict=True):
            part[rows, :, columns] = new
        keys, values = (part[:count, :, :width] for part in layer.own)
        q = q.unflatten(1, (heads, -1))  # The query heads of a key head stand in for tokens, so no key is repeated.
        if not seating and not options.softcap and sinks is None:
            attend = functools.partial(F.scaled_dot_product_attention, scale=options.scale)
            if not q.is_cpu:
                return attend(q, keys, values, mask).flatten(1, 2)
            parts = ((q[run], keys[run, :, :n], values[run, :, :n], mask[run, ..., :n]) for run, n in self._runs)
            return torch.cat([attend(*each) for each in parts]).flatten(1, 2)
        q, groups = q.flatten(0, 1) * options.scale, q.shape[2]
        scores = _scores(q, keys.flatten(0, 1))
        if seating:
            shared = [part[: len(self.prefix_lengths), :, : mask.shape[-1] - width] for part in layer.prefixes]
            scores = torch.cat([scores, _seated(_scores, q, shared[0].flatten(0, 1), *seating)], -1)
        if options.softcap:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        scores = scores.unflatten(0, (count, heads)).add_(mask)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(heads, groups, 1).expand(count, -1, -1, -1)], -1)
        weights = scores.softmax(-1).to(v.dtype).flatten(0, 1)
        output = torch.bmm(weights[..., :width], values.flatten(0, 1))
        if seating:
            output += _seated(torch.bmm, weights[..., width : mask.shape[-1]], shared[1].flatten(0, 1), *seating)
        return output.view(count, heads * groups, -1)


def _seated(product: Callable[..., Tensor], rows: Tensor, shared: Tensor, sitters: Tensor, seats: Tensor) -> Tensor:
    """Each of `rows` [rows x heads, groups, width] times its own prefix's matrix in `shared`."""
    result = product(rows.index_select(0, sitters).view(len(shared), -1, rows.shape[-1]), shared)
    return result.view(len(sitters), rows.shape[1], -1).index_select(0, seats)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In fp32. A GPU does not round them to half precision first, and neither does its fused attention."""
    if queries.is_cuda and queries.dtype != torch.float32:
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
    return torch.bmm(queries, keys.mT).float()

"""Causal attention over a Layout, at a cost that follows each document's own length."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from alignment.models import attention_kernels
from alignment.models.attention_kernels import Kernel, Options, Segments
from alignment.models.fused import compute_dtype
from alignment.models.layout import Layout

QUERY_BLOCK = 256
TILE_SCORES = 2**25  # Scores that the `tiles` kernel holds at once.


@dataclass(frozen=True)
class Heads:
    """What a layer asks of attention."""

    groups: int  # Query heads to a key head.
    width: int
    options: Options
    value_width: int | None = None  # None for that of the keys.
    sinks: bool = False

    @property
    def kernel_width(self) -> int:
        """Fused kernels take one width, so the narrower heads are padded. A sink needs a column of its own."""
        if not self.sinks and self.value_width in (None, self.width):
            return self.width
        return 8 * math.ceil(max(self.width + self.sinks, self.value_width or 0) / 8)


class SegmentAttention:
    """One batch's attention. It holds the indices and masks that all layers share."""

    def __init__(self, layout: Layout, device: torch.device, flash: bool = False, kernel: str | None = None) -> None:
        """A layer that `kernel` cannot serve takes the next safer one. Without a `kernel`, each takes its fastest."""
        self.layout, self.flash, self.kernel = layout, flash, kernel
        self.query_lengths, self.key_lengths = layout.query_lengths, layout.key_lengths
        # Under a device map, layers lie on several GPUs.
        self._keys = functools.cache(functools.partial(_keys, layout))
        self._masks: dict[tuple[object, ...], Tensor] = {}
        self._tiles: dict[tuple[object, ...], tuple[list[list[Tensor]], Tensor]] = {}
        self.images: list[tuple[np.ndarray, np.ndarray]] = []  # Each one's tokens, and its document through them.

    def mark_images(self, is_image: np.ndarray) -> None:
        """Says which tokens are those of images. In some models they attend to all of their image."""
        for count, path in zip(self.query_lengths, self.layout.paths, strict=True):
            edges = np.flatnonzero(np.diff(is_image[path[-count:]], prepend=False, append=False)) + len(path) - count
            self.images += [(path[start:end], path[:end]) for start, end in edges.reshape(-1, 2) if end - start > 1]

    def across_images(
        self, output: Tensor, query: Tensor, key: Tensor, value: Tensor, options: Options, sinks: Tensor | None
    ) -> Tensor:
        """`output` of a causal call, with the tokens of images computed again to see their later ones too."""
        sides = list(zip(*self.images, strict=True))
        rows, columns = (torch.as_tensor(np.concatenate(side), device=query.device) for side in sides)
        parts = [
            part.to(output.dtype).index_select(0, index).split([len(each) for each in side])
            for part, index, side in zip((query, key, value), (rows, columns, columns), (*sides, sides[1]), strict=True)
        ]
        again = []
        for queries, keys, values in zip(*parts, strict=True):
            places = torch.arange(len(keys), device=query.device)
            mask = _hidden((places[-len(queries) :, None] - places).clamp(min=0), options.window, torch.float32)
            blocks = (part[None] for part in (queries, keys, values))
            again.append(checkpoint(_written_out, *blocks, mask, options, sinks, use_reentrant=False)[0])
        return output.index_copy(0, rows, torch.cat(again).to(output.dtype))

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        dropout: float = 0.0,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """[tokens, heads, width] for the query and the result; [tokens, key heads, width] for key and value.

        `sinks` [heads] are scores that take a share of the softmax and have no value.
        """
        # Under autocast, rotary embeddings and 4-bit layers may give fp32.
        dtype = compute_dtype(value)
        query, key, value = (part.to(dtype) for part in (query, key, value))
        window = window if window and window < max(self.key_lengths) else None
        options = Options(query.shape[-1] ** -0.5 if scale is None else scale, dropout, window, softcap)
        has_sinks, value_width = sinks is not None, value.shape[-1]
        width = Heads(1, query.shape[-1], options, value_width, has_sinks).kernel_width
        name = self._kernel_for(query, width, options)
        # A fused kernel gets a sink as one more key before each document, which a window would hide and a cap bend.
        sink_is_key = has_sinks and name != "blocks"
        if name == "tiles" or (name == "efficient" and window) or (sink_is_key and (window or softcap)):
            return self._in_tiles(query, key, value, options, sinks)
        kernels: dict[str, Kernel] = {
            "flash-attn": attention_kernels.flash_attn,
            "varlen": attention_kernels.varlen,
            "efficient": attention_kernels.efficient,
            "blocks": functools.partial(self._in_blocks, sinks=sinks),
        }
        query, key, value = (_widened(part, width) for part in (query, key, value))
        if sinks is not None and sink_is_key:
            query, key, value = _with_sink_key(query, key, value, sinks / options.scale)
        segments, index = self._keys(query.device, sink_is_key)
        if index is not None:
            key, value = (part.index_select(0, index) for part in (key, value))
        output = kernels[name](query, key, value, segments, options)
        return output if width == value_width else output[..., :value_width].contiguous()

    def _kernel_for(self, query: Tensor, width: int, options: Options) -> str:
        if self.kernel is None:
            return attention_kernels.usable_kernels(query.device, query.dtype, width, options, self.flash)[0]
        safer = itertools.dropwhile(self.kernel.__ne__, attention_kernels.GPU_KERNELS)
        return next(name for name in (self.kernel, *safer) if attention_kernels.serves(name, width, options))

    def _in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options, sinks: Tensor | None
    ) -> Tensor:
        """For a CPU, whose kernel computes what a mask hides: a block of queries at a time, with the keys it sees."""
        attend: Callable[..., Tensor] = _sdpa
        if options.softcap or sinks is not None:
            attend = functools.partial(checkpoint, _written_out, sinks=sinks, use_reentrant=False)
        outputs = []
        for own, keys, values in zip(
            query.split(self.query_lengths), key.split(self.key_lengths), value.split(self.key_lengths), strict=True
        ):
            blocks = list(_blocks(len(own), len(keys), options.window))
            parts = own.split([count for count, _, _ in blocks]) if len(blocks) > 1 else [own]
            for queries, (count, start, end) in zip(parts, blocks, strict=True):
                seen = (part if end - start == len(part) else part[start:end] for part in (keys, values))
                mask = self._mask(options.window, query)[-count:, start - end :]
                outputs.append(attend(queries[None], *(part[None] for part in seen), mask, options).squeeze(0))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """A block of the last queries against the longest document. Its bottom right corner serves any other block."""
        name = (window, like.dtype, like.device)
        if name not in self._masks:
            keys = torch.arange(max(self.key_lengths), device=like.device)
            self._masks[name] = _hidden(keys[-QUERY_BLOCK:, None] - keys, window, like.dtype)
        return self._masks[name]

    def _in_tiles(self, query: Tensor, key: Tensor, value: Tensor, options: Options, sinks: Tensor | None) -> Tensor:
        """For a GPU that no fused kernel serves: all segments' blocks, padded and stacked into few large products."""

        def attend(query: Tensor, key: Tensor, value: Tensor, rows: Tensor, columns: Tensor, first: Tensor) -> Tensor:
            places, keys = (torch.arange(each.shape[1], device=rows.device) for each in (rows, columns))
            # A padding query repeats the block's last one, so that it sees a key.
            own = (first[:, :1] + places).minimum(first[:, 1:])
            mask = _hidden(own[:, None, :, None] - keys, options.window, torch.float32)
            return _written_out(query[rows], key[columns], value[columns], mask, options, sinks).flatten(0, 1)

        name = (options.window, query.shape[1], query.device)
        if name not in self._tiles:
            self._tiles[name] = _stack_blocks(self.layout, *name)
        stacks, order = self._tiles[name]
        outputs = [checkpoint(attend, query, key, value, *stack, use_reentrant=False) for stack in stacks]
        return torch.cat(outputs).index_select(0, order)


def _keys(layout: Layout, device: torch.device, with_sink: bool) -> tuple[Segments, Tensor | None]:
    """The segments, and each key's token where that is not its own place. A sink's key is the one after all tokens."""
    lengths, index = layout.key_lengths, layout.key_index
    if with_sink:
        index = np.insert(index, np.cumsum([0, *lengths[:-1]]), len(layout.tokens))
        lengths = [length + 1 for length in lengths]
    segments = Segments(layout.query_lengths, lengths, device)
    return segments, None if lengths == layout.query_lengths else torch.as_tensor(index, device=device)


def _widened(heads: Tensor, width: int) -> Tensor:
    return heads if heads.shape[-1] == width else F.pad(heads, (0, width - heads.shape[-1]))


def _with_sink_key(query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The last column is spare. Queries get their head's score in it, and the new key is the only one to have a 1."""
    column = scores[None, :, None].expand(len(query), -1, 1).to(query.dtype)
    sink = F.pad(torch.ones_like(key[:1, :, :1]), (key.shape[-1] - 1, 0))
    return torch.cat([query[..., :-1], column], -1), torch.cat([key, sink]), torch.cat([value, torch.zeros_like(sink)])


def _blocks(queries: int, keys: int, window: int | None) -> Iterator[tuple[int, int, int]]:
    """A segment's queries in even blocks: how many each has, and where the keys that it sees start and end."""
    count, end = math.ceil(queries / QUERY_BLOCK), keys - queries
    for number in range(count):
        size = queries // count + (number < queries % count)
        yield size, max(0, end - window + 1) if window else 0, end + size
        end += size


def _stack_blocks(
    layout: Layout, window: int | None, heads: int, device: torch.device
) -> tuple[list[list[Tensor]], Tensor]:
    """Each stack's query and key tokens, with its blocks' first and last places; and each token's row of the output."""
    blocks, paths = [], layout.paths
    for queries, path in zip(layout.query_lengths, paths, strict=True):
        blocks += [
            (path[end - size : end], path[start:end]) for size, start, end in _blocks(queries, len(path), window)
        ]
    blocks.sort(key=lambda block: -len(block[1]))
    stacks, order, done = [], np.empty(len(layout.tokens), dtype=np.int64), 0
    while blocks:
        width = len(blocks[0][1])
        count = max(1, TILE_SCORES // (heads * width * min(width, QUERY_BLOCK)))
        own, blocks = blocks[:count], blocks[count:]
        height = max(len(rows) for rows, _ in own)
        for number, (rows, _) in enumerate(own):
            order[rows] = done + number * height + np.arange(len(rows))
        done += len(own) * height
        indices = (
            np.stack([np.resize(rows, height) for rows, _ in own]),
            np.stack([np.resize(columns, width) for _, columns in own]),
            np.array([(len(columns) - len(rows), len(columns) - 1) for rows, columns in own]),
        )
        stacks.append([torch.as_tensor(each, device=device) for each in indices])
    return stacks, torch.as_tensor(order, device=device)


def _hidden(distance: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """An additive mask, from how far each key lies before each query."""
    hidden = (distance < 0) | (distance >= window) if window else distance < 0
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Options) -> Tensor:
    output = F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        dropout_p=options.dropout,
        scale=options.scale,
        enable_gqa=query.shape[2] != key.shape[2],
    )
    return output.transpose(1, 2)


def _written_out(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Options, sinks: Tensor | None
) -> Tensor:
    """[blocks, tokens, heads, width] each. Callers recompute this going backward, so that no score is kept."""
    grouped = query.unflatten(2, (key.shape[2], -1)) * options.scale
    scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, key).flatten(1, 2).float()
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores + mask
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        weights = torch.cat([scores, sinks.float()[:, None, None].expand_as(scores[..., :1])], -1).softmax(-1)[..., :-1]
    weights = F.dropout(weights, options.dropout).to(value.dtype)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights.unflatten(1, (key.shape[2], -1)), value).flatten(2, 3)

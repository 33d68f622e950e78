"""Causal attention over a Layout, at a cost that follows each document's own length."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from alignment.models.layout import Layout

# cuDNN's kernel is left out: it builds a graph for every new length.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
QUERY_BLOCK = 256


class SegmentAttention:
    """One batch's attention. It holds the indices and masks that all layers share."""

    def __init__(self, layout: Layout, device: torch.device, flash: bool) -> None:
        self.query_lengths, self.key_lengths = layout.query_lengths, layout.key_lengths
        shares = self.key_lengths != self.query_lengths
        self.key_index = torch.as_tensor(layout.key_index, device=device) if shares else None
        self.flash = flash
        # CUDA's kernels skip what a causal mask hides. The CPU's computes most of it, so it is given blocks.
        self.causal_kernel = device.type == "cuda"
        if flash:
            self.query_edges, self.key_edges = (
                torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
                for lengths in (self.query_lengths, self.key_lengths)
            )
        self._masks: dict[tuple[object, ...], Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        dropout: float = 0.0,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """[tokens, heads, width] for the query and the result; [tokens, key heads, width] for key and value."""
        # Under autocast, rotary embeddings leave the query and key in fp32 while the value is in half precision.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if self.key_index is not None:
            index = self.key_index.to(key.device)
            key, value = key.index_select(0, index), value.index_select(0, index)
        if self.flash:
            return self._flash(query, key, value, scale, dropout, window, softcap)
        groups = query.shape[1] // key.shape[1]
        # The memory-efficient kernel, the only fused one on T4 and V100, takes no grouped keys.
        if groups > 1 and (softcap or query.is_cuda):
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        segments = zip(
            query.split(self.query_lengths), key.split(self.key_lengths), value.split(self.key_lengths), strict=True
        )
        attend = functools.partial(_softcapped, softcap=softcap) if softcap else _sdpa
        attend = functools.partial(attend, scale=query.shape[-1] ** -0.5 if scale is None else scale, dropout=dropout)
        outputs: list[Tensor] = []
        with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else contextlib.nullcontext():
            for own, keys, values in segments:
                if self.causal_kernel and not softcap and len(keys) <= (window or len(keys)):
                    outputs.append(attend(own, keys, values, None))
                else:
                    outputs += self._in_blocks(own, keys, values, window, attend)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _flash(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        dropout: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        from flash_attn import flash_attn_varlen_func

        # With fewer queries than keys, flash-attn aligns its causal mask and window to the end of the keys.
        return flash_attn_varlen_func(
            query,
            key,
            value,
            cu_seqlens_q=self.query_edges.to(query.device),
            cu_seqlens_k=self.key_edges.to(query.device),
            max_seqlen_q=max(self.query_lengths),
            max_seqlen_k=max(self.key_lengths),
            dropout_p=dropout,
            softmax_scale=scale,
            causal=True,
            window_size=(window - 1, 0) if window else (-1, -1),
            softcap=softcap or 0.0,
        )

    def _in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, attend: Callable[..., Tensor]
    ) -> Iterator[Tensor]:
        """A block of queries at a time, each with only the keys that it may see."""
        end = len(key) - len(query)
        for queries in query.tensor_split(math.ceil(len(query) / QUERY_BLOCK)) if len(query) > QUERY_BLOCK else [query]:
            start = max(0, end - window + 1) if window else 0
            end += len(queries)
            mask = self._mask(window, query)[-len(queries) :, start - end :]
            whole = end - start == len(key)
            yield attend(queries, *(part if whole else part[start:end] for part in (key, value)), mask)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """A block of the last queries against the longest document. Its bottom right corner serves any other block."""
        name = (window, like.dtype, like.device)
        if name not in self._masks:
            keys = torch.arange(max(self.key_lengths), device=like.device)
            distance = keys[-QUERY_BLOCK:, None] - keys
            hidden = (distance < 0) | (distance >= (window or len(keys)))
            self._masks[name] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[name]


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    """Without a mask it is causal. SDPA aligns that to the start of the keys, so the prefix gets blank queries."""
    blanks = len(key) - len(query) if mask is None else 0
    if blanks:
        query = F.pad(query, (0, 0, 0, 0, blanks, 0))
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        # CUDA's kernels need an aligned mask.
        attn_mask=mask.clone() if mask is not None and mask.is_cuda else mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    output = output.squeeze(0).transpose(0, 1)
    return output[blanks:] if blanks else output


def _softcapped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, dropout: float, softcap: float
) -> Tensor:
    """SDPA cannot cap its scores. These are recomputed going backward, so that none is kept."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = torch.tanh(torch.einsum("qhd,khd->hqk", query, key).float() * (scale / softcap)) * softcap + mask
        return torch.einsum("hqk,khd->qhd", F.dropout(scores.softmax(-1), dropout).to(value.dtype), value)

    return checkpoint(attend, query, key, value, use_reentrant=False)

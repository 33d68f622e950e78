"""Causal attention over a Layout, at a cost that follows each document's own length."""

import contextlib
import itertools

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
        if softcap:
            outputs = [self._softcapped(*segment, scale, dropout, window, softcap) for segment in segments]
        else:
            with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else contextlib.nullcontext():
                outputs = [self._sdpa(*segment, scale, dropout, window) for segment in segments]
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

    def _sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float, window: int | None
    ) -> Tensor:
        own, prefix = len(query), len(key) - len(query)
        mask = None
        if prefix > own or (window and len(key) > window):
            mask = self._mask(own, len(key), window, query)
        elif prefix:
            # SDPA aligns its causal mask to the start. Blank queries for a short prefix cost less than a mask.
            query = F.pad(query, (0, 0, 0, 0, prefix, 0))
        output = F.scaled_dot_product_attention(
            *(part.transpose(0, 1)[None] for part in (query, key, value)),
            attn_mask=mask,
            dropout_p=dropout,
            is_causal=mask is None,
            scale=scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        output = output.squeeze(0).transpose(0, 1)
        return output if len(output) == own else output[prefix:]

    def _mask(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
        name = (queries, keys, window, like.dtype, like.device)
        if name not in self._masks:
            hidden = _hidden(queries, keys, window, like.device)
            self._masks[name] = like.new_zeros(queries, keys).masked_fill_(hidden, -torch.inf)
        return self._masks[name]

    def _softcapped(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        dropout: float,
        window: int | None,
        softcap: float,
    ) -> Tensor:
        """SDPA cannot cap its scores, so this takes a few queries at a time and recomputes them going backward."""
        factor = (query.shape[-1] ** -0.5 if scale is None else scale) / softcap

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            scores = torch.tanh(torch.einsum("qhd,khd->hqk", query, key).float() * factor) * softcap
            scores = scores.masked_fill(_hidden(len(query), len(key), window, query.device), -torch.inf)
            return torch.einsum("hqk,khd->qhd", F.dropout(scores.softmax(-1), dropout).to(value.dtype), value)

        outputs, end = [], len(key) - len(query)
        for queries in query.split(QUERY_BLOCK):
            start = max(0, end - window + 1) if window else 0
            end += len(queries)
            outputs.append(checkpoint(attend, queries, key[start:end], value[start:end], use_reentrant=False))
        return torch.cat(outputs)


def _hidden(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys]: true where a query may not look. The queries are the last of the keys."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (distance < 0) | (distance >= (window or keys))

"""A batch of unfinished samples, which rows join and leave between forward passes.

The model computes no padding and keeps no keys: it is given positions, as in training, and `kept_keys` attends.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from alignment.models import attention_kernels, recurrent
from alignment.models.attention import SegmentAttention
from alignment.models.attention_interface import ByToken, Unserved, answered_by
from alignment.models.kept_keys import KeptKeys, Pass, Prefill, Shelf, Step, sent
from alignment.models.layout import Layout, build_layout
from alignment.models.route import route_of
from alignment.planning.online import LOGIT_BYTES, prefill_tokens

_PREFILL_KEYS = 2**17  # That the attention of one pass over prompts gathers.


@dataclass(frozen=True)
class Group:
    """Rows that begin with one prompt."""

    prompt: tuple[int, ...]
    rows: int
    limit: int  # The most tokens that any of them will draw.
    shared: int = 0  # The length of the prefix that is kept once. In one batch all groups have one, or none has.


@dataclass
class _Row:
    prefix: tuple[Any, ...]  # Its name, and its length.
    length: int  # Of the row's own part, now and at most.
    most: int


class LiveBatch:
    """`pads`: whether a model with recurrent layers may read prompts of unequal length in one pass."""

    def __init__(self, model: PreTrainedModel, longest: int, pads: bool = False) -> None:
        self.model, self.pads, self.kept = model, pads, KeptKeys(longest)
        self.device, self.is_recurrent = model.device, bool(recurrent.mixers(model))
        self.on_gpu = attention_kernels.gpu_capability(self.device) is not None
        self.rows: list[_Row] = []
        self.prefixes: list[tuple[Any, ...]] = []
        self.states: _States | None = None
        self._names, self._mask_width, self.row_bytes = itertools.count(), 0, 0
        try:  # One token shows what the model keeps.
            logits = self.add([Group((0,), 1, 1)])
        except ByToken:  # Its masks have an overlay for images, which reaches as far as the mask that it is given.
            self.keep([])
            self._mask_width = longest
            logits = self.add([Group((0,), 1, 1)])
        states = self.states.tensors() if self.states else list[Any]()
        self.row_bytes = LOGIT_BYTES * logits.shape[-1] + sum(table[name].nbytes for table, name in states)
        self.keep([])

    def shelves(self, groups: Sequence[Group]) -> tuple[Shelf, Shelf]:
        """What the cache must have room for, until every row has ended, if these were to join."""
        widths = [row.most for row in self.rows] + [len(each.prompt) - each.shared + each.limit for each in groups]
        prefixes = {*self.prefixes, *(_prefix(each, (None, n)) for n, each in enumerate(groups) if each.shared)}
        own = Shelf(len(self.rows) + sum(each.rows for each in groups), max(widths, default=0))
        return own, Shelf(len(prefixes), max((length for _, length in prefixes), default=0))

    def size(self, own: Shelf, prefixes: Shelf) -> int:
        """In bytes."""
        return self.kept.size(own, prefixes) + own.rows * self.row_bytes

    def add(self, groups: Sequence[Group], room: float = 0) -> Tensor:
        """Their rows come last. Returns those rows' logits. The cache only ever grows while that fits in `room`."""
        needed = self.shelves(groups)
        grown = needed[0].covering(self.kept.own), needed[1].covering(self.kept.prefixes)
        self.kept.resize(*grown if self.size(*grown) <= room else needed)
        return torch.cat([self._prefill(each) for each in self._passes(groups)])

    def keep(self, rows: Sequence[int]) -> list[int]:
        """Drops all other rows. Returns these in their new order."""
        order = closing_gaps(rows)
        self.rows = [self.rows[row] for row in order]
        self.kept.move("own", order, max((row.length for row in self.rows), default=0))
        used = {row.prefix for row in self.rows}
        places = closing_gaps([place for place, prefix in enumerate(self.prefixes) if prefix in used])
        self.prefixes = [self.prefixes[place] for place in places]
        self.kept.move("prefixes", places, self.kept.prefixes.tokens)
        if not order:
            self.states = None
        elif self.states:
            self.states.reorder_cache(sent(order, self.device))
        return order

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Gives each row one more token, and returns the logits of the next."""
        places = {prefix: place for place, prefix in enumerate(self.prefixes)}
        lengths, prefix_of = [row.length for row in self.rows], [places.get(row.prefix, 0) for row in self.rows]
        step = Step(self.kept, lengths, prefix_of, [length for _, length in self.prefixes])
        inputs = np.array([tokens, [row.prefix[1] + row.length for row in self.rows]])
        for row in self.rows:
            row.length += 1
        return self._forward(step, inputs[:, :, None], self.states)[:, -1]

    def _passes(self, groups: Sequence[Group]) -> Iterator[list[Group]]:
        """Each pass computes the prompts' common opening anew, so it takes enough of them to be worth that."""
        opening = len(os.path.commonprefix([group.prompt for group in groups])) * (not self.is_recurrent)
        most, own, tokens, keys = max(prefill_tokens(self.on_gpu), 5 * opening), list[Group](), opening, 0
        for group in groups:
            length = len(group.prompt)
            width = max(length, len(own[0].prompt)) if own and self.is_recurrent else length
            pads = own and self.is_recurrent and length != len(own[0].prompt)
            if own and (tokens + width - opening > most or keys + width > _PREFILL_KEYS or (pads and not self.pads)):
                yield own
                own, tokens, keys, width = [], opening, 0, length
            own, tokens, keys = [*own, group], tokens + width - opening, keys + width
        yield own

    def _prefill(self, groups: list[Group]) -> Tensor:
        ids, mask = left_padded([group.prompt for group in groups])
        layout = _whole_rows(ids, mask) if self.is_recurrent else build_layout(ids, mask)
        assert layout is not None
        own, prefixes = {}, {}
        for group, tokens in zip(groups, layout.gather, strict=True):
            tokens, prefix = tokens[-len(group.prompt) :], _prefix(group, next(self._names))
            if group.shared and prefix not in self.prefixes:
                prefixes[len(self.prefixes)] = tokens[: group.shared]
                self.prefixes.append(prefix)
            for _ in range(group.rows):
                own[len(self.rows)] = rest = tokens[group.shared :]
                self.rows.append(_Row(prefix, len(rest), len(rest) + group.limit))
        kernel = getattr(route_of(self.model), "attention", None)
        prefill = Prefill(self.kept, SegmentAttention(layout, self.device, kernel=kernel), own, prefixes)
        inputs, counts = np.stack([layout.tokens, layout.positions]), [group.rows for group in groups]
        if not self.is_recurrent:
            last, places = np.unique(layout.gather[:, -1], return_inverse=True)
            logits = self._forward(prefill, inputs[:, None], keep=sent(last, self.device))[0]
            # Some models give the logits of every token, whatever they are asked.
            return logits[sent((places if len(logits) == len(last) else last[places]).repeat(counts), logits.device)]
        states, rows = _States(config=self.model.config), np.arange(len(groups)).repeat(counts)
        logits = self._forward(prefill, inputs.reshape(2, *ids.shape), states, mask)[:, -1]
        states.reorder_cache(sent(rows, self.device))
        self.states = self.states.joined(states) if self.states else states
        return logits[sent(rows, logits.device)]

    def _forward(
        self,
        attention: Pass,
        inputs: np.ndarray,
        states: "_States | None" = None,
        mask: np.ndarray | None = None,
        keep: Tensor | int = 1,
    ) -> Tensor:
        """`inputs`: ids and positions."""
        ids, positions = sent(inputs, self.device)
        # Given a mask, transformers does not look for packed rows, and its mask functions stay functions of positions.
        mask = np.ones((len(ids), max(ids.shape[1], self._mask_width)), bool) if mask is None else mask.astype(bool)
        attended = sent(mask, self.device)
        cache = {"use_cache": False} if states is None else {"use_cache": True, "cache": states}
        with answered_by(attention):
            output = self.model(
                input_ids=ids, position_ids=positions, attention_mask=attended, logits_to_keep=keep, **cache
            )
        if attention.calls != len(self.kept.layers) or not (attention.calls or self.is_recurrent):
            raise Unserved("its layers do not all attend through transformers' attention interface in every pass")
        return output.logits


class _States(DynamicCache):
    """Of recurrent and convolutional layers. Keys and values pass through it."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def tensors(self) -> list[tuple[dict[int, Any], int]]:
        layers = [layer for layer in self.layers if isinstance(layer, LinearAttentionCacheLayerMixin)]
        tables = [table for layer in layers for table in (layer.conv_states, layer.recurrent_states)]
        return [(table, name) for table in tables for name, state in table.items() if state is not None]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for table, name in self.tensors():
            table[name] = table[name].index_select(0, beam_idx.to(table[name].device))

    def joined(self, other: "_States") -> "_States":
        for (table, name), (new, _) in zip(self.tensors(), other.tensors(), strict=True):
            table[name] = torch.cat([table[name], new.pop(name)])
        return self


def _prefix(group: Group, name: Any) -> tuple[Any, int]:
    """A whole prompt serves its group alone. Less than that is the opening, which all prompts have."""
    return name if group.shared == len(group.prompt) else "opening", group.shared


def _whole_rows(ids: np.ndarray, mask: np.ndarray) -> Layout:
    """Nothing is shared or left out. A row's padding is a document of its own."""
    lengths = [int(count) for real in mask.sum(1) for count in (mask.shape[1] - real, real) if count]
    index, positions = np.arange(ids.size), (mask.cumsum(1) - 1).clip(0).ravel()
    return Layout(ids.ravel(), positions, index.reshape(ids.shape), lengths, lengths, index)


def left_padded(prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Ids and mask. A row is padded with its own first word, since a repetition penalty does not heed the mask."""
    width = max(map(len, prompts))
    firsts = (next((token for token in prompt if token >= 0), 0) for prompt in prompts)  # An image's code is negative.
    ids = [[first] * (width - len(prompt)) + list(prompt) for first, prompt in zip(firsts, prompts, strict=True)]
    return np.array(ids), np.array([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])


def closing_gaps(rows: Sequence[int]) -> list[int]:
    """These rows in the order that moves the fewest: the last ones take the places of those that have left."""
    staying, movers = set(rows), iter([row for row in rows if row >= len(rows)])
    return [place if place in staying else next(movers) for place in range(len(rows))]

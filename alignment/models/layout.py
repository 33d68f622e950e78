"""Lays a padded or packed batch out as one row of tokens, with no padding and each common prefix once."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    """A trie over the batch's documents, flattened.

    Each segment is the part of one document that no earlier one holds. Segments follow each other in `tokens`.
    A segment's queries are its own tokens, and its keys are its whole document, which ends with those tokens.
    """

    tokens: np.ndarray  # [computed]
    positions: np.ndarray  # [computed], each token's place in its own document
    gather: np.ndarray  # [batch, length], each slot's index in `tokens`; 0 for padding
    query_lengths: list[int]  # per segment
    key_lengths: list[int]  # per segment
    key_index: np.ndarray  # [sum(key_lengths)], each key's index in `tokens`

    @property
    def paths(self) -> list[np.ndarray]:
        """Each segment's keys."""
        return np.split(self.key_index, np.cumsum(self.key_lengths[:-1], dtype=int))


def build_layout(
    input_ids: np.ndarray, attention_mask: np.ndarray | None = None, position_ids: np.ndarray | None = None
) -> Layout | None:
    """All three arrays are [batch, length]. None when a row's mask has a hole, which has no unpadded equivalent."""
    documents = []
    for row in range(len(input_ids)):
        spans = _spans(row, input_ids.shape[1], attention_mask, position_ids)
        if spans is None:
            return None
        for start, end in spans:
            positions = np.arange(end - start) if position_ids is None else position_ids[row, start:end]
            # Two tokens have the same hidden state when they and all before them agree in id and position.
            documents.append((np.stack([input_ids[row, start:end], positions], 1).astype(np.int64), row, start))
    if not documents:
        return None

    # In sorted order, no earlier document shares more with a document than the one just before it.
    documents.sort(key=lambda document: document[0].tobytes())
    gather = np.zeros(input_ids.shape, dtype=np.int64)
    previous, path = np.empty((0, 2), dtype=np.int64), np.empty(0, dtype=np.int64)
    own, paths, computed = [], [], 0
    for codes, row, start in documents:
        shared = _common_length(previous, codes)
        path = np.concatenate([path[:shared], np.arange(computed, computed + len(codes) - shared)])
        gather[row, start : start + len(codes)] = path
        if shared < len(codes):
            own.append(codes[shared:])
            paths.append(path)
            computed += len(codes) - shared
        previous = codes
    flat = np.concatenate(own)
    return Layout(
        tokens=flat[:, 0].copy(),
        positions=flat[:, 1].copy(),
        gather=gather,
        query_lengths=[len(codes) for codes in own],
        key_lengths=[len(path) for path in paths],
        key_index=np.concatenate(paths),
    )


def _spans(
    row: int, length: int, attention_mask: np.ndarray | None, position_ids: np.ndarray | None
) -> list[tuple[int, int]] | None:
    if attention_mask is not None:
        attended = np.flatnonzero(attention_mask[row])
        if len(attended) == 0:
            return []
        start, end = int(attended[0]), int(attended[-1]) + 1
        return [(start, end)] if end - start == len(attended) else None
    if position_ids is None:
        return [(0, length)]
    # As in transformers: without a mask, a document begins wherever the positions do not go up by one.
    edges = [0, *(np.flatnonzero(np.diff(position_ids[row]) != 1) + 1).tolist(), length]
    return list(zip(edges, edges[1:], strict=False))


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero((first[:length] != second[:length]).any(1))
    return int(differences[0]) if len(differences) else length

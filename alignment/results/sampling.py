"""Sampled replies, each decided by its own seed and not by the batch that it falls in.

Two models that are given the same seeds draw the same random numbers, so their replies differ only where they do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from alignment.data.tokenizer import Chat

# Tokens in the key-value cache at once, and rows, whose logits span the vocabulary.
BATCH_TOKENS, BATCH_ROWS = 8192, 128


@dataclass(frozen=True)
class Reply:
    ids: tuple[int, ...]  # With the terminator, if it stopped.
    text: str
    stopped: bool

    @property
    def length(self) -> int:
        return len(self.ids) - self.stopped


class _Draw(LogitsProcessor):
    """Leaves one token possible: the one at which the cumulative probability passes the row's next number."""

    def __init__(self, seeds: list[Sequence[int]], temperature: float) -> None:
        self.streams, self.temperature = [np.random.RandomState(list(seed)) for seed in seeds], temperature

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        cumulative = (scores / self.temperature).softmax(-1).cumsum(-1)
        numbers = cumulative.new_tensor([[stream.random_sample()] for stream in self.streams])
        drawn = torch.searchsorted(cumulative, numbers * cumulative[:, -1:]).clamp(max=scores.shape[1] - 1)
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn, 0.0)


def sample(
    model: Any,
    chat: Chat,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    limits: Sequence[int],
    temperature: float,
) -> list[Reply]:
    """From the model's whole distribution, whatever its own generation settings say. `limits` are in new tokens."""
    replies: dict[int, Reply] = {}
    own_settings = model.generation_config
    pad = chat.tokenizer.pad_token_id
    try:
        model.generation_config = GenerationConfig(use_cache=True, eos_token_id=chat.stop_ids, pad_token_id=pad)
        with tqdm(total=len(prompts), desc="Sampling", delay=5, leave=False) as bar:
            for batch in _batches([len(prompt) for prompt in prompts], limits):
                width = max(len(prompts[index]) for index in batch)
                gaps = [width - len(prompts[index]) for index in batch]
                ids = [[pad] * gap + list(prompts[index]) for gap, index in zip(gaps, batch, strict=True)]
                output = model.generate(
                    input_ids=torch.tensor(ids, device=model.device),
                    attention_mask=torch.tensor([[0] * gap + [1] * (width - gap) for gap in gaps], device=model.device),
                    max_new_tokens=limits[batch[0]],
                    logits_processor=LogitsProcessorList([_Draw([seeds[index] for index in batch], temperature)]),
                )
                for index, row in zip(batch, output[:, width:].tolist(), strict=True):
                    replies[index] = _reply(chat, prompts[index], row)
                bar.update(len(batch))
    finally:
        model.generation_config = own_settings
    return [replies[index] for index in range(len(prompts))]


def _batches(lengths: list[int], limits: Sequence[int]) -> list[list[int]]:
    """Longest first. Rows of a batch have one limit, so that none runs past the model's last position."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: (limits[index], -lengths[index])):
        first = batches[-1][0] if batches else index
        room = min(BATCH_ROWS, BATCH_TOKENS // (lengths[first] + limits[first]))
        if batches and limits[index] == limits[first] and len(batches[-1]) < room:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _reply(chat: Chat, prompt: Sequence[int], row: list[int]) -> Reply:
    end = next((place for place, token in enumerate(row) if token in chat.stop_ids), None)
    words = row[:end]
    text = chat.tokenizer.decode(words, skip_special_tokens=True)
    if chat.raw:
        # Some tokenizers drop the space that opens a text, and a continuation needs it.
        opening, whole = (chat.tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, [*prompt, *words]))
        text = whole[len(opening) :] if whole.startswith(opening) else text
    return Reply(tuple(row if end is None else row[: end + 1]), text, end is not None)

"""Replies to many prompts, as text.

Two models that are given the same seeds draw the same random numbers, so their replies differ only where they do.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from alignment.data.image_marks import without_codes
from alignment.data.tokenizer import Chat
from alignment.models.held_weights import weights_held
from alignment.models.sampling import Sampling, Watch, Wish, sample_sharing
from alignment.planning.host import GIB
from alignment.planning.online import cache_room

BATCH_TOKENS = 8192  # For programs that batch their own wishes. Sampling here goes by bytes.
_LEAST_ROOM = 2**20


@dataclass(frozen=True)
class Reply:
    ids: tuple[int, ...]  # With the terminator, if it stopped.
    text: str
    stopped: bool

    @property
    def length(self) -> int:
        return len(self.ids) - self.stopped


def sample(model: Any, chat: Chat, wishes: Sequence[Wish], temperature: float) -> list[Reply]:
    """From the model's whole distribution, whatever its own generation settings say."""
    return sample_with(model, chat, wishes, Sampling(chat.stop_ids, temperature))


def sample_with(model: Any, chat: Chat, wishes: Sequence[Wish], sampling: Sampling) -> list[Reply]:
    replies: dict[int, Reply] = {}
    with tqdm(total=len(wishes), desc="Sampling", delay=20, leave=False) as bar:

        def keep(index: int, ids: list[int], over: bool) -> bool:
            if over:
                text = chat.reply_text(without_codes(wishes[index].prompt), ids)
                replies[index] = Reply(tuple(ids), text, stopped=ids[-1] in chat.stop_ids)
                bar.update()
            return over

        sample_watched(model, wishes, sampling, keep)
    return [replies[index] for index in range(len(wishes))]


def sample_watched(model: Any, wishes: Sequence[Wish], sampling: Sampling, watch: Watch, room: float = 0) -> None:
    """`watch` must say when a sample is over. Running out of memory halves the room, and loses only unfinished ones.

    `room`: bytes for the cache, by default as many as an online stage takes.
    """
    gib = torch.cuda.get_device_properties(model.device).total_memory / GIB if model.device.type == "cuda" else 0
    room, left = room or cache_room(model.device.type, gib), set(range(len(wishes)))

    def told(asked: list[int], row: int, ids: list[int], over: bool) -> bool:
        if over := watch(asked[row], ids, over):
            left.remove(asked[row])
        return over

    with weights_held(model, max((wish.limit for wish in wishes), default=0)):
        while asked := sorted(left):
            try:
                sample_sharing(model, [wishes[n] for n in asked], sampling, functools.partial(told, asked), room)
            except torch.OutOfMemoryError:
                if room < _LEAST_ROOM:
                    raise
                room /= 2

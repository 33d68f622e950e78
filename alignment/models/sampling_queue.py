"""Decides what samples share in the cache, and when those that wait join the batch."""

import bisect
import collections
import dataclasses
import os
import statistics
from collections.abc import Sequence

from alignment.models.live_batch import Group, LiveBatch
from alignment.planning.online import MOST_ROWS

_WAVE = 8  # Joining takes a forward pass, so it waits until the batch can grow by one part in this many.
_WORTH_SHARING = 64  # Tokens of an opening.


class Queue:
    """Longest first: rows then need ever less room, and the last ones to join are the soonest done."""

    def __init__(self, batch: LiveBatch, asked: Sequence[tuple[tuple[int, ...], int]], room: float) -> None:
        """`asked`: each sample's prompt and limit."""
        self.batch, self.room = batch, room
        by_prompt = collections.defaultdict(list)
        for index, (prompt, _) in enumerate(asked):
            by_prompt[prompt].append(index)
        # A prefix is read for as many rows as the largest group has, so a prompt that is asked twice is two groups.
        size = statistics.median_low(map(len, by_prompt.values()))
        members = [each[start : start + size] for each in by_prompt.values() for start in range(0, len(each), size)]
        groups = [Group(asked[each[0]][0], len(each), max(asked[index][1] for index in each)) for each in members]
        # A GPU waits on the launch of each kernel, so it copies prompts while there is room: one kernel then attends.
        if not (batch.on_gpu and batch.size(*batch.shelves(groups)) <= room):
            opening = len(os.path.commonprefix([prompt[:-1] for prompt in by_prompt]))
            opening *= opening >= _WORTH_SHARING and len(groups) > 1
            groups = [dataclasses.replace(each, shared=len(each.prompt) if size > 1 else opening) for each in groups]
        order = sorted(
            range(len(groups)), key=lambda n: (-groups[n].limit - len(groups[n].prompt), -len(groups[n].prompt))
        )
        self.groups, self.members = [groups[n] for n in order], [members[n] for n in order]

    def __bool__(self) -> bool:
        return bool(self.groups)

    def admit(self) -> tuple[list[Group], list[int]]:
        """The groups that join now, and the samples that are their rows."""
        batch, most = self.batch, MOST_ROWS[self.batch.on_gpu]

        def is_too_many(count: int) -> bool:
            own, prefixes = batch.shelves(self.groups[:count])
            return own.rows > most or batch.size(own, prefixes) > self.room

        if not self.groups:
            return [], []
        least = min(len(self.groups), max(1, len(batch.rows) // _WAVE // self.groups[0].rows))
        if batch.rows and is_too_many(least):
            return [], []
        count = least + bisect.bisect(range(least + 1, min(most, len(self.groups)) + 1), False, key=is_too_many)
        joining = self.groups[:count], [index for each in self.members[:count] for index in each]
        del self.groups[:count], self.members[:count]
        return joining

"""The rows and prompts that a model is evaluated on."""

import bisect
import itertools
import operator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from alignment.data.image_marks import codes_in, is_code, marks_in, readable, without_codes
from alignment.data.prepare import Prepared
from alignment.data.tokenizer import Chat
from alignment.data.validation_rows import verdict_rows
from alignment.judging.prompts import Pictures, Prompt
from alignment.models.scoring import Answer
from alignment.recipe.schema import Recipe
from alignment.recipe.weights_identity import digest
from alignment.results.behaviour import Target
from alignment.results.label_metrics import Labelled, prompt_ids
from alignment.runs import Run
from alignment.specs import STAGES, Rows

Ids = tuple[int, ...]
_OPENING_TOKENS = 8  # Of plain text, which has no prompt, for the model to continue.
_SHORTEST_LIMIT, _LONGEST_LIMIT = 64, 512


@dataclass
class HeldOut:
    rows: int
    labelled: Labelled | None  # None in an online stage, whose rows are prompts alone.
    prompts: list[Prompt]  # Those to be answered.
    target: Target | None
    digest: str
    notes: list[str] = field(default_factory=list)
    pictures: Pictures | None = None  # None for data without images.

    def reply_limit(self, recipe: Recipe) -> int:
        if recipe.eval.max_new_tokens or self.target is None:
            return recipe.eval.max_new_tokens or recipe.online.max_new_tokens
        return int(np.clip(2 * self.target.long, _SHORTEST_LIMIT, _LONGEST_LIMIT))


class StoredPrompts:
    """The held-out prompts that the data kept as turns: none of plain text or of an older run, and a few thousand."""

    def __init__(self, stage: str, chat: Chat, data: Prepared) -> None:
        self._whole = STAGES[stage].rows == Rows.CONVERSATIONS
        prompts = (Prompt.of(row, chat.raw, data.images) for row in data.held_prompts() or [])
        self._by_ids = {prompt.ids: prompt for prompt in prompts}
        self._sorted = sorted(self._by_ids)

    def of(self, answer: Answer) -> Prompt | None:
        """An SFT row does not say where its prompt ends, since it may be trained on from its first token."""
        if not self._whole:
            return self._by_ids.get(prompt_ids(answer))
        ids = tuple(answer.ids[:-1].tolist())
        while place := bisect.bisect_right(self._sorted, ids):
            nearest = self._sorted[place - 1]
            ids = ids[: sum(itertools.takewhile(bool, map(operator.eq, ids, nearest)))]
            if ids == nearest:
                return self._by_ids[nearest]
        return None

    def topic(self, answer: Answer) -> Ids | str:
        """What the answers to one prompt have in common."""
        if prompt := self.of(answer):
            return prompt.ids
        unknown = self._whole and (self._by_ids or len(prompt_ids(answer)) <= 1)
        return answer.key if unknown else prompt_ids(answer)

    def hash_of(self, answer: Answer) -> str:
        prompt = self.of(answer)
        return prompt_hash(prompt.turns if prompt else self.topic(answer))


def prompt_hash(prompt: object) -> str:
    """By which two evaluations find the same prompt. That of turns is the same under any template and tokenizer."""
    if isinstance(prompt, list) and (marks := [mark for turn in prompt for mark in marks_in(turn["content"])]):
        # A mark has the size to which images.max_side has shrunk its image.
        prompt = [[turn | {"content": readable(turn["content"])} for turn in prompt], [mark.code for mark in marks]]
    return digest(prompt)[:12]


def hold_out_own(run: Run, recipe: Recipe, chat: Chat, data: Prepared, model: Path | None = None) -> HeldOut:
    """Of the run's own `data`, less any rows that had a part in choosing `model`, which is by default the run's."""
    usable = verdict_rows(run, data, model)
    held = hold_out(recipe, chat, data, usable)
    if usable is not None and not usable.all():
        held.notes.append(
            f"{(~usable).sum():,} of the {len(usable):,} held-out rows are left out, since validation on them had a "
            "part in choosing this model."
        )
    return held


def hold_out(recipe: Recipe, chat: Chat, data: Prepared, usable: np.ndarray | None = None) -> HeldOut:
    """A seeded sample of `data.eval`, or of its rows that `usable` marks."""
    return replace(_hold_out(recipe, chat, data, usable), pictures=data.images)


def _hold_out(recipe: Recipe, chat: Chat, data: Prepared, usable: np.ndarray | None) -> HeldOut:
    settings, generator = recipe.eval, np.random.RandomState(recipe.train.seed)
    order = generator.permutation(len(data.eval))
    rows = [data.eval[int(index)] for index in (order if usable is None else order[usable[order]])[: settings.rows]]
    wanted = max(settings.prompts, settings.samples)
    if recipe.is_online or not rows:
        return HeldOut(len(rows), None, [Prompt.of(row, chat.raw) for row in rows[:wanted]], None, data.digest)
    labelled, stored = Labelled.of(recipe.stage, rows), StoredPrompts(recipe.stage, chat, data)
    labelled.topics = [stored.hash_of(answer) for answer in labelled.answers]
    if recipe.stage_spec.is_scorer or not (settings.samples or settings.judge):
        return HeldOut(len(rows), labelled, [], None, data.digest)

    asked = {index: prompt for index, answer in enumerate(labelled.answers) if (prompt := stored.of(answer))}
    asked = asked or {index: _guessed(each, recipe.stage, chat, data) for index, each in enumerate(labelled.answers)}
    good = [index for index in asked if labelled.good[index]] or list(asked)
    replies = [_first_reply(labelled.answers[index].ids[len(asked[index].ids) :].tolist(), chat) for index in good]
    prompts = list({prompt.ids: prompt for prompt in asked.values()}.values())
    return HeldOut(len(rows), labelled, prompts[:wanted], Target.of(replies, chat.stop_ids), data.digest)


def _guessed(answer: Answer, stage: str, chat: Chat, data: Prepared) -> Prompt:
    """From the ids alone."""
    ids = prompt_ids(answer)
    if plain := STAGES[stage].rows == Rows.CONVERSATIONS and len(ids) <= 1:
        past_images = np.flatnonzero(is_code(answer.ids)).max(initial=0) + 1
        ids = tuple(answer.ids[: max(past_images, min(_OPENING_TOKENS, len(answer.ids) // 2))].tolist())
    text = chat.tokenizer.decode(without_codes(ids), skip_special_tokens=True)
    if data.images is not None:
        marks = {mark.code: mark for mark in data.images.marks()}
        text = "".join(str(marks[code]) for code in codes_in(ids)) + text
    return Prompt(ids, [{"role": "user", "content": text}], raw=chat.raw or plain, pictures=data.images)


def _first_reply(ids: list[int], chat: Chat) -> Ids:
    return tuple(ids[: next((place + 1 for place, token in enumerate(ids) if token in chat.stop_ids), len(ids))])

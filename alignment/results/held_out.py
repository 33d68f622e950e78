"""The rows and prompts that a model is evaluated on."""

import json
from dataclasses import dataclass

import numpy as np

from alignment.data.prepare import Prepared
from alignment.data.tokenizer import Chat
from alignment.judging.prompts import Prompt
from alignment.recipe.schema import Recipe
from alignment.results.behaviour import Target
from alignment.results.fit import Labelled
from alignment.training.trainer import Row

_OPENING_TOKENS = 8  # Of plain text, which has no prompt, for the model to continue.
_SHORTEST_LIMIT, _LONGEST_LIMIT = 32, 512


@dataclass
class HeldOut:
    rows: int
    labelled: Labelled | None  # None in an online stage, whose rows are prompts alone.
    prompts: list[Prompt]  # Those to be answered.
    digest: str

    def target(self, start_log_probs: np.ndarray | None = None) -> Target | None:
        if (held := self.labelled) is None:
            return None
        own = np.flatnonzero(held.good) if held.good.any() else np.arange(len(held.good))
        answers = [_first_answer(held.answers[index].ids, held.answers[index].weights) for index in own]
        surprise = 0 if start_log_probs is None else -start_log_probs[own].sum() / held.lengths[own].sum()
        return Target.of(answers, float(surprise))

    def reply_limit(self, recipe: Recipe) -> int:
        if recipe.eval.max_new_tokens:
            return recipe.eval.max_new_tokens
        target = self.target()
        return (
            int(np.clip(2 * target.long, _SHORTEST_LIMIT, _LONGEST_LIMIT)) if target else recipe.online.max_new_tokens
        )


def _first_answer(ids: np.ndarray, weights: np.ndarray) -> tuple[int, ...]:
    start = int(weights.argmax())
    return tuple(ids[start : start + int(np.append(weights[start:], 0).argmin())].tolist())


def prompt_of(row: Row, chat: Chat) -> Prompt:
    """From a row of prepared prompts, in which turns and columns may be JSON text."""
    turns, columns = (
        json.loads(row[name]) if isinstance(row[name], str) else row[name] for name in ("turns", "columns")
    )
    return Prompt(tuple(row["prompt_ids"]), turns, columns, chat.raw)


def hold_out(recipe: Recipe, chat: Chat, data: Prepared, usable: np.ndarray | None = None) -> HeldOut:
    """A seeded sample of `data.eval`, or of its rows that `usable` marks."""
    settings, generator = recipe.eval, np.random.RandomState(recipe.train.seed)
    order = generator.permutation(len(data.eval))
    rows = [data.eval[int(index)] for index in (order if usable is None else order[usable[order]])[: settings.rows]]
    labelled = Labelled.of(recipe.stage, rows) if rows and not recipe.is_online else None
    prompts: list[Prompt] = []
    if rows and recipe.stage != "reward" and (settings.samples or settings.judge or recipe.is_online):
        prompts = _prompts(chat, data, labelled) if labelled else [prompt_of(row, chat) for row in rows]
    return HeldOut(len(rows), labelled, prompts[: max(settings.prompts, settings.samples)], data.digest)


def _prompts(chat: Chat, data: Prepared, labelled: Labelled) -> list[Prompt]:
    """Those of the scored rows, with their turns where the data kept them."""
    stored = {tuple(row["prompt_ids"]): prompt_of(row, chat) for row in data.held_prompts() or []}
    sizes = sorted({len(ids) for ids in stored})
    prompts: dict[tuple[int, ...], Prompt] = {}
    for ids, answer in zip(labelled.prompts, labelled.answers, strict=True):
        plain = labelled.stage == "sft" and len(ids) <= 1
        if plain:
            # A conversation that is trained on every token still opens with its prompt.
            openings = (tuple(answer.ids[:size].tolist()) for size in sizes)
            opening = tuple(answer.ids[: max(1, min(_OPENING_TOKENS, len(answer.ids) // 2))].tolist())
            ids = next((each for each in openings if each in stored), opening)
        if ids not in prompts:
            turns = [{"role": "user", "content": chat.tokenizer.decode(list(ids), skip_special_tokens=True)}]
            prompts[ids] = stored.get(ids) or Prompt(ids, turns, raw=chat.raw or plain)
    return list(prompts.values())

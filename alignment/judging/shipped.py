"""The rewards that go by short names. Each is an ordinary reward function."""

import functools
import re

from alignment.data.reasoning import SPELLINGS
from alignment.judging.final_answers import Value, final_answer, marks, same

_CLOSING = re.compile(r"(?:[\s.!$*`]|\\[)\]]|</answer>)*", re.IGNORECASE)


@functools.lru_cache(maxsize=1024)
def gold_value(gold: str | None, question: str) -> Value | None:
    """What a reply is held to. In a worked solution, that is its last marked answer."""
    found = marks(gold or "")
    return found[-1].value if found else final_answer(gold or "", question)


def answer_reward(
    prompts: list[str], completion_answer: list[str], completion_stopped: list[bool], gold_answer: list[str | None]
) -> list[float | None]:
    """1 for the gold answer, 0 for any other or none, and None for a row that has no gold answer to check."""
    scores: list[float | None] = []
    for question, answer, stopped, gold in zip(
        prompts, completion_answer, completion_stopped, gold_answer, strict=True
    ):
        right, given = gold_value(gold, question), final_answer(answer, question, stopped)
        scores.append(None if right is None else float(given is not None and same(given, right)))
    return scores


def format_reward(completion_answer: list[str], completion_stopped: list[bool]) -> list[float]:
    """1 for a reply that marks one final answer, and ends there."""
    return [
        float(stopped and len(found := marks(answer)) == 1 and bool(_CLOSING.fullmatch(answer[found[0].end :])))
        for answer, stopped in zip(completion_answer, completion_stopped, strict=True)
    ]


def think_format_reward(
    completion_reasoning: list[str], completion_answer: list[str], completion_stopped: list[bool]
) -> list[float]:
    """1 for a reply that reasons in one block, closes it, answers, and ends."""
    tags = [tag for each in SPELLINGS for tag in (each.opening, each.closing)]
    return [
        float(stopped and bool(reasoning and answer) and not any(tag in reasoning + answer for tag in tags))
        for reasoning, answer, stopped in zip(completion_reasoning, completion_answer, completion_stopped, strict=True)
    ]

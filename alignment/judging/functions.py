"""A Python function as a scorer: the user's own, one that was written for TRL, or a shipped one."""

import asyncio
import copy
import functools
import inspect
import math
import re
import sysconfig
import threading
import traceback
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import Any

from alignment.data import gold
from alignment.data.columns import normal
from alignment.data.image_marks import Mark, split
from alignment.data.reasoning import REASONING, reasoning_and_answer
from alignment.data.records import Turn
from alignment.errors import UserError
from alignment.judging.prompts import Prompt
from alignment.judging.replies import Completion
from alignment.judging.text_or_turns import WantsTurns, Witness
from alignment.recipe.rewards import SHIPPED
from alignment.user_code import import_source

_SHIPPED_MODULE = SHIPPED["answer"].partition(":")[0]
_ROWS_WITH_IMAGES = 16  # In one call, so that few images are in memory.
_NOT_THE_USERS = (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib")), "<")


def find_function(spec: str, key: str) -> Callable[..., Any]:
    if spec.endswith(".py"):
        raise UserError(f"{key}={spec} names no function. Write {spec}:FUNCTION.")
    source, _, name = SHIPPED.get(spec, spec).rpartition(":")
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise UserError(f"There is no file '{source}' for {key}. Check the path.")
    try:
        module = import_source(source)
    except Exception as error:  # The user's code can raise anything.
        raise UserError(f"Cannot import {key}={spec}: {_described(error)}. Mend it.") from None
    if not callable(function := getattr(module, name, None)):
        own = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"'{source}' has no function '{name}'. It has: {', '.join(own) or 'none'}.")
    return function


def _described(error: BaseException) -> str:
    """On one line, with the last place in the user's own code that it passed, or else the place that raised it."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__]
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    said, place = " ".join(str(error).split()).rstrip("."), ""
    if isinstance(error, SyntaxError) and not own:
        said, place = error.msg, f" at {error.filename}, line {error.lineno}"
    elif frames and (own or not isinstance(error, ModuleNotFoundError)):
        frame = (own or frames)[-1]
        place = f" at {frame.filename}, line {frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
    return f"{type(error).__name__}{place}{': ' if said else ''}{said}"


class FunctionScorer:
    """Calls the function with a list for each argument that it takes. docs/rewards.md lists them."""

    def __init__(self, spec: str, key: str) -> None:
        self.name, self.function = f"{key}={spec}", find_function(spec, key)
        self.state: Any = None  # The trainer's.
        self.known_columns: Collection[str] = ()  # Of all the data. The rows of one call may lack some.
        self.logged: list[tuple[str, float]] = []  # What the function has given to `log_metric`.
        self._taken = inspect.signature(self.function).parameters
        hints = " ".join(
            str(self._taken[name].annotation) for name in ("prompts", "completions") if name in self._taken
        )
        self._witness = Witness()
        self._witness.wants_turns = bool(re.search(r"(?i)(list|sequence)\[(typing\.)?(list|sequence)\b", hints))
        self._witness.wants_turns &= not re.search(r"\[str[\] ]|Union\[str|\| str\]", hints)

    def check_arguments(self) -> None:
        """Refuses a function that needs what none of the `known_columns` gives."""
        self._arguments([], [])

    @property
    def blindness(self) -> str | None:
        """Once it has scored: why its scores may owe nothing to the images. A shipped one has the gold answer."""
        has_looked = self._witness.wants_turns or self._witness.read_images
        return None if has_looked or self._is_shipped else "never read its argument `images`"

    @property
    def _is_shipped(self) -> bool:
        return getattr(self.function, "__module__", None) == _SHIPPED_MODULE

    def score(self, prompts: list[Prompt], replies: list[str]) -> list[float]:
        """NaN where the function says None."""
        sees = any(prompt.pictures is not None for prompt in prompts)
        size = _ROWS_WITH_IMAGES if sees else max(1, len(prompts))
        calls = (slice(start, start + size) for start in range(0, len(prompts), size))
        return [score for rows in calls for score in self._call(prompts[rows], replies[rows], sees)]

    def _call(self, prompts: list[Prompt], replies: list[str], sees: bool) -> list[float]:
        completions, had_turns = list(map(Completion.of, replies)), self._witness.wants_turns
        arguments, failure = self._arguments(prompts, completions, sees), None
        try:
            returned = self.function(**arguments)
            if inspect.isawaitable(returned):
                returned = asyncio.run_coroutine_threadsafe(_awaited(returned), _event_loop()).result()
            if inspect.isgenerator(returned) or isinstance(returned, map):
                returned = list(returned)
        except (Exception, WantsTurns) as error:
            failure = _described(error)
        if self._witness.wants_turns and not had_turns:
            return self._call(prompts, replies, sees)
        if failure:
            raise UserError(f"{self.name} raised {failure}. Mend it, and run again.")
        return self._numbers(returned, len(replies))

    def _numbers(self, returned: Any, count: int) -> list[float]:
        try:
            values = [] if isinstance(returned, dict | set) else list(returned)
            sound = all(each is None or (not isinstance(each, str) and math.isfinite(each)) for each in values)
        except (TypeError, ValueError, OverflowError):
            sound = False
        if not sound or len(values) != count:
            raise UserError(
                f"{self.name} must return one finite number for each of its {count} completions, or None where it "
                f"does not apply, and returned {returned!r:.120}."
            )
        return [math.nan if each is None else float(each) for each in values]

    def _arguments(self, prompts: list[Prompt], completions: list[Completion], sees: bool = False) -> dict[str, Any]:
        """`sees`: the data has images, even if these rows have none."""
        if "completion_tool_calls" in self._taken and any(each.calls_are_unread for each in completions):
            raise UserError(
                f"{self.name} takes completion_tool_calls, and no known response template reads this chat template's "
                "calls. Parse `completions` in the function, or give the tokenizer a response_template."
            )
        names = dict.fromkeys([*(name for prompt in prompts for name in prompt.columns), *self.known_columns])
        has_gold = names.pop(gold.STORED, False) is None or any(prompt.gold for prompt in prompts)
        offered = _parts(completions) | self._of_trainer() | (_gold_parts(prompts) if has_gold else {})
        if self._is_shipped:
            offered = _gold_parts(prompts) | offered
        else:  # A column keeps its name, under any spelling.
            spelt = {normal(name): name for name in names}
            wanted = {name: spelt[normal(name)] for name in self._taken if normal(name) in spelt}
            for name, column in (wanted | dict(zip(names, names, strict=True))).items():
                others = offered[name] if has_gold and name in gold.NAMES else [None] * len(prompts)
                offered[name] = [each.columns.get(column, other) for each, other in zip(prompts, others, strict=True)]
        if sees:
            pictures = [[prompt.picture(mark) for mark in prompt.marks] for prompt in prompts]
            offered["images"] = self._witness.images(pictures)
            offered["image"] = self._witness.images([own[0] if own else None for own in pictures])
        offered["messages"] = [copy.deepcopy(prompt.readable_turns) for prompt in prompts]
        if self._witness.wants_turns and sees:
            offered["prompts"] = list(map(_in_parts, prompts, pictures))
        elif self._witness.wants_turns:
            offered["prompts"] = [copy.deepcopy(prompt.turns) for prompt in prompts]
        if self._witness.wants_turns:
            offered["completions"] = [[_turn(each)] for each in completions]
        else:
            offered["prompts"] = [self._witness.text(prompt.text) for prompt in prompts]
            offered["completions"] = list(map(self._witness.text, completions))
        spelt = {normal(name): name for name in offered}
        for name, each in self._taken.items():
            if name not in offered and normal(name) in spelt:
                offered[name] = offered[spelt[normal(name)]]
            elif name not in offered and each.default is each.empty and not _is_rest(each):
                raise UserError(self._lacking(name, offered))
        if any(each.kind is each.VAR_KEYWORD for each in self._taken.values()):
            return offered
        return {name: offered[name] for name in self._taken if name in offered}

    def _of_trainer(self) -> dict[str, Any]:
        return {
            "trainer_state": self.state or finished_state(),
            "log_metric": lambda name, value: self.logged.append((str(name), float(value))),
            "log_extra": lambda column, values: None,  # TRL's table of completions is not kept.
        }

    def _lacking(self, name: str, offered: dict[str, Any]) -> str:
        cure = f"It can take: {', '.join(offered)}."
        if name in gold.NAMES:
            cure = f"{gold.CURE} {cure}"
        elif not self._taken.keys() & offered.keys():
            cure = "If it makes a reward function, call it in a file of your own, and name the result as FILE.py:NAME."
        return f"{self.name} takes '{name}', which the data does not have. {cure}"


def _is_rest(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)


def _parts(completions: list[Completion]) -> dict[str, list[Any]]:
    return {
        "completion_reasoning": [each.reasoning for each in completions],
        "completion_answer": [each.answer for each in completions],
        "completion_tool_calls": [copy.deepcopy(list(each.tool_calls)) for each in completions],
        "completion_stopped": [each.stopped for each in completions],
        "completion_ids": [list(each.ids) for each in completions],
    }


def _gold_parts(prompts: list[Prompt]) -> dict[str, list[Any]]:
    golds = [prompt.gold for prompt in prompts]
    split = [reasoning_and_answer(turn) if turn else (None, None) for turn in golds]
    return {
        **{name: [answer for _, answer in split] for name in gold.NAMES},
        "gold_reasoning": [reasoning for reasoning, _ in split],
        "gold_tool_calls": [turn and copy.deepcopy(turn.get("tool_calls", [])) for turn in golds],
    }


def _in_parts(prompt: Prompt, pictures: list[Any]) -> list[Turn]:
    """As TRL gives the turns of data with images."""
    left = iter(pictures)

    def part(piece: str | Mark) -> dict[str, Any]:
        return {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image", "image": next(left)}

    return [copy.deepcopy(turn) | {"content": list(map(part, split(turn["content"]) or [""]))} for turn in prompt.turns]


def _turn(completion: Completion) -> Turn:
    """As in TRL, `content` is the whole text, with any reasoning."""
    parts = {REASONING: completion.reasoning, "tool_calls": copy.deepcopy(list(completion.tool_calls))}
    return {"role": "assistant", "content": str(completion), **{key: part for key, part in parts.items() if part}}


def finished_state(steps: int = 1) -> Any:
    """`trainer_state` outside training."""
    from transformers import TrainerState

    return TrainerState(global_step=steps, max_steps=steps)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client stays bound to its loop, and in a thread, since a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop

"""Many questions to an endpoint: several at once, each paid for once, and with a count of those that fail."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from alignment.data.records import Turn
from alignment.judging.completions import Completions, Fault
from alignment.kept import Kept
from alignment.paths import cache_dir
from alignment.recipe.eval_schema import Eval
from alignment.recipe.weights_identity import digest

HOPELESS = 8  # Failures in a row after which nothing more is sent, if the server is at fault or has never answered.
_ALIKE = 8  # Fewer judgments may well agree by chance.


@dataclass(frozen=True)
class Judgment:
    value: float
    text: str


class Asker:
    def __init__(self, settings: Eval, read: Callable[[str], float | None], unread: str, **options: Any) -> None:
        """`read` finds the value in an answer, and `unread` is what a judge did where it finds none.

        `options` go into every request.
        """
        self.settings, self.read, self.unread = settings, read, unread
        self.server = Completions(settings)
        self.name = f"The judge at {self.server.address.host}"
        limit = {"max_tokens": settings.judge_max_tokens} if settings.judge_max_tokens else {}
        self.options = {"model": settings.judge_model, "temperature": 0, **options, **limit}
        self.cache = Kept(cache_dir("judges") / f"{digest([self.server.stored_address, settings.judge_model])}.jsonl")
        self.asked = 0
        self.earlier = 0  # Answers that it gave to the same job before that was resumed.
        self.faults: list[Fault] = []
        self._values: Counter[float] = Counter()
        self._inherited = set(self.cache.known)

    def ask(self, questions: Sequence[list[Turn]]) -> list[Judgment | None]:
        """None where there is no judgment. Raises if that is so for most, and what was answered stays in the cache."""
        keys = [digest(messages) for messages in questions]
        # In order of hash, one prompt's questions do not fail in a row, and timing does not decide when to give up.
        distinct = dict(sorted(zip(keys, questions, strict=True), key=lambda each: each[0]))
        found = {key: judgment for key in distinct if (judgment := self._cached(key))}
        if reused := len(self._inherited & found.keys()):
            self._inherited = set()
            told = f"Reusing {reused:,} of the judge's answers. To ask afresh, delete {self.cache.file}"
            tqdm.write(told, sys.stderr)
        has_images = any(isinstance(turn["content"], list) for turns in distinct.values() for turn in turns)
        stop, pool = threading.Event(), ThreadPoolExecutor(self.settings.judge_concurrency)
        bar = tqdm(desc="Judging", total=len(distinct), initial=len(found), unit="request", leave=False)
        with self.server.client() as client, bar:

            def outcome(key: str) -> Judgment | Fault:
                answer = self.server.complete(client, {**self.options, "messages": distinct[key]}, stop)
                bar.update()
                if (
                    isinstance(answer, Fault) and has_images
                ):  # Servers differ in the status with which they refuse them.
                    return replace(answer, cure=f"{answer.cure} It was sent images, so its model must take them.")
                return answer if isinstance(answer, Fault) else self._judgment(key, answer)

            try:
                sent = {key: pool.submit(outcome, key) for key in distinct if key not in found}
                streak: list[Fault] = []
                for key in distinct:
                    self.asked += 1
                    result = found.get(key) or sent[key].result()
                    if isinstance(result, Judgment):
                        found[key], streak = result, []
                        continue
                    self.faults.append(result)
                    streak = [*streak, result][-HOPELESS:]
                    never = len(self.faults) == self.asked + self.earlier
                    if len(streak) == HOPELESS and (never or all(fault.of_server for fault in streak)):
                        raise self._failure(streak, f"{HOPELESS} requests in a row")
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)  # What is on its way is paid for, so it is waited for and kept.
        if len(self.faults) > (self.asked + self.earlier) / 2:
            raise self._failure(self.faults, f"{self.asked:,} requests")
        self._values.update(judgment.value for judgment in found.values())
        return [found.get(key) for key in keys]

    def notes(self) -> list[str]:
        """For each kind of failure, how often it came, with an example and the cure."""
        kinds = Counter(fault.what for fault in self.faults)
        notes = [f"The judge {_told(self.faults, what, f'{self.asked:,} requests')}" for what, _ in kinds.most_common()]
        if len(self._values) == 1 and (count := self._values.total()) >= _ALIKE:
            notes.append(f"All {count:,} of the judge's answers were the same, so it may not tell replies apart.")
        if "temperature" in self.server.refused:
            notes.append("The judge refuses temperature 0, so it sampled at its own, and may not judge alike twice.")
        return notes

    def _cached(self, key: str) -> Judgment | None:
        text = self.cache.known.get(key)
        value = self.read(text) if isinstance(text, str) else None
        return None if value is None else Judgment(value, str(text))

    def _judgment(self, key: str, text: str) -> Judgment | Fault:
        """An answer that cannot be read is not kept, so that a better model under the same name is asked."""
        if (value := self.read(text)) is None:
            return Fault(self.unread, "Choose a model that follows instructions.", self.server.quoted(text))
        self.cache.add({key: text})
        return Judgment(value, text)

    def _failure(self, faults: list[Fault], whole: str) -> Exception:
        what = Counter(fault.what for fault in faults).most_common(1)[0][0]
        error = next(fault.error for fault in faults if fault.what == what)
        kept = " What it has judged is kept, and will not be asked again." * (len(self.faults) < self.asked)
        return error(f"{self.name} {_told(faults, what, whole)}{kept}")


def _told(faults: list[Fault], what: str, whole: str) -> str:
    alike = [fault for fault in faults if fault.what == what]
    sample = next((fault.sample for fault in alike if fault.sample), alike[0].sample)
    said = "" if sample is None else f' It said, for example: "{sample}".' if sample else " Its answers were empty."
    return f"{what} in {len(alike):,} of {whole}.{said} {alike[0].cure}"

"""Reference log-probabilities: computed once from the starting policy, and kept on disk.

They are taken before the first step, when the policy is the starting model. So no second model is loaded, and no
adapter is switched off.
"""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from alignment.errors import RunFailed, Stopped
from alignment.files import write_atomically
from alignment.models.fingerprint import digest
from alignment.models.scoring import Answer
from alignment.paths import cache_dir
from alignment.planning.plan import Plan
from alignment.specs import METHODS
from alignment.training import ranks

_SAVE_SECONDS = 60


def reference_folder(
    weights: str, quantization: object, vocabulary: int, plan: Plan, images: str | None = None
) -> Path:
    """The cache for one set of weights, computed one way. Within it, entries are found by their tokens.

    `images` is the processor's fingerprint, where rows have images.
    """
    method, half = METHODS[plan.method], plan.precision != "fp32"
    arithmetic = [plan.precision, plan.device, method.all_in_fp32 and half]
    if half and not (method.all_in_fp32 or method.is_adapter):
        # Each rounds other weights, and an earlier adapter is merged into them.
        arithmetic.append(f"{plan.method} {plan.trainable_parameters}")
    arithmetic += [images] if images else []
    return cache_dir("reference") / digest([weights, quantization, vocabulary, arithmetic, transformers.__version__])


def reference_log_probs(
    batches: Callable[[], Iterable[list[Answer]]],
    score: Callable[[list[Answer]], list[float]],
    folder: Path,
    stop_file: Path | None = None,
    overflow_cure: str | None = None,
    title: str = "Reference",
) -> dict[str, float]:
    """The log-probability of every answer in `batches()`, by key. Every rank must call this.

    A batch is computed whole or not at all, so a reference pass that was killed and resumed gives the same bits.
    Once `stop_file` exists, what is known is kept and Stopped is raised. With a cure, an overflow fails at once.
    """
    known = ranks.from_main(_read(folder) if ranks.is_main() else {})
    keys = [[answer.key for answer in batch] for batch in batches()]
    missing = {index for index, batch in enumerate(keys) if any(key not in known for key in batch)}
    wanted = dict.fromkeys(key for batch in keys for key in batch)
    if not missing:
        ranks.say(f"{title}: all {len(wanted):,} log-probabilities are in the cache.")
        return {key: known[key] for key in wanted}

    ranks.say(f"{title}: scoring {sum(len(keys[index]) for index in missing):,} answers with the starting model.")
    fresh: dict[str, float] = {}
    saved_at = time.monotonic()
    pending = (batch for index, batch in enumerate(batches()) if index in missing)
    rounds = -(-len(missing) // ranks.world_size())
    for batch in tqdm(_own_share(pending, rounds), "reference", rounds, leave=False, disable=not ranks.is_main()):
        # A rank with nothing left still runs a forward pass, since sharded weights are gathered by all ranks together.
        values = score(batch or [Answer.after([0], [0])])
        own = {answer.key: value for answer, value in zip(batch, values, strict=False)}
        results, stops = zip(*ranks.gather((own, stop_file is not None and stop_file.exists())), strict=True)
        if overflow_cure and not all(math.isfinite(value) for scores in results for value in scores.values()):
            _write(folder, fresh)
            raise RunFailed(f"The starting model's log-probabilities are not finite. {overflow_cure}")
        for scores in results:
            for key in scores.keys() - known.keys():
                known[key] = fresh[key] = scores[key]
        if any(stops):
            _write(folder, fresh)
            raise Stopped
        if time.monotonic() - saved_at > _SAVE_SECONDS:
            _write(folder, fresh)
            fresh, saved_at = {}, time.monotonic()
    _write(folder, fresh)
    return {key: known[key] for key in wanted}


def _own_share(batches: Iterator[list[Answer]], rounds: int) -> Iterator[list[Answer]]:
    for _ in range(rounds):
        yield [next(batches, []) for _ in range(ranks.world_size())][ranks.rank()]


def _read(folder: Path) -> dict[str, float]:
    known: dict[str, float] = {}
    for file in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError, ValueError):
            values = json.loads(file.read_text())
            if digest(values) == file.stem:
                known = values | known
    return known


def _write(folder: Path, values: dict[str, float]) -> None:
    """Each file is named for its content, so processes can add to one cache without a lock."""
    if ranks.is_main() and values and torch.tensor(list(values.values())).isfinite().all():
        # A cache that cannot be written only costs time.
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / f"{digest(values)}.json", json.dumps(values))

"""Times DPO beside stock TRL, at its defaults and at the best settings that a search finds on this device.

A figure is one epoch's cost for each row: the reference pass and the optimizer step. Loading is left out, and whatever
is timed has run once before on the same rows, so that compiling kernels and planning for shapes cost neither side.
"""

import contextlib
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import CONFIG_MAPPING, MODEL_MAPPING
from trl.trainer import dpo_trainer

from alignment.inputs import stored_inputs
from alignment.models.loading import release_memory
from alignment.planning.plan import Plan
from alignment.planning.planner import choose
from alignment.recipe.compose import Request
from alignment.runs import Run
from alignment.selftest import synthetic
from alignment.selftest.bench import Bench, Measured, described, fallbacks, remove_references, train
from alignment.selftest.checks import Check, Outcome
from alignment.selftest.meter import Meter, clock, matmul_peak, needed_work
from alignment.selftest.stock import ordered_rows, stock_trainer
from alignment.training import beginning
from alignment.training.trl_private import replaced

_DEFAULT_MICRO_BATCH = 8  # TRL's, and so the fewest rows in a step.
_MOST_REPEATS = 5
_SECONDS_AT_PEAK = 2.0  # A step has as many rows as would take this long at the matmul peak.
_SEARCH_SECONDS = 75  # After this the search for TRL's best starts no further trial.


@dataclass(frozen=True)
class Timing:
    """Seconds. They are infinite for a pass that ran out of memory or failed."""

    reference: float = math.inf
    step: float = math.inf
    setup: float = math.inf  # Everything else, which is not compared: loading, warming up and the run's own checks.
    error: str = ""  # What ended a trial of TRL's, other than a lack of memory.

    def seconds(self) -> dict[str, float]:
        return {"reference": self.reference, "step": self.step, "setup": self.setup}


def request_for(bench: Bench, check: Check, peak: float) -> Request:
    def with_rows(count: int) -> Request:
        lengths = synthetic.drawn_lengths(check.lengths, count, bench.sizes.max_length)
        return bench.request(check, lengths, f"train.global_batch={count}")

    most = bench.sizes.most_rows
    shape = with_rows(most).compose().model.shape
    assert shape is not None
    # A multiplication and an addition for each weight and token: for the reference, then forward, then backward.
    row = 6 * shape.parameters * synthetic.drawn_lengths(check.lengths, most, bench.sizes.max_length).sum(1).mean()
    return with_rows(_power_of_two(np.clip(_SECONDS_AT_PEAK * peak / row, _DEFAULT_MICRO_BATCH, most)))


def measure(bench: Bench, check: Check) -> Outcome:
    lengths = synthetic.drawn_lengths(check.lengths, 1, bench.sizes.max_length)
    plan = choose(bench.request(check, lengths).compose)[1]
    peak = matmul_peak(plan.device, plan.precision)
    request = request_for(bench, check, peak)
    padded = choose(request.adding("hw.share_prefixes=false").compose)[1]
    with bench.opened(request) as run:
        ours = _time_ours(bench, run)
        outcome = Outcome(described(check, run), fallbacks(run))
        trial = functools.partial(_time_stock, bench, run, padded.attention)
        trials, complete = search(functools.partial(trial, tuned=True), padded)
        defaults = trial(_DEFAULT_MICRO_BATCH, True, tuned=False)
        work, rows = needed_work(run)[1], run.record()["data"]["train_rows"]

    # The two passes have settings of their own, so TRL is given the best of each.
    best = min(trials.values(), key=lambda each: each.step)
    tuned = Timing(min(each.reference for each in trials.values()), best.step, best.setup)
    figures = outcome.figures
    figures |= {"lengths": check.lengths, "matmul_peak_tflops": peak / 1e12, "target": check.target}
    for column, timing in (("ours", ours), ("tuned", tuned), ("defaults", defaults)):
        seconds = timing.reference + timing.step
        figures[column] = None if math.isinf(seconds) else {
            "rows_per_second": rows / seconds,
            "time_against_ours": seconds / (ours.reference + ours.step),
            "share_of_matmul_peak": work / seconds / peak,
            "seconds": timing.seconds(),
        }  # fmt: skip
    figures["search_complete"] = complete
    figures["trials"] = [
        {"micro_batch": size, "checkpointing": checkpointing, "seconds": timing.seconds()}
        for (size, checkpointing), timing in trials.items()
    ]
    errors = dict.fromkeys(each.error for each in (*trials.values(), defaults) if each.error)
    outcome.misses += [f"A trial of stock TRL failed: {error}" for error in errors]
    if errors and not figures["tuned"]:
        outcome.faults.append("Stock TRL did not run, so there is nothing to compare with.")
    # At tiny sizes a step is mostly Python, and its time says nothing of real ones.
    ratio = figures["tuned"]["time_against_ours"] if figures["tuned"] else math.inf
    if check.target and ratio < check.target and not bench.sizes.dimensions:
        outcome.misses.append(f"It is {ratio:.2f} times as fast as tuned TRL, and the target is {check.target}.")
    return outcome


def search(trial: Callable[[int, bool], Timing], padded: Plan) -> tuple[dict[tuple[int, bool], Timing], bool]:
    """TRL's timings by micro-batch and checkpointing, and whether the best has a slower trial on either side.

    It starts from our own plan for padded rows, and recomputes activations only if nothing fits without.
    """
    trials: dict[tuple[int, bool], Timing] = {}
    deadline = time.monotonic() + _SEARCH_SECONDS
    for checkpointing in (False, True):
        wanted = [_power_of_two(padded.micro_batch) if checkpointing == padded.checkpointing else 1]
        steps: dict[int, float] = {}
        while wanted:
            if any(map(math.isfinite, steps.values())) and time.monotonic() > deadline:
                return trials, False
            trials[wanted[0], checkpointing] = timing = trial(wanted[0], checkpointing)
            if timing.error and not any(map(math.isfinite, steps.values())):
                return trials, False  # Unlike a lack of memory, it would come again at any other size.
            steps[wanted[0]] = timing.step
            best = min(steps, key=lambda size: (steps[size], size))
            beside = (best // 2, best * 2) if math.isfinite(steps[best]) else (best // 2,)
            wanted = [size for size in beside if 1 <= size <= padded.global_batch and size not in steps]
        if math.isfinite(min(steps.values())):
            break
    return trials, True


def _power_of_two(limit: float) -> int:
    return 2 ** int(math.log2(limit))


class _Stopwatch(Meter):
    def __init__(self, bench: Bench, device: str) -> None:
        super().__init__(device)
        self.enough, self.reference, self.began_training = bench.sizes.timed_seconds, 0.0, False

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        super().on_log(*args, **kwargs)
        repeats = len(self.step_ends) - 1
        if repeats == _MOST_REPEATS or (repeats and self.step_ends[-1] - self.step_ends[0] >= self.enough):
            raise Measured

    def second_time(self, score: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Scores the reference twice, and counts the second."""
        score(*args, **kwargs)
        remove_references()
        began = clock(self.device)
        result = score(*args, **kwargs)
        self.reference += clock(self.device) - began
        return result

    def timing(self) -> Timing:
        steps = np.diff(self.step_ends).tolist()
        setup = self.step_ends[-1] - self.started - self.reference - sum(steps)
        return Timing(self.reference, statistics.median(steps), setup)


def _time_ours(bench: Bench, run: Run) -> Timing:
    watch = _Stopwatch(bench, Plan.of(run).device)
    timed = functools.partial(watch.second_time, beginning.reference_log_probs)
    with replaced(beginning, "reference_log_probs", timed):
        train(run, watch)
    return watch.timing()


def _time_stock(bench: Bench, run: Run, attention: str, micro_batch: int, checkpointing: bool, tuned: bool) -> Timing:
    """Whatever befalls TRL costs this trial only."""
    plan: dict[str, Any] = Plan.of(run).to_dict()
    plan |= {"checkpointing": checkpointing, "attention": attention if tuned else "sdpa"}
    try:
        watch = _Stopwatch(bench, plan["device"])
        with contextlib.suppress(Measured), contextlib.ExitStack() as stack:
            options = stack.enter_context(_tuning(bench, run, micro_batch, watch)) if tuned else {}
            _train_stock(stock_trainer(run, plan, micro_batch, **options), watch)
        timing = watch.timing()
    except torch.OutOfMemoryError:
        timing = Timing(watch.reference if tuned and watch.began_training else math.inf)
    except Exception as error:
        timing = Timing(error=f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}")
    with contextlib.suppress(RuntimeError):  # After a kernel's fault this fails too, and the worker is replaced.
        release_memory()
    return timing


def _train_stock(trainer: Any, watch: _Stopwatch) -> None:
    watch.began_training = True
    trainer.add_callback(watch)
    trainer.train()


@contextlib.contextmanager
def _tuning(bench: Bench, run: Run, micro_batch: int, watch: _Stopwatch) -> Iterator[dict[str, Any]]:
    """Rows sorted by length, the least padding, a precomputed reference in larger batches, and fused norms."""

    class Timed:
        def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
            return watch.second_time(super().compute_ref_log_probs, model, inputs)  # type: ignore[misc]

    rows = ordered_rows(run, stored_inputs(run).data.train)
    rows.sort(key=lambda row: -len(row["prompt_ids"]) - max(len(row["chosen_ids"]), len(row["rejected_ids"])))
    source = sys.modules[MODEL_MAPPING[CONFIG_MAPPING[run.origin().config["model_type"]]].__module__]
    (norm,) = (each for name, each in vars(source).items() if name.endswith("RMSNorm"))
    with (
        # TRL names its cache for a hash of every weight, which is slow at 7B. Each trial has to score afresh anyway.
        replaced(dpo_trainer, "hash_module", lambda model: str(watch.started)),
        # On the class, to which transformers falls back at each switch to training if it has no kernel from the Hub.
        replaced(norm, "forward", _fused_norm),
    ):
        yield {
            "rows": rows,
            "mixins": (Timed,),
            "pad_to_multiple_of": bench.sizes.stock_multiple,
            "precompute_ref_log_probs": True,
            "precompute_ref_batch_size": 2 * micro_batch,
        }


def _fused_norm(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    """With a network, transformers would download a fused norm. torch's own stands in for it."""
    with torch.autocast(hidden_states.device.type, enabled=False):  # Which would widen the result to fp32.
        return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)

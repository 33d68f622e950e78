"""Holds a stage and a method on the fast path to the plain padded path, over two optimizer steps.

The plain path in fp32 is the standard. In half precision no fixed tolerance suits every model and GPU, so the plain
path is run in that precision too, and the fast path may be a few times as far from the standard as it is.
"""

import contextlib
import copy
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from alignment.models.sharded import trainable
from alignment.recipe.compose import Request
from alignment.selftest import synthetic
from alignment.selftest.bench import MOST_STEPS, Bench, described, fallbacks, is_update, train
from alignment.selftest.checks import Check, Outcome
from alignment.specs import METHODS, STAGES, Rows
from alignment.training.online_trainer import OnlineTrainer
from alignment.training.rollouts import Sample
from alignment.training.trl_private import replaced

ROWS = 8
_STEPS = 2  # LoRA's first matrix has no gradient until its second has moved.
# The error that is allowed whatever the plain path's own: in fp32, and where arithmetic is coarser. MeZO's slope is a
# small difference of two losses, and one near tie changes a sampled token.
_FLOORS = {"loss": (1e-4, 3e-2), "gradient": (1e-4, 2e-2), "slope": (1e-2, 0.2), "sampling": (0.02, 0.1)}
_TIMES_PLAIN = 3
_MOST_PLAIN_ERROR = 0.25  # Beyond this the tolerance would admit anything.
_NEGLIGIBLE = 1e-3  # A kind of weight with less of the whole norm is measured against this much, or rounding rules.


@dataclass
class Trace:
    """What one run computed, by step."""

    losses: list[float] = field(default_factory=list)
    gradients: list[dict[str, Tensor]] = field(default_factory=list)
    slopes: list[float] = field(default_factory=list)
    samples: dict[tuple[int, ...], list[Sample]] = field(default_factory=dict)  # Of the first step, by prompt.
    faults: list[str] = field(default_factory=list)
    setting: dict[str, Any] = field(default_factory=dict)


def request_for(bench: Bench, check: Check) -> Request:
    length, online = bench.sizes.max_length, STAGES[check.stage].is_online
    keys = [
        # Every step has all the rows, so one that the loss scaler skips changes nothing.
        f"train.global_batch={ROWS * (2 if STAGES[check.stage].rows == Rows.LABELLED else 1)}",
        # With this epsilon an update is proportional to its gradient. Adam would magnify the rounding of small ones.
        *("train.adam_epsilon=1.0", f"train.lr={0.1 if METHODS[check.methods[0]].is_adapter else 1e-3}"),
        "loss.beta=0.1",
    ]
    if online:
        keys += [f"online.reward={synthetic.__name__}:reward", f"online.samples_per_prompt={synthetic.SAMPLES}"]
        keys += [f"online.max_new_tokens={length // 32}"]
    return bench.request(check, synthetic.drawn_lengths(check.lengths, ROWS, length), *keys)


def measure(bench: Bench, check: Check) -> Outcome:
    request = request_for(bench, check)
    plain = request.adding("hw.share_prefixes=false")
    standard = _traced(bench, check, plain.adding("hw.precision=fp32", "hw.attention=sdpa"))
    fast = _traced(bench, check, request, standard)
    return judged(fast, standard, lambda: _traced(bench, check, plain, standard))


def judged(trace: Trace, standard: Trace, rounded: Callable[[], Trace]) -> Outcome:
    """`rounded` makes the standard's run in the precision of `trace`."""
    half = trace.setting["precision"] != "fp32"
    plain = rounded() if half else standard
    coarse = half or METHODS[trace.setting["method"]].bits == 8  # Its layers round their inputs to 8 bits.
    outcome = Outcome(dict(trace.setting), [*trace.faults, *standard.faults, *(plain.faults if half else [])])
    if not len(trace.losses) == len(plain.losses) == len(standard.losses):
        return outcome  # Its faults say why.
    own, usual = errors(trace, standard), errors(plain, standard)
    for figure in own:
        allowed = {part: _FLOORS[figure][coarse] + _TIMES_PLAIN * error for part, error in usual[figure].items()}
        part = max(allowed, key=lambda part: own[figure][part] / allowed[part])
        error, plain_error = own[figure][part], max(usual[figure].values())
        outcome.figures[figure] = {"worst": part, "error": error, "allowed": allowed[part], "plain_error": plain_error}
        if plain_error > _MOST_PLAIN_ERROR:
            outcome.faults.append(f"The standard's own {figure} moves by {plain_error:.2g} in half precision.")
        elif error > allowed[part]:
            outcome.faults.append(f"The {figure} is off by {error:.2g} ({part}), and {allowed[part]:.2g} is allowed.")
    return outcome


def errors(trace: Trace, standard: Trace) -> dict[str, dict[str, float]]:
    """Relative errors, by figure and then by its part. What is not a number is infinitely wrong."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for figure, own, right in (("loss", trace.losses, standard.losses), ("slope", trace.slopes, standard.slopes)):
        for step, (value, expected) in enumerate(zip(own, right, strict=True), 1):
            found[figure][f"step {step}"] = abs(value - expected) / max(1.0, *map(abs, right))
    for step, pair in enumerate(zip(trace.gradients, standard.gradients, strict=True), 1):
        found["gradient"] |= {f"step {step}, {kind}": error for kind, error in _errors_by_kind(*pair).items()}
    if standard.samples:
        found["sampling"]["step 1"] = _departures(trace, standard)
    return {
        figure: {part: math.inf if math.isnan(error) else error for part, error in parts.items()}
        for figure, parts in found.items()
    }


def _errors_by_kind(own: dict[str, Tensor], right: dict[str, Tensor]) -> dict[str, float]:
    """Over all weights together, a wrong gradient of the queries or of a norm would hide behind the MLP's."""
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for name in sorted({*own, *right}):
        value, expected = (each.get(name, torch.zeros(())) for each in (own, right))
        kind = re.sub(r"^.*layers\.\d+\.|^(base_model\.|model\.)+|\.default|\.weight$", "", name)
        squares[kind] += torch.stack([(value - expected).square().sum(), expected.square().sum()])
    least = _NEGLIGIBLE**2 * sum(size for _, size in squares.values())
    return {kind: float((gap / max(size, least)).sqrt()) for kind, (gap, size) in squares.items()}


def _departures(trace: Trace, standard: Trace) -> float:
    """How often a token differs from the standard's, of those that follow the same text."""
    same = other = 0
    for prompt, group in standard.samples.items():
        for sample, expected in zip(trace.samples[prompt], group, strict=True):
            same += len(os.path.commonprefix([sample.ids, expected.ids]))
            other += sample.ids != expected.ids
    return other / (same + other)


def _traced(bench: Bench, check: Check, request: Request, standard: Trace | None = None) -> Trace:
    trace = Trace()
    with bench.opened(request) as run, _replaying(trace, standard or trace):
        train(run, _Recorder(trace))
        trace.setting = described(check, run)
        trace.faults += fallbacks(run)
    return trace


@contextlib.contextmanager
def _replaying(trace: Trace, standard: Trace) -> Iterator[None]:
    """An online run draws its own first samples, and trains on the standard's: one other token is another gradient."""
    draw = OnlineTrainer.sample

    def sample(trainer: OnlineTrainer, step: int, rows: list[dict[str, Any]]) -> list[Sample]:
        if not trace.samples:
            for each in draw(trainer, step, rows):
                trace.samples.setdefault(tuple(each.prompt), []).append(each)
        return [copy.copy(each) for row in rows for each in standard.samples[tuple(row["prompt_ids"])]]

    with replaced(OnlineTrainer, "sample", sample):
        yield


class _Recorder(TrainerCallback):
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.start: dict[str, Tensor] = {}
        self.gradient: dict[str, Tensor] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self.start = {name: _copied(weight) for name, weight in trainable(model).items()}

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self.gradient = {name: _copied(each.grad) for name, each in trainable(model).items() if each.grad is not None}

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if not is_update(logs):
            return
        self.trace.losses.append(logs["loss"])
        if "projected_gradient" in logs:
            self.trace.slopes.append(logs["projected_gradient"])
        else:
            self.trace.gradients.append(unclipped(self.gradient, logs["grad_norm"], args.max_grad_norm))
        control.should_training_stop = len(self.trace.losses) == _STEPS

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if len(self.trace.losses) < _STEPS:
            self.trace.faults.append(f"The gradients overflowed in nearly all of {MOST_STEPS} steps.")
        elif all(torch.equal(_copied(weight), self.start[name]) for name, weight in trainable(model).items()):
            self.trace.faults.append("No weight moved.")


def unclipped(gradient: dict[str, Tensor], norm: float, limit: float) -> dict[str, Tensor]:
    """Clipping would hide a gradient that is wrong by a factor."""
    return {name: value * max(1.0, norm / limit) for name, value in gradient.items()}


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32, copy=True)

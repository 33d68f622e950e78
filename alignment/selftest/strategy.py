"""Holds a step on several ranks, started as any run's are, to the same step on one."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from alignment.planning.plan import Plan
from alignment.planning.planner import choose
from alignment.recipe.compose import Request
from alignment.running import launch
from alignment.selftest import agreement
from alignment.selftest.agreement import Trace
from alignment.selftest.bench import Bench, described, fallbacks
from alignment.selftest.checks import Check, Outcome

# The gradient is read from the saved model, as its update. This learning rate puts that far above a weight's rounding.
_ONE_STEP = ("train.max_steps=1", "train.lr=100")


def request_for(bench: Bench, check: Check) -> Request:
    request = agreement.request_for(bench, check).adding(*_ONE_STEP)
    # A loss scaler may skip the one step, and DeepSpeed's would not skip those of torch's.
    return request.adding("hw.precision=fp32") if choose(request.compose)[1].precision == "fp16" else request


def measure(bench: Bench, check: Check) -> Outcome:
    request = request_for(bench, check)
    alone = request.adding("hw.devices=1", "hw.sharding=none")
    standard = _traced(bench, check, alone.adding("hw.precision=fp32"))
    return agreement.judged(_traced(bench, check, request), standard, lambda: _traced(bench, check, alone))


def _traced(bench: Bench, check: Check, request: Request) -> Trace:
    with bench.opened(request) as run:
        recipe, plan = run.recipe(), Plan.of(run)
        launch.launch(run, plan, recipe.hw)
        start, (line,) = _weights(Path(run.origin().base)), run.metrics()
        # Of an adapter only the second matrices move in the first step, and they start at 0.
        update = {name: value - start.get(name, 0) for name, value in _weights(run.model).items()}
        return Trace(
            losses=[line["loss"]],
            gradients=[agreement.unclipped(update, line["grad_norm"], recipe.train.max_grad_norm)],
            faults=fallbacks(run),
            setting=described(check, run) | {"sharding": plan.sharding, "devices": plan.devices},
        )


def _weights(folder: Path) -> dict[str, Tensor]:
    files = folder.glob("*.safetensors")
    return {name: value.float() for file in files for name, value in load_file(file).items() if "lora_A" not in name}

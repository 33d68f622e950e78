"""The best way to carry out a recipe whose method is settled."""

import bisect
from dataclasses import dataclass, replace

from alignment.planning import budgets, costs, gathering, online, settings
from alignment.planning.hardware import Machine
from alignment.planning.host import GIB
from alignment.planning.memory import Estimate, estimate
from alignment.planning.methods import is_layerwise
from alignment.planning.settings import Strategy
from alignment.planning.step_sizes import Step
from alignment.planning.workload import Choice, accumulation, build_step, sequences_per_row
from alignment.recipe.schema import Recipe


@dataclass(frozen=True)
class Trial:
    """One choice, weighed."""

    choice: Choice
    step: Step
    estimate: Estimate
    peak_gib: float
    host_ram_gib: float
    shortfall: str | None  # What there is too little of.

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    def streamed_layers(self, recipe: Recipe) -> int:
        """Those that are gathered again for every sampled token."""
        splits = gathering.applies(recipe, self.step.sharding)
        return max(0, self.step.depth - self.choice.gathered_layers) if splits else 0


@dataclass(frozen=True)
class Outcome:
    best: Trial  # When nothing fits, the leanest that was tried.
    reasons: dict[str, str]


def weigh(recipe: Recipe, machine: Machine, choice: Choice) -> Trial:
    step = build_step(recipe, machine, choice)
    memory = estimate(step)
    if recipe.is_online:
        shares = settings.shares_prefixes(recipe)
        memory = online.estimate(recipe, machine, step, memory, shares, choice.gathered_layers)
    peak, ram = memory.peak / GIB, costs.host_ram_gib(step, memory, machine)
    shortfall = None
    budget = machine.budget_gib(choice.strategy.sharding)
    if peak > budget:
        each = "per rank" if machine.is_cpu else "per GPU"
        digits = 1 if peak - budget > 0.1 else 2
        shortfall = f"needs {peak:.{digits}f} GiB {each}, and {budget:.{digits}f} can be used"
    elif machine.host_ram_gib is not None and ram > machine.host_ram_gib:
        shortfall = f"needs {ram:.1f} GiB of host RAM, and there is {machine.host_ram_gib:.1f}"
    return Trial(choice, step, memory, peak, ram, shortfall)


def micro_batches(recipe: Recipe, machine: Machine, sharding: str = "ddp") -> list[int]:
    """The sizes worth trying, largest first."""
    share = -(-recipe.train.global_batch // machine.ranks(sharding))
    if is_layerwise(recipe):
        return [share]
    if recipe.hw.micro_batch:
        return [min(recipe.hw.micro_batch, share)]
    tokens = budgets.most_tokens(recipe, machine)
    most = min(share, max(1, tokens // (recipe.train.max_length * sequences_per_row(recipe))))
    # For each number of micro-batches, the smallest size that holds the step, but no ragged size near an even one.
    sizes = sorted(
        {-(-share // accumulation(recipe, machine, size, sharding)) for size in range(1, most + 1)}, reverse=True
    )
    even = [size for size in sizes if share % size == 0]
    return [size for size in sizes if size in even or not any(size / 2 < other < size for other in even)]


def checkpointing_options(recipe: Recipe) -> tuple[bool, ...]:
    if not recipe.method_spec.gradients:  # It keeps no activations to recompute.
        return (False,)
    return (False, True) if recipe.hw.checkpointing is None else (recipe.hw.checkpointing,)


def best_under(recipe: Recipe, machine: Machine, strategy: Strategy) -> Trial:
    """Gradient checkpointing only where no micro-batch fits without it; then the largest micro-batch that fits."""
    *larger, smallest = micro_batches(recipe, machine, strategy.sharding)
    for checkpointing in checkpointing_options(recipe):
        leanest = weigh(recipe, machine, Choice(strategy, checkpointing, smallest, gathering.pinned(recipe) or 0))
        if leanest.fits:
            trials = (weigh(recipe, machine, replace(leanest.choice, micro_batch=size)) for size in larger)
            return _gathering_most(recipe, machine, next((trial for trial in trials if trial.fits), leanest))
    return leanest


def _gathering_most(recipe: Recipe, machine: Machine, trial: Trial) -> Trial:
    """With as many layers whole while sampling as fit. Training is over by then, so they cost it nothing."""
    if not trial.streamed_layers(recipe) or gathering.pinned(recipe) is not None:
        return trial

    def keeping(count: int) -> Trial:
        return weigh(recipe, machine, replace(trial.choice, gathered_layers=count))

    return keeping(bisect.bisect(range(1, trial.step.depth + 1), False, key=lambda count: not keeping(count).fits))


def search(recipe: Recipe, machine: Machine, offload: bool = True) -> Outcome:
    """`offload=False` leaves out the offloading strategies, unless they are pinned."""
    usable, passed_over = settings.strategies(recipe, machine)
    tried = [s for s in usable if offload or recipe.hw.offload or not s.offload]
    trials = [best_under(recipe, machine, strategy) for strategy in tried]
    fitting = sorted((trial for trial in trials if trial.fits), key=lambda trial: _sampling_cost(recipe, trial))
    best = fitting[0] if fitting else min(trials, key=lambda trial: trial.peak_gib)
    reasons = {str(trial.choice.strategy): _why_lost(recipe, trial, best) for trial in trials if trial is not best}
    reasons |= passed_over
    return Outcome(best, {str(s): reasons[str(s)] for s in settings.STRATEGIES if str(s) in reasons})


def _sampling_cost(recipe: Recipe, trial: Trial) -> tuple[bool, int]:
    """Gathering layers for every token costs more than anything that a strategy does once a micro-batch."""
    streamed = trial.streamed_layers(recipe)
    return bool(streamed) and trial.choice.strategy.offload, streamed


def _why_lost(recipe: Recipe, trial: Trial, best: Trial) -> str:
    if trial.shortfall:
        return trial.shortfall
    strategy, winner = trial.choice.strategy, best.choice.strategy
    if (streamed := trial.streamed_layers(recipe)) > best.streamed_layers(recipe):
        cost = f"gathers {streamed} of {trial.step.depth} layers for every sampled token"
    elif strategy.offload and not winner.offload:
        cost = "moves state between GPU and host at every step"
    elif strategy.sharding == "device_map":
        cost = "keeps one GPU busy at a time"
    elif strategy.sharding == "zero2":
        cost = "exchanges gradients after every micro-batch, not once a step"
    elif winner.sharding == "zero3":
        cost = "communicates no less than zero3, which comes first"
    else:
        cost = "gathers the weights for every micro-batch"
    return f"fits in {trial.peak_gib:.1f} GiB, but {cost}"

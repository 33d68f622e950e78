"""Recipe and hardware in, plan out."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from alignment.errors import UserError
from alignment.planning import (
    architecture,
    budgets,
    costs,
    earlier_run,
    evaluation,
    gathering,
    hardware,
    images,
    methods,
    online,
    refusal,
    settings,
    timing,
    value,
)
from alignment.planning.hardware import Machine
from alignment.planning.host import GIB
from alignment.planning.plan import Plan
from alignment.planning.rows import approximate_rows
from alignment.planning.search import Outcome, Trial, checkpointing_options, search, weigh
from alignment.planning.settings import Strategy
from alignment.planning.step_sizes import Step
from alignment.planning.workload import Choice, accumulation
from alignment.recipe import published, published_scores
from alignment.recipe.identity import experiment_id
from alignment.recipe.schema import Recipe
from alignment.recipe.shape import count_parameters
from alignment.recipe.validation import extra_models
from alignment.specs import AUTO, METHODS


def choose(compose: Callable[[str | None], Recipe], rows: int | None = None) -> tuple[Recipe, Plan]:
    """The recipe with its method resolved, and the preferred plan that fits.

    `compose(None)` is the user's recipe and `compose(method)` the same with that method's own settings.
    When nothing fits, the plan is the leanest there is, with `fits` false and a `refusal`.
    """
    asked = compose(None)
    machine = hardware.resolve(asked.hw)
    if asked.method == AUTO:
        recipe, outcome, lost = _first_method_that_fits(compose, machine)
    elif obstacle := settings.method_obstacle(asked.method, machine):
        raise UserError(obstacle)
    else:
        recipe, outcome, lost = asked, search(asked, machine), {}
    rows = rows or approximate_rows(recipe)
    plan = _plan(recipe, machine, outcome.best, costs.steps(recipe, rows), rows)
    plan.reasons = lost | outcome.reasons
    if recipe.method_spec != asked.method_spec:
        why = "would sample too slowly" if next(iter(lost.values()), "").startswith("fits") else "does not fit"
        plan.deviations.insert(
            0,
            f"method: {recipe.method_spec.title} in place of full tuning, which {why}; "
            f"rank {recipe.lora.r}, learning rate {recipe.train.lr:g}",
        )
    if not plan.fits:
        plan.refusal = refusal.explain(recipe, machine, outcome.best, compose)
    return recipe, plan


def settled(compose: Callable[[str | None], Recipe]) -> Recipe:
    """The recipe, planned only if its method is `auto`: the learning rate and the adapter's settings depend on that."""
    recipe = compose(None)
    return choose(compose)[0] if recipe.method == AUTO else recipe


def _first_method_that_fits(
    compose: Callable[[str | None], Recipe], machine: Machine
) -> tuple[Recipe, Outcome, dict[str, str]]:
    automatic = (name for name, method in METHODS.items() if method.automatic)
    *earlier, last = (method for method in automatic if not settings.method_obstacle(method, machine))
    lost: dict[str, str] = {}
    for method in earlier:
        recipe = compose(method)
        outcome = search(recipe, machine, offload=False)
        best, asked = outcome.best, recipe.hw.sharding or gathering.pinned(recipe) is not None
        if not best.fits:
            lost[f"method={method}"] = f"at its leanest ({best.choice.strategy}) {best.shortfall}"
        elif (streamed := best.streamed_layers(recipe)) and not asked:
            lost[f"method={method}"] = f"fits ({best.choice.strategy}), but gathers {streamed} layers for every token"
        else:
            return recipe, outcome, lost
    # With no method left to fall back on, offload is better than a refusal.
    recipe = compose(last)
    return recipe, search(recipe, machine), lost


def smaller(recipe: Recipe, plan: Plan) -> Plan | None:
    """The next leaner plan after a real out-of-memory error, or None. Method, global batch and pins are kept."""
    machine = hardware.resolve(dataclasses.replace(recipe.hw, devices=plan.devices, nodes=plan.nodes))
    strategy = Strategy(plan.sharding, plan.offload)
    failed = weigh(recipe, machine, Choice(strategy, plan.checkpointing, plan.micro_batch, plan.gathered_layers or 0))
    for choice, count in itertools.product(_leaner_choices(recipe, machine, failed.choice), _layers(recipe, failed)):
        trial = weigh(recipe, machine, dataclasses.replace(choice, gathered_layers=count))
        if trial.fits and trial.peak_gib < failed.peak_gib:
            leaner = _plan(recipe, machine, trial, plan.steps)
            kept = [line for line in plan.deviations if line.startswith("method")]
            leaner.deviations = kept + leaner.deviations
            leaner.reasons = {name: why for name, why in plan.reasons.items() if name.startswith("method")}
            leaner.notes.append(f"A plan with a predicted peak of {plan.peak_gib:.1f} GiB ran out of memory.")
            return leaner
    return None


def _layers(recipe: Recipe, failed: Trial) -> list[int]:
    """How many to keep whole while sampling, after a plan has failed: no more than it did, or else a quarter fewer."""
    if not recipe.is_online or gathering.pinned(recipe) is not None:
        return [failed.choice.gathered_layers]
    whole = failed.step.depth - failed.streamed_layers(recipe)
    return [whole, whole * 3 // 4]


def _leaner_choices(recipe: Recipe, machine: Machine, failed: Choice) -> list[Choice]:
    """Halve the micro-batch, then recompute, then shard further: each gives up more speed than the one before."""
    leanest = checkpointing_options(recipe)[-1]
    choices = []
    if not recipe.hw.micro_batch and failed.micro_batch > 1 and not methods.is_layerwise(recipe):
        choices.append(dataclasses.replace(failed, micro_batch=failed.micro_batch // 2))
    choices.append(dataclasses.replace(failed, checkpointing=leanest))
    usable, _ = settings.strategies(recipe, machine)
    later = settings.STRATEGIES[settings.STRATEGIES.index(failed.strategy) + 1 :]
    size = failed.micro_batch if recipe.hw.micro_batch else 1
    return choices + [Choice(strategy, leanest, size) for strategy in later if strategy in usable]


def _plan(recipe: Recipe, machine: Machine, trial: Trial, steps: int | None, rows: int | None = None) -> Plan:
    choice, step = trial.choice, trial.step
    passes = accumulation(recipe, machine, choice.micro_batch, step.sharding)
    plan = Plan(
        fits=trial.fits,
        method=recipe.method,
        global_batch=recipe.train.global_batch,
        micro_batch=choice.micro_batch,
        accumulation=passes,
        micro_batch_tokens=budgets.training_tokens(recipe, step),
        reference_tokens=budgets.reference_tokens(recipe, machine, step),
        devices=machine.devices,
        nodes=machine.nodes,
        sharding=choice.strategy.sharding,
        offload=choice.strategy.offload,
        checkpointing=choice.checkpointing,
        precision=settings.precision(recipe, machine),
        attention=settings.attention(recipe, machine),
        share_prefixes=settings.shares_prefixes(recipe),
        device=machine.device,
        peak_gib=round(trial.peak_gib, 3),
        host_ram_gib=round(trial.host_ram_gib, 3),
        checkpoint_gib=round(costs.checkpoint_gib(step), 6),
        deviations=_deviations(recipe, machine, choice),
        experiment_id=experiment_id(recipe),
        card=machine.card,
        capacity_gib=round(machine.capacity_gib, 3),
        margin=round(machine.margin_under(step.sharding), 3),
        budget_gib=round(machine.budget_gib(step.sharding), 3),
        memory_gib={name: round(size / GIB, 3) for name, size in trial.estimate.terms.items()},
        peak_moment=trial.estimate.moment,
        parameters=count_parameters(step.shape),
        trainable_parameters=step.trainable,
        disk_gib=round(costs.disk_gib(recipe, step, rows), 3),
        extra_models=extra_models(recipe, rows),
        notes=_notes(recipe, machine, step.sharding),
        evaluation=_evaluation(recipe, machine, step) if recipe.eval.enabled else None,
        aims=published_scores.aims(recipe),
        images=images.planned(recipe, step, (rows or 0) * images.per_row(recipe)),
    )
    if gathering.applies(recipe, step.sharding):
        plan.gathered_layers = min(choice.gathered_layers, step.depth)
        plan.notes.append(gathering.note(step, plan.gathered_layers, online.longest(recipe)[1]))
    seen = passes * choice.micro_batch * images.per_row(recipe)
    return timing.with_time(plan, steps, costs.step_seconds(recipe, step, passes, machine, seen))


def _evaluation(recipe: Recipe, machine: Machine, step: Step) -> dict[str, Any]:
    adapters = step.trainable + step.frozen_adapter / step.compute if step.rank else 0
    precision, quantization = settings.precision(recipe, machine), earlier_run.quantization(recipe)
    return evaluation.planned(machine, evaluation.footprint(recipe, precision, quantization, adapters, machine.device))


def _deviations(recipe: Recipe, machine: Machine, choice: Choice) -> list[str]:
    deviations = published.deviations(recipe) + (online.deviations(recipe, machine) if recipe.is_online else [])
    deviations += methods.deviations(recipe)
    if settings.precision(recipe, machine) == "fp16" and recipe.method_spec.gradients:
        cause = "as hw.precision asks" if machine.reaches(hardware.BF16_CAPABILITY) else f"which {machine.card} lacks"
        deviations.append(f"precision: fp16 with a loss scaler in place of bf16, {cause}")
    keeps_fp32 = recipe.method_spec.fp32_weights and not choice.strategy.sharding.startswith("zero")
    if (
        (precision := settings.precision(recipe, machine)) != "fp32"
        and not keeps_fp32
        and earlier_run.has_trained_base(recipe, precision)
    ):
        deviations.append(
            f"start: the earlier run's weights are rounded to {precision} as they load, which loses part of a "
            "small update; method=full without ZeRO keeps them"
        )
    if (across := budgets.losses_across_rows(recipe)) and choice.micro_batch < recipe.train.global_batch:
        deviations.append(
            f"micro-batch: loss type {' and '.join(across)} looks across the rows of one pass, here "
            f"{choice.micro_batch} of the step's {recipe.train.global_batch}; pin hw.micro_batch to repeat the result"
        )
    return deviations + architecture.deviations(recipe)


def _notes(recipe: Recipe, machine: Machine, sharding: str) -> list[str]:
    notes = online.notes(recipe, machine) + value.notes(recipe, sharding) if recipe.is_online else []
    notes += methods.notes(recipe, settings.precision(recipe, machine), sharding)
    notes += architecture.notes(recipe) + earlier_run.notes(recipe) + published_scores.exact_runs(recipe)
    if recipe.train.global_batch < machine.ranks(sharding):
        idle = machine.world_size - recipe.train.global_batch
        notes.append(f"The global batch leaves {idle} of the {machine.world_size} devices without a row.")
    return notes

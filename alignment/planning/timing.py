"""A plan's steps, time and disk, from the lengths of the rows that it will train on."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from alignment.planning import costs, hardware, images
from alignment.planning.plan import Plan
from alignment.planning.settings import Strategy
from alignment.planning.workload import Choice, build_step
from alignment.recipe.schema import Recipe
from alignment.recipe.validation import extra_models


@dataclass(frozen=True)
class Lengths:
    rows: int  # In one epoch.
    prompts: np.ndarray  # [sample]: tokens of each row, or of a sample of the rows.
    answers: np.ndarray  # [sample, sequences in a row]
    counted: bool  # Whether these are the trainer's own ids, and not an estimate from the text.
    images: float = 0  # In one epoch.
    distinct_images: int = 0


def with_time(plan: Plan, steps: int | None, step_seconds: float | None) -> Plan:
    total = steps * step_seconds if steps and step_seconds else None
    return dataclasses.replace(
        plan,
        steps=steps,
        step_seconds=step_seconds and round(step_seconds, 3),
        total_seconds=total and round(total),
        gpu_hours=float(f"{total * plan.devices * plan.nodes / 3600:.3g}") if total and plan.device == "cuda" else None,
    )


def with_lengths(recipe: Recipe, plan: Plan, lengths: Lengths) -> Plan:
    machine = hardware.resolve(dataclasses.replace(recipe.hw, devices=plan.devices, nodes=plan.nodes))
    step = build_step(recipe, machine, Choice(Strategy(plan.sharding, plan.offload), plan.checkpointing, 1))
    plan = dataclasses.replace(
        plan,
        lengths="counted" if lengths.counted else "estimated",
        extra_models=extra_models(recipe, lengths.rows),
        disk_gib=round(costs.disk_gib(recipe, step, lengths.rows), 3),
        images=images.planned(recipe, step, lengths.distinct_images),
    )
    steps = costs.steps(recipe, lengths.rows)
    if recipe.is_online:
        return with_time(plan, steps, None)
    prompts = lengths.prompts.astype(float)
    sequences = prompts[:, None] + lengths.answers
    saved = (sequences.shape[1] - 1) * plan.share_prefixes
    tokens = (sequences.sum(1) - saved * prompts).mean()
    # Attention's work is that of sequences which all have this length.
    span = max(1, round((np.square(sequences).sum(1) - saved * np.square(prompts)).mean() / tokens))
    seen = lengths.images / lengths.rows * span / tokens
    seconds = costs.step_seconds(recipe, dataclasses.replace(step, sequences=1, length=span), 1, machine, seen)
    rows = lengths.rows / -(-lengths.rows // plan.global_batch)  # In the average step.
    return with_time(plan, steps, seconds and float(seconds / span * tokens * max(1, rows / plan.world_size)))

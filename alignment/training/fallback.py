"""Holds a run to its memory when the self-check has put it on another path than the plan counted on."""

import dataclasses

from alignment.errors import OutOfMemory
from alignment.models.route import Route
from alignment.planning import hardware, online
from alignment.planning.host import GIB
from alignment.planning.memory import estimate
from alignment.planning.plan import Plan
from alignment.planning.settings import Strategy
from alignment.planning.workload import Choice, build_step
from alignment.recipe.schema import Recipe
from alignment.training import ranks
from alignment.training.trainer import StepTrainer


def make_room(trainer: StepTrainer, route: Route) -> None:
    """Asks for a leaner plan where this one would not fit. On a CPU, finding out would get the process killed."""
    plan = trainer.plan
    if route.is_plain or route.head == "logits":
        # The reference's larger micro-batches count on a pass that holds neither all scores nor all logits.
        trainer.plan = dataclasses.replace(plan, reference_tokens=plan.reference_tokens and plan.micro_batch_tokens)
    peak = ranks.from_main(peak_gib(trainer.recipe, plan, route))
    if peak <= plan.peak_gib:
        return
    needs = f"needs {peak:.3g} GiB where {plan.peak_gib:.3g} was planned, and {plan.budget_gib:.3g} can be used"
    ranks.say(f"This path {needs}.")
    if peak > plan.budget_gib:
        raise OutOfMemory(f"the path that the self-check chose {needs}")


def peak_gib(recipe: Recipe, plan: Plan, route: Route) -> float:
    """The plan's, with what this route holds beyond the planned one."""
    hw = dataclasses.replace(recipe.hw, devices=plan.devices, nodes=plan.nodes)
    machine = hardware.resolve(hw)
    choice = Choice(Strategy(plan.sharding, plan.offload), plan.checkpointing, plan.micro_batch)
    planned = taken = build_step(recipe, machine, choice)
    if route.is_plain:
        plain = dataclasses.replace(recipe, hw=dataclasses.replace(hw, share_prefixes=False))
        taken = build_step(plain, machine, choice)
    head = "full" if route.head == "logits" else taken.head
    taken = dataclasses.replace(taken, head=head, fused_layers=route.fused_layers)
    more = (estimate(taken).peak - estimate(planned).peak) / GIB
    if plan.peak_moment == "sampling":  # Training has room to grow before it sets the peak.
        training = online.while_training(recipe, machine, planned, estimate(planned), plan.share_prefixes)
        return max(plan.peak_gib, training.peak / GIB + more)
    return plan.peak_gib + more

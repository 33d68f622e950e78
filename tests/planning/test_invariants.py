"""What holds for any recipe on any hardware."""

import dataclasses
import functools

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from alignment.planning import hardware
from alignment.planning.planner import choose
from alignment.recipe.compose import Request
from alignment.recipe.schema import ONLINE_STAGES, STAGES

CARDS = hardware.shipped_cards()
seeded = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
requests = st.fixed_dictionaries(
    {
        "stage": st.sampled_from(STAGES),
        "model": st.sampled_from(["opt_350m", "zephyr_gemma", "llama2_70b"]),
        "card": st.sampled_from(CARDS),
        "devices": st.integers(1, 8),
        "nodes": st.integers(1, 3),
        "global_batch": st.integers(1, 300),
        "length": st.integers(64, 8192),
    }
)


@functools.cache
def composed(stage, model, method):
    return Request(stage, [f"model={model}", "hw=cpu"]).compose(method)


def plan_for(stage, model, card, devices, nodes, global_batch, length, method=None, **pins):
    def compose(wanted):
        recipe = composed(stage, model, wanted or method)
        train = dataclasses.replace(recipe.train, global_batch=global_batch, max_length=length)
        return dataclasses.replace(
            recipe, train=train, hw=dataclasses.replace(card, devices=devices, nodes=nodes, **pins)
        )

    return choose(compose)[1]


@seeded
@given(requests)
def test_a_plan_holds_the_global_batch_and_keeps_the_margin(asked):
    plan = plan_for(**asked)
    per_pass = plan.micro_batch * plan.world_size
    assert plan.global_batch == asked["global_batch"]
    assert per_pass * (plan.accumulation - 1) < plan.global_batch <= per_pass * plan.accumulation
    assert sum(plan.memory_gib.values()) == pytest.approx(plan.peak_gib, abs=0.01)
    assert plan.fits == (plan.peak_gib <= plan.budget_gib) == (not plan.refusal)
    assert plan.budget_gib < 0.9 * asked["card"].memory_gib
    assert not plan.offload or plan.method == "qlora"


@seeded
@given(requests)
def test_more_memory_never_gives_a_lesser_method(asked):
    order = ["full", "lora", "qlora"]
    plan, roomier = plan_for(**asked), plan_for(**asked, memory_gib=asked["card"].memory_gib * 1.5)
    assert roomier.fits >= plan.fits
    assert order.index(roomier.method) <= order.index(plan.method)


@seeded
@given(requests, st.sampled_from(["full", "lora"]), st.sampled_from(CARDS))
def test_the_id_does_not_depend_on_the_hardware(asked, method, other_card):
    here = plan_for(**asked, method=method)
    there = plan_for(**asked | {"card": other_card, "devices": 1, "nodes": 1}, method=method)
    assert here.method == there.method == method
    assert here.experiment_id == there.experiment_id


@seeded
@given(requests, st.sampled_from(["ddp", "zero2", "zero3", "fsdp"]), st.booleans())
def test_pins_are_kept(asked, sharding, checkpointing):
    assume(asked["stage"] not in ONLINE_STAGES or sharding in ("ddp", "zero2"))
    plan = plan_for(**asked, sharding=sharding, checkpointing=checkpointing, micro_batch=1, offload=False)
    assert (plan.sharding, plan.checkpointing, plan.micro_batch, plan.offload) == (sharding, checkpointing, 1, False)

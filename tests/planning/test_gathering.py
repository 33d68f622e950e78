"""Plans of the online stages for models whose weights have to be split."""

import dataclasses
import re

import pytest

from alignment.planning import hardware
from alignment.planning.planner import choose, smaller
from alignment.planning.search import weigh
from alignment.planning.settings import Strategy
from alignment.planning.workload import Choice
from alignment.recipe.compose import Request
from tests.support import ROOT
from tests.training.test_same_experiment import needs_deepspeed

GIB = 2**30
LARGE = "model=llama3_3_70b method=lora"


def planned(overrides):
    return choose(Request("grpo", ["hw=a100_80g", "hw.devices=8", *overrides.split()]).compose)


@needs_deepspeed
def test_the_table_in_the_manual_is_what_the_planner_says():
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| (.+) \| (.+) \|$", (ROOT / "docs/hardware.md").read_text(), re.M)
    rows = [row for row in rows if row[1] in ("full", "lora", "qlora")]
    assert len(rows) == 6
    for model, method, *cells in rows:
        for card, cell in zip(("a100_80g", "a100_40g"), cells, strict=True):
            assert cell == described(planned(f"model={model} method={method} hw={card}")[1])


def described(plan):
    text = f"`{plan.sharding}`" + " with offload" * plan.offload
    if plan.gathered_layers is None:
        return text
    traffic = re.search(r"([\d.]+) GiB a token", plan.notes[-1])
    return f"{text}, {float(traffic[1]):.0f} GiB a token" if traffic else f"{text}, gathered once"


@pytest.mark.parametrize("sharding", ["fsdp", pytest.param("zero3", marks=needs_deepspeed)])
def test_as_many_layers_stay_whole_as_fit(sharding):
    recipe, plan = planned(f"{LARGE} hw.sharding={sharding}")
    choice = Choice(Strategy(sharding), plan.checkpointing, plan.micro_batch, plan.gathered_layers + 1)
    assert plan.fits and not weigh(recipe, hardware.resolve(recipe.hw), choice).fits
    assert f"keeps {plan.gathered_layers} of 80 layers whole" in plan.notes[-1]
    pinned = planned(f"{LARGE} hw.sharding={sharding} online.gathered_layers={plan.gathered_layers - 2}")[1]
    layer = 855_654_400 * 2 + plan.trainable_parameters / 80 * 2
    assert plan.memory_gib["gathered"] - pinned.memory_gib["gathered"] == pytest.approx(2 * layer / GIB, abs=0.01)
    assert pinned.experiment_id == plan.experiment_id
    assert not planned(f"{LARGE} hw.sharding={sharding} online.gathered_layers=80")[1].fits


def test_weights_are_not_split_where_whole_ones_fit_and_auto_avoids_gathering_for_every_token():
    plan = planned("model=zephyr method=lora")[1]
    assert (plan.sharding, plan.gathered_layers) == ("ddp", None) and "gathered" not in plan.memory_gib
    assert "once a step" in planned("model=zephyr method=lora hw.sharding=fsdp")[1].notes[-1]
    plan = planned("model=llama3_3_70b")[1]
    assert (plan.method, plan.sharding) == ("qlora", "ddp") and "for every token" in plan.reasons["method=lora"]
    assert planned("model=llama3_3_70b hw.sharding=fsdp")[1].method == "lora"


@needs_deepspeed
def test_the_reference_is_split_and_offloaded_with_the_weights_and_the_reward_is_not(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12}')
    full = f"model=zephyr method=full online.reward={tmp_path}"
    for sharding, width in (("zero2", 2), ("zero3", 2 / 8), ("fsdp", 4 / 8)):
        plan = planned(f"{full} hw.sharding={sharding}")[1]
        assert plan.memory_gib["reference"] == pytest.approx(plan.parameters * width / GIB, abs=1e-3)
        assert plan.memory_gib["reward"] == pytest.approx(124_439_808 * 2 / GIB, abs=1e-3)
    kept, dropped = (planned(f"{full} hw.sharding=zero3 hw.offload=true loss.beta={beta}")[1] for beta in (0.1, 0))
    assert kept.memory_gib["reference"] == 0
    assert kept.host_ram_gib - dropped.host_ram_gib == pytest.approx(kept.parameters * 2 / GIB, abs=0.01)


@needs_deepspeed
def test_vllm_gets_adapters_from_fsdp_where_zero3_would_gather_the_whole_model():
    plan = planned(f"{LARGE} online.vllm=true online.vllm_url=http://localhost:8000")[1]
    assert (plan.fits, plan.sharding, plan.gathered_layers) == (True, "fsdp", None)
    assert plan.reasons["zero3"].startswith("needs 1")


def test_a_retry_keeps_fewer_layers_whole_before_it_changes_the_strategy():
    recipe, plan = planned(LARGE)
    leaner = smaller(recipe, plan)
    assert (leaner.sharding, leaner.offload) == (plan.sharding, False) and leaner.peak_gib < plan.peak_gib
    assert leaner.gathered_layers == plan.gathered_layers * 3 // 4
    recipe = dataclasses.replace(
        recipe, online=dataclasses.replace(recipe.online, gathered_layers=plan.gathered_layers)
    )
    assert getattr(smaller(recipe, plan), "gathered_layers", plan.gathered_layers) == plan.gathered_layers

"""Micro-batches filled to a token budget."""

import dataclasses
import math
import shutil
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, TrainerCallback

from alignment.inputs import stored_inputs
from alignment.models.layout import build_layout
from alignment.planning import budgets
from alignment.planning.planner import choose
from alignment.recipe.compose import Request
from alignment.running.worker import work
from alignment.training import ranks
from alignment.training.build import build
from alignment.training.packing import Budget, Size, pack
from alignment.training.trainer import StepTrainer
from tests.support import ROOT, STAGES, Lab, plan_of
from tests.training.test_same_experiment import alone, assert_same, launched, needs_deepspeed

ULTRAFEEDBACK = ROOT.parent / "shared" / "data" / "ultrafeedback_flat_train.jsonl"
LONGEST = 64
sizes = st.lists(
    st.builds(Size.of, st.integers(0, LONGEST // 2), st.lists(st.integers(1, LONGEST // 2), min_size=2, max_size=2)),
    max_size=40,
)


@given(sizes=sizes, rows=st.integers(1, 4), count=st.integers(1, 4), padded=st.booleans())
def test_every_row_is_taken_once_within_the_budget_and_the_planned_passes(sizes, rows, count, padded):
    budget = Budget(2 * rows * LONGEST, rows, padded, multiple=8 if padded else 1)
    packed = pack(sizes, budget, count)
    assert sorted(index for indices in packed for index in indices) == list(range(len(sizes)))
    assert all(packed) and math.ceil(len(packed) / count) <= math.ceil(len(sizes) / (rows * count))
    for own in ([sizes[index] for index in indices] for indices in packed):
        assert sum(size.tokens for size in own) <= budget.tokens
        assert 2 * len(own) * max(size.longest for size in own) <= budget.slots


def test_ranks_share_rows_that_one_micro_batch_could_hold():
    assert [len(own) for own in pack([Size.of(4, [3, 3])] * 8, Budget(1000), ranks=4)] == [2, 2, 2, 2]


@pytest.fixture
def small_budget(monkeypatch):
    """Room for one row of full length, which several real ones share. Returns the rows in each pass."""
    monkeypatch.setattr(budgets, "_CPU_TOKENS", 1)
    counts, collate = [], StepTrainer.collate
    monkeypatch.setattr(
        StepTrainer, "collate", lambda self, rows, total: (counts.append(len(rows)), collate(self, rows, total))[1]
    )
    return counts


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.sample(1)
def test_the_gradient_is_that_of_pinned_rows(lab, small_budget, stage, shared):
    length = f"train.max_length={72 if shared else 128}"
    run = alone(lab, stage, f"hw.share_prefixes={shared}", length)
    plan = plan_of(run)
    assert plan.micro_batch == 1 and plan.micro_batch_tokens
    assert min(small_budget) >= 1 and max(small_budget) > 1 and len(small_budget) > len(run.metrics())
    pinned = alone(lab, stage, "hw.micro_batch=4", length)
    assert plan_of(pinned).micro_batch_tokens is None
    assert_same(run, pinned)


def test_callbacks_hear_of_each_step_once_however_many_micro_batches_it_has(lab, small_budget):
    events = []
    methods = {name: lambda *_, name=name, **__: events.append(name) for name in ("on_step_begin", "on_step_end")}
    work(lab.opened("sft", "train.global_batch=5"), (type("Listener", (TrainerCallback,), methods)(),))
    assert len(small_budget) > 3 and events == [*methods] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "sharding",
    ["ddp", "fsdp", pytest.param("zero2", marks=needs_deepspeed), pytest.param("zero3", marks=needs_deepspeed)],
)
def test_ranks_with_unequal_numbers_of_micro_batches_take_the_same_steps(lab, small_budget, sharding):
    cases = [(stage, "train.max_length=96") for stage in STAGES] + [("dpo", "method=full", "train.max_length=64")]
    for run, case in zip(launched(lab, ("hw.devices=2", f"hw.sharding={sharding}"), cases), cases, strict=True):
        assert plan_of(run).micro_batch_tokens
        assert_same(run, alone(lab, *case, "hw.micro_batch=4"))


@pytest.mark.parametrize(("sharding", "passes"), [("ddp", [2, 1]), ("fsdp", [2, 2]), ("zero2", [2, 2])])
def test_fillers_only_keep_the_ranks_in_time(lab, monkeypatch, sharding, passes):
    trainer = lab.built("dpo", "hw.micro_batch=1", "train.global_batch=8").trainer
    trainer.plan = dataclasses.replace(trainer.plan, sharding=sharding, accumulation=4)
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    rows = trainer.step_rows(0)
    assert [len(hand) for hand in trainer.dealt(rows[:3])] == passes
    assert trainer.dealt(rows[:1]) == [[rows[:1]], [[]]]


@pytest.mark.parametrize("loss", ["aot", "sft"])
def test_a_loss_across_the_rows_of_a_micro_batch_keeps_its_rows(loss):
    assert (
        choose(Request("dpo", ["model=zephyr", "hw=a100_40g", f"loss.type={loss}"]).compose)[1].micro_batch_tokens
        is None
    )


@pytest.mark.slow
@pytest.mark.skipif(not ULTRAFEEDBACK.exists(), reason="the real data is not here")
def test_zephyrs_micro_batches_are_full_on_ultrafeedback(tmp_path, tiny):
    recipe, planned = choose(Request("dpo", ["model=zephyr", "hw=a100_40g", f"data.path={ULTRAFEEDBACK}"]).compose)
    settings = [
        f"train.{key}={getattr(recipe.train, key)}" for key in ("global_batch", "max_length", "max_prompt_length")
    ]
    # Only lengths matter, so a tiny model stands in, with the real tokenizer that can be had.
    model = shutil.copytree(tiny(vocab_size=49152), tmp_path / "model")
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(model)
    lab = Lab(tmp_path, model, ULTRAFEEDBACK)
    run = lab.opened(
        "dpo",
        f"model.template={recipe.model.template}",
        *(each.replace("None", "null") for each in settings),
    )
    batching = ("micro_batch", "accumulation", "micro_batch_tokens", "reference_tokens")
    plan = dataclasses.replace(plan_of(run), **{key: getattr(planned, key) for key in batching})
    inputs = stored_inputs(run)
    trainer = build(run.recipe(), plan, inputs.origin, inputs.chat, inputs.data, run.folder).trainer
    trainer.reference = defaultdict(float)
    batches = [batch for step in range(trainer.schedule.steps_per_epoch) for batch in trainer.step_batches(step)]
    tokens = [len(build_layout(each["input_ids"].numpy(), each["attention_mask"].numpy()).tokens) for each in batches]
    calls, pairs = sum(1 for _ in trainer.reference_batches()), len(trainer.rows)
    print(f"{pairs} pairs, {len(batches)} passes, {np.mean(tokens) / plan.micro_batch_tokens:.1%} full, {calls} calls")
    assert np.mean(tokens) / plan.micro_batch_tokens >= 0.85 and max(tokens) <= plan.micro_batch_tokens
    assert calls <= math.ceil(pairs / planned.micro_batch) / 5

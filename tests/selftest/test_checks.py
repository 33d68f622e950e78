"""The checks themselves, in this process: what they catch, what they let pass, and what they ask of a GPU."""

import dataclasses
import gc
import json
import math
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trl
from hypothesis import given
from hypothesis import strategies as st

from alignment.inputs import stored_inputs
from alignment.models import grouped, recurrent_kernels
from alignment.models.attention import SegmentAttention
from alignment.planning import hardware
from alignment.planning.planner import choose
from alignment.recipe.schema import METHODS, STAGES
from alignment.selftest import agreement, memory, speed, synthetic, worker
from alignment.selftest.bench import Bench
from alignment.selftest.checks import ON_CPU, ON_GPU, Skipped, all_checks
from alignment.training.trainer import StepTrainer
from tests.support import ROOT
from tests.training.online_support import online_lab

CHECKS = {check.name: check for check in all_checks(2)}
PLENTY = SimpleNamespace(free=2**40)


@pytest.fixture
def bench(tmp_path, lab):
    return Bench(tmp_path, dataclasses.replace(ON_CPU, most_rows=8))


def on_gpu(folder, card):
    return Bench(folder, dataclasses.replace(ON_GPU, hardware=tuple(card.split())))


def with_wrong_attention(monkeypatch, from_tokens):
    """Its output is right, and the gradient of its queries is half of what it should be."""
    right = SegmentAttention.__call__

    def wrong(self, query, *args, **kwargs):
        halved = (query + query.detach()) / 2
        return right(self, halved if len(query) >= from_tokens else query, *args, **kwargs)

    monkeypatch.setattr(SegmentAttention, "__call__", wrong)


def test_every_stage_and_method_is_held_to_the_plain_path():
    compared = [check for check in CHECKS.values() if check.kind == "agreement"]
    assert {check.stage for check in compared} == set(STAGES)
    assert {check.methods[0] for check in compared} == set(METHODS)
    assert len(CHECKS) == len(all_checks(2))


def test_a_kernel_that_the_run_had_to_give_up_fails_the_check(bench, monkeypatch):
    with_wrong_attention(monkeypatch, from_tokens=0)
    result = worker.attempt(bench, CHECKS["agreement/dpo/lora"])
    assert result["status"] == "failed" and "fell back from blocks attention" in result["reason"]
    assert result["figures"]["gradient"]["error"] < 1e-4


def test_a_kernel_that_is_wrong_only_beyond_the_self_checks_rows_fails_it_too(bench, monkeypatch):
    with_wrong_attention(monkeypatch, from_tokens=400)
    result = worker.attempt(bench, CHECKS["agreement/dpo/lora"])
    assert result["figures"]["self_check"]["path"] == result["figures"]["self_check"]["planned"] != "plain"
    assert result["status"] == "failed" and "gradient is off" in result["reason"] and "q_proj" in result["reason"]


def test_a_product_by_the_wrong_expert_fails_its_check(bench, monkeypatch):
    assert worker.attempt(bench, CHECKS["experts"])["status"] == "passed"
    right = grouped._times
    monkeypatch.setattr(grouped, "_times", lambda rows, groups, stack, *more: right(rows, groups, stack.flip(0), *more))
    assert "output differs" in worker.attempt(bench, CHECKS["experts"])["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["agreement/dpo/delta-rule", "agreement/dpo/mamba"])
def test_a_state_that_is_lost_only_after_a_long_prompt_fails_the_check(bench, monkeypatch, name):
    right = recurrent_kernels._node_by_node

    def forgetful(tree, scan, *rows):
        return right(tree, lambda state, *parts: scan(state if tree.size < 400 else None, *parts), *rows)

    assert worker.attempt(bench, CHECKS[name])["status"] == "passed"
    monkeypatch.setattr(recurrent_kernels, "_node_by_node", forgetful)
    assert "gradient is off" in worker.attempt(bench, CHECKS[name])["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHECKS if name.startswith("agreement")])
def test_rounding_to_bf16_passes(tmp_path, name):
    bench = Bench(tmp_path, dataclasses.replace(ON_CPU, hardware=("hw=cpu", "hw.precision=bf16")))
    result = worker.attempt(bench, CHECKS[name])
    assert result["status"] == "passed", result
    assert result["figures"]["loss"]["plain_error"] > 0 or "loo" in name


@pytest.mark.slow
def test_a_wrong_kernel_does_not_hide_behind_bf16(tmp_path, monkeypatch):
    with_wrong_attention(monkeypatch, from_tokens=400)
    bench = Bench(tmp_path, dataclasses.replace(ON_CPU, hardware=("hw=cpu", "hw.precision=bf16")))
    assert "gradient is off" in worker.attempt(bench, CHECKS["agreement/dpo/lora"])["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHECKS if name.startswith("strategy")])
def test_two_ranks_agree_with_one(bench, name):
    result = worker.attempt(bench, CHECKS[name])
    assert result["status"] == "passed", result
    assert (result["figures"]["devices"], f"/{result['figures']['sharding']}-" in name) == (2, True)


def test_memory_that_the_plan_does_not_know_of_fails_the_check(bench, monkeypatch):
    step = StepTrainer.training_step

    def wasteful(self, *args, **kwargs):
        self.ballast = torch.empty(2**23)
        return step(self, *args, **kwargs)

    monkeypatch.setattr(StepTrainer, "training_step", wasteful)
    result = worker.attempt(bench, CHECKS["memory/dpo/small"])
    assert result["status"] == "failed" and "the plan says" in result["reason"]
    assert result["figures"]["measured_gib"] - result["figures"]["planned_gib"] == pytest.approx(1 / 32, rel=0.25)
    assert result["figures"]["micro_batch_tokens"]


def test_memory_is_read_after_two_steps_that_the_loss_scaler_did_not_skip():
    gauge, control, stops = memory._Gauge(), SimpleNamespace(), []
    for norm in (math.inf, math.nan, 1.0, math.inf, 1.0):
        gauge.on_log(None, None, control, {"loss": 0.7, "grad_norm": norm})
        stops.append(control.should_training_stop)
    assert stops == [False] * 4 + [True]


@pytest.mark.slow
def test_trl_running_out_of_memory_or_failing_costs_one_trial_and_a_missed_target_fails_nothing(bench, monkeypatch):
    step, models = trl.DPOTrainer.training_step, []

    def faulty(self, model, *args, **kwargs):
        gc.collect()
        assert all(each() in (None, model) for each in models), "an earlier trial's model is still held"
        models.append(weakref.ref(model))
        if not isinstance(self, StepTrainer):
            assert self.args.n_gpu <= 1
            if not self.args.precompute_ref_log_probs:
                raise RuntimeError("no kernel image\nand more")
            if self.args.per_device_train_batch_size > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return step(self, model, *args, **kwargs)

    monkeypatch.setattr(trl.DPOTrainer, "training_step", faulty)
    folders = list(bench._models(CHECKS["speed/dpo/small"]))  # A tiny model, which is taken for a real one.
    monkeypatch.setattr(bench, "_models", lambda check: folders)
    bench.sizes = dataclasses.replace(bench.sizes, dimensions={})
    result = worker.attempt(bench, dataclasses.replace(CHECKS["speed/dpo/small"], target=1000))
    figures = result["figures"]
    assert result["status"] == "passed" and figures["defaults"] is None, result
    assert result["misses"][0] == "A trial of stock TRL failed: RuntimeError: no kernel image"
    assert "the target is 1000" in result["misses"][1] and figures["micro_batch_tokens"]
    assert [each["micro_batch"] for each in figures["trials"] if each["seconds"]["step"] < math.inf] == [2, 1]
    assert figures["tuned"]["time_against_ours"] > 0 and figures["ours"]["seconds"]["reference"] > 0


def test_a_speed_check_in_which_trl_never_ran_fails_after_one_trial(bench, monkeypatch):
    def broken(*args, **kwargs):
        raise ValueError("no kernel")

    monkeypatch.setattr(speed, "stock_trainer", broken)
    result = worker.attempt(bench, CHECKS["speed/dpo/small"])
    assert result["status"] == "failed" and "nothing to compare with" in result["reason"]
    assert len(result["figures"]["trials"]) == 1


@pytest.mark.slow
def test_tuned_trl_trains_with_fused_norms(bench, monkeypatch):
    training = []
    fused = speed._fused_norm
    monkeypatch.setattr(speed, "_fused_norm", lambda *args: training.append(torch.is_grad_enabled()) or fused(*args))
    with bench.opened(speed.request_for(bench, CHECKS["speed/dpo/small"], 1e9)) as run:
        assert speed._time_stock(bench, run, "sdpa", 8, False, tuned=False).step < math.inf and not training
        assert speed._time_stock(bench, run, "sdpa", 8, False, tuned=True).step < math.inf
    assert set(training) == {False, True}


@given(st.integers(0, 5), st.integers(0, 5), st.integers(-1, 5), st.booleans())
def test_the_search_finds_trls_best_micro_batch_from_any_start(start, best, most, recomputing):
    """`most` is the largest that fits without recomputing. All of these are powers of two."""

    def trial(size, checkpointing):
        fits = checkpointing or size <= 2**most
        return speed.Timing(1.0, 1 + checkpointing + abs(math.log2(size) - best)) if fits else speed.Timing()

    trials, complete = speed.search(
        trial, SimpleNamespace(micro_batch=2**start, checkpointing=recomputing, global_batch=32)
    )
    expected = (2**best, True) if most < 0 else (2 ** min(best, most), False)
    assert complete and min(trials, key=lambda key: trials[key].step) == expected


@pytest.mark.parametrize(("name", "medians"), [("hh", (119, 44, 33)), ("ultrafeedback", (95, 217, 188))])
def test_generated_rows_have_the_lengths_of_the_data_set(bench, name, medians):
    assert np.median(synthetic.drawn_lengths(name, 101, 1024), axis=0).tolist() == list(medians)
    lengths = np.minimum(synthetic.drawn_lengths(name, 8, 128), 60)
    with bench.opened(bench.request(CHECKS["speed/dpo/small"], lengths)) as run:
        rows = stored_inputs(run).data.train
        found = [[len(row[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected")] for row in rows]
    assert sorted(found) == sorted(lengths.tolist())


def test_a_small_gpu_or_disk_gets_a_leaner_method_then_fewer_layers_then_a_reason(tmp_path, monkeypatch):
    def chosen(card, free_gib=1000):
        monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=free_gib * 2**30))
        recipe = on_gpu(tmp_path, card).request(CHECKS["speed/dpo/7b"], np.full((8, 3), 9)).compose()
        return recipe.method, recipe.model.shape.layers

    assert chosen("hw=a100_40g") == ("lora", 32) and chosen("hw=t4") == ("qlora", 32)
    assert chosen("hw=t4 hw.memory_gib=6")[1] < 32 and chosen("hw=a100_40g", free_gib=10) == ("lora", 16)
    with pytest.raises(Skipped, match="Set TMPDIR to a larger disk"):
        chosen("hw=a100_40g", free_gib=1)


@pytest.mark.slow
@pytest.mark.parametrize("card", [card.name for card in hardware.shipped_cards()])
def test_every_shipped_gpu_has_a_plan_for_every_run(tmp_path, monkeypatch, card):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: PLENTY)
    bench, skipped = on_gpu(tmp_path, f"hw={card}"), set()
    for check in (each for each in all_checks(1) if each.stage):
        try:
            if check.kind == "agreement":
                request = agreement.request_for(bench, check).adding("hw.share_prefixes=false", "hw.precision=fp32")
            else:
                request = (
                    memory.request_for(bench, check)
                    if check.kind == "memory"
                    else speed.request_for(bench, check, 1e14)
                )
            assert choose(request.compose)[1].fits, check.name
        except Skipped:
            skipped.add(check.methods[0])
    capability = next(each for each in hardware.shipped_cards() if each.name == card).compute_capability
    assert skipped == {method for method, needs in (("galore", 8.0), ("int8", 7.5)) if capability < needs}


@pytest.mark.slow
def test_the_benchmark_times_the_shipped_configuration(tiny, pairs, tmp_path):
    command = [sys.executable, "scripts/bench_speed.py", "dpo", str(pairs), "--rows", "8", "--repeats", "1"]
    command += ["--columns", "ours,tuned", "--json", str(tmp_path / "out.json"), f"model.path={tiny()}", "hw=cpu"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["ours"]["micro_batch_tokens"] and result["ours"]["paths"] == result["ours"]["planned"] != ["plain"]
    assert result["ours"]["self_check_seconds"] > 0 and "s of self-check" in printed
    assert result["columns"]["ours"]["losses"] == pytest.approx(result["columns"]["tuned"]["losses"], abs=1e-4)


@pytest.mark.slow
def test_the_grpo_benchmark_gives_trl_our_lengths(lab, pairs, tmp_path):
    """The script itself stops if a column's prompts or lengths differ from ours."""
    command = [sys.executable, "scripts/bench_grpo.py", str(pairs), "--rows", "4", "--columns", "tuned,continuous"]
    command += ["--json", str(tmp_path / "out.json"), f"model.path={online_lab(lab).model}", "model.template=zephyr"]
    subprocess.run([*command, "hw=cpu", "train.global_batch=2", "online.max_new_tokens=12"], cwd=ROOT, check=True)
    result = json.loads((tmp_path / "out.json").read_text())
    assert len(result["lengths"]["replies"]) == 32 and len(set(result["lengths"]["replies"])) > 3
    assert all(0 < each["seconds"]["sampling"] < each["seconds"]["step"] for each in result["columns"].values())

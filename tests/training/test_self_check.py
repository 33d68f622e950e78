"""Whole runs through a GPU's code, with right and wrong kernels."""

import json
import re
import subprocess

import pytest
import torch
from kernels import Mode, use_kernel_mapping

from alignment.errors import RunFailed
from alignment.models import fused, head, self_check
from alignment.models.route import Route
from alignment.results.policy import Policy
from alignment.running import launch
from alignment.training import beginning
from tests.stand_in_gpu import A100, FAULTS, T4, as_gpu
from tests.support import ROOT, STAGES, Lab, distance, plan_of, weights_of
from tests.training.test_against_trl import assert_equal, both, lab_for
from tests.training.test_same_experiment import alone, assert_same, needs_deepspeed, opened

HH = ROOT.parent / "shared" / "data" / "hh_helpful_base_test.jsonl"
FASTEST = "varlen attention, triton head, fused layers"


def checked(run):
    return run.record()["self_check"]


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("stage", "family", "capability", "operator"),
    [
        ("dpo", "llama", A100, "flash"),
        ("dpo", "mistral", T4, "efficient"),
        ("sft", "mistral", A100, "flash"),
        ("reward", "llama", T4, "efficient"),
        ("kto", "gemma2", A100, None),
    ],
)
def test_a_gpus_kernels_give_the_steps_of_stock_trl(tmp_path, tiny, stage, family, capability, operator):
    with as_gpu(capability) as operators:
        assert_equal(*both(lab_for(tmp_path, tiny, family, stage), stage, "train.max_steps=2"))
    outcome = json.loads((tmp_path / "run0" / "run.json").read_text())["self_check"]
    assert outcome["path"] == outcome["planned"]
    assert set(operators.calls) == ({operator, f"{operator} backward"} if operator else set())


@pytest.mark.slow
@pytest.mark.skipif(not HH.exists(), reason="the real data is not here")
def test_ten_dpo_steps_of_the_real_model_on_real_data_through_a_gpus_code(tmp_path):
    lab = Lab(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", HH)
    settings = ("model.template=null", "train.max_steps=10", "train.lr=1e-5", "lora.r=16", "train.max_length=512")
    with as_gpu() as operators:
        ours, theirs = both(lab, "dpo", *settings, "eval.enabled=false", micro_batch=1)
    record = json.loads((tmp_path / "run0" / "run.json").read_text())
    errors = [distance(*pair) for pair in zip(ours.gradients, theirs.gradients, strict=True)]
    curves = [[line["loss"] for line in trace.losses] for trace in (ours, theirs)]
    print(record["self_check"], operators.calls, curves, errors)
    assert record["self_check"]["path"] == FASTEST and len(errors) == 10
    # Two passes are the self-check's. The rest show that a micro-batch held several pairs.
    assert operators.calls["flash backward"] < 30 * 20
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert max(errors) < 1e-4


@pytest.mark.sample(1)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_attention_kernel_is_given_up_and_the_run_ends_right(lab, capsys, fault):
    with as_gpu(flash=fault):
        run = alone(lab, "dpo")
    assert (checked(run)["planned"], checked(run)["path"]) == (FASTEST, FASTEST.replace("varlen", "efficient"))
    assert "varlen attention fails on its own" in checked(run)["tried"][0]["reason"]
    assert "Taking a safer path (efficient attention" in "".join(capsys.readouterr())
    assert_same(run, alone(lab, "dpo", "hw.share_prefixes=false"))


def test_with_both_fused_kernels_wrong_attention_is_written_out(lab):
    with as_gpu(flash="raises", efficient="misaligned"):
        run = alone(lab, "reward")
    assert checked(run)["path"] == "tiles attention, fused layers"
    assert_same(run, alone(lab, "reward"))


def test_a_head_that_does_not_compile_is_given_up(lab, monkeypatch):
    def no_compiler(*args):
        raise RuntimeError("Failed to find C compiler.\nPlease specify via CC environment variable.")

    monkeypatch.setattr(head, "ChunkedLogProbFunction", type("Broken", (), {"apply": no_compiler}))
    with as_gpu():
        run = alone(lab, "sft")
    assert checked(run)["path"] == FASTEST.replace("triton", "blocks")
    assert checked(run)["tried"][0]["reason"].endswith("RuntimeError: Failed to find C compiler.")


def test_a_fused_layer_with_a_wrong_gradient_is_given_up(lab, monkeypatch):
    expected, backward = alone(lab, "kto"), fused._RmsNorm.backward
    monkeypatch.setattr(fused._RmsNorm, "backward", lambda ctx, upstream: backward(ctx, 1.02 * upstream))
    run = alone(lab, "kto")
    assert checked(run)["path"] == "blocks attention, blocks head"
    assert "gradients differ" in checked(run)["tried"][0]["reason"]
    assert_same(run, expected)


@pytest.mark.sample(2)
@pytest.mark.parametrize("stage", STAGES)
def test_a_model_whose_tokens_also_meet_outside_attention_takes_the_plain_path(lab, monkeypatch, stage):
    from transformers.models.llama.modeling_llama import LlamaMLP

    monkeypatch.setenv("XDG_CACHE_HOME", str(lab.folder / "cache"))  # The same weights now give another reference.
    forward = LlamaMLP.forward
    earlier = lambda hidden: torch.nn.functional.pad(hidden, (0, 0, 1, -1))  # noqa: E731
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, hidden: forward(self, hidden + earlier(hidden)))
    run = alone(lab, stage)
    assert (checked(run)["path"], run.record()["fast_path"]) == ("plain", False)
    assert_same(run, alone(lab, stage, "hw.share_prefixes=false"))


def test_a_plain_path_that_the_plan_has_no_room_for_gets_a_leaner_plan(lab, tiny, monkeypatch, capsys):
    monkeypatch.setattr(self_check.kernel_check, "attention_fault", lambda *_: "it is wrong")
    lab.model, long = tiny("gemma2"), "train.max_length=512"  # Its own attention holds every score.
    fast, plain = (plan_of(lab.opened("dpo", long, f"hw.share_prefixes={shared}")) for shared in (True, False))
    assert plain.micro_batch == fast.micro_batch > 1 and plain.peak_gib > 1.5 * fast.peak_gib
    room = fast.capacity_gib - (fast.budget_gib - 0.9 * plain.peak_gib) / (1 - fast.margin)
    run = lab.train("dpo", long, f"hw.memory_gib={room}")
    needs = re.findall(r"This path needs ([\d.]+) GiB", capsys.readouterr().out)
    assert [*map(float, needs)] == pytest.approx([plain.peak_gib, plain.peak_gib / 2], rel=0.05)
    assert (plan_of(run).micro_batch, run.record()["fast_path"]) == (fast.micro_batch // 2, False)
    pinned = (f"hw.micro_batch={fast.micro_batch}", "hw.checkpointing=false")
    with pytest.raises(RunFailed, match="the path that the self-check chose needs"):
        lab.train("dpo", long, f"hw.memory_gib={room}", *pinned)


def hub_silu(factor):
    class Silu(torch.nn.Module):
        def forward(self, input):
            used.append(True)
            return factor * torch.nn.functional.silu(input)

    used, repository = [], type("Repository", (), {"load": lambda self: Silu})()
    return used, use_kernel_mapping({"SiLU": {"cpu": {Mode.TRAINING: repository}}})


@pytest.mark.parametrize(("factor", "path"), [(1.0, f"{FASTEST}, Hub kernels"), (1.1, FASTEST)])
def test_the_hubs_kernels_are_used_in_training_if_they_are_right(lab, monkeypatch, factor, path):
    (used, mapping), expected, choose = hub_silu(factor), alone(lab, "dpo"), beginning.choose_route
    monkeypatch.setattr(beginning, "choose_route", lambda harness: (choose(harness), used.clear())[0])
    with as_gpu(), mapping:
        run = alone(lab, "dpo")
    assert (checked(run)["planned"], checked(run)["path"]) == (f"{FASTEST}, Hub kernels", path)
    assert bool(used) == (factor == 1)
    assert_same(run, expected)


@pytest.mark.parametrize(("family", "shared"), [("llama", True), ("llama", False), ("phi3", True)])
def test_a_gpu_without_the_hubs_kernels_or_a_network_trains_without_them(lab, tiny, monkeypatch, family, shared):
    def absent(self):
        asked.append(True)
        raise ValueError("Version 1 of 'kernels-community/activation' is not available in the local cache")

    lab.model, asked, repository = tiny(family), [], type("Repository", (), {"load": absent})()
    expected = alone(lab, "sft", f"hw.share_prefixes={shared}")
    with as_gpu(), use_kernel_mapping({"SiLU": {"cpu": repository}}):
        assert_same(alone(lab, "sft", f"hw.share_prefixes={shared}"), expected)
    assert bool(asked) == shared


def test_an_architecture_on_the_plain_path_keeps_the_hubs_kernels(lab, tiny):
    lab.model, (used, mapping) = (
        tiny("xglm", activation_function="silu", num_layers=2, attention_heads=4),
        hub_silu(1.0),
    )
    with as_gpu(), mapping:
        assert checked(lab.train("sft", "eval.enabled=false"))["path"] == "plain" and used


def test_a_lack_of_memory_is_no_fault_of_a_kernel(lab, monkeypatch):
    def exhausted(*args):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    monkeypatch.setattr(self_check.kernel_check, "attention_fault", exhausted)
    with pytest.raises(RunFailed, match="Out of memory"):
        lab.train("sft")


def test_tf32_is_coarse_whatever_turned_it_on(lab, monkeypatch):
    recipe = lab.opened("sft").recipe()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert not self_check.rounds_coarsely(recipe, "fp32")
    with torch.backends.flags(fp32_precision="tf32"):
        assert self_check.rounds_coarsely(recipe, "fp32")


def test_a_kernel_that_crashes_the_gpu_is_left_out_at_the_next_start(lab, monkeypatch, tmp_path):
    def poisoned(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with as_gpu(flash="raises") as operators:
        with monkeypatch.context() as patch, pytest.raises(RunFailed, match="crashed .*same command again"):
            patch.setattr(self_check, "_wait_for", poisoned)
            lab.train("dpo", name="run")
        operators.calls.clear()
        run = lab.train("dpo", name="run")
    assert "flash" not in operators.calls
    assert "crashed here before" in checked(run)["tried"][0]["reason"]


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        ("dpo", ()),
        ("sft", ("method=full", "train.dropout=true", "hw.checkpointing=true")),
        ("reward", ("lora.dropout=0.2", "train.dropout=true", "hw.precision=bf16")),
        ("kto", ("method=galore", "galore.rank=4", "galore.layerwise=true")),
        ("sft", ("method=mezo",)),
    ],
)
@pytest.mark.sample(2)
def test_the_check_leaves_no_trace(lab, tiny, monkeypatch, stage, settings):
    lab.model = tiny(attention_dropout=0.1)
    run = lab.train(stage, *settings)
    assert [each["passed"] for each in checked(run)["tried"]] == [True]
    unchecked = self_check.Outcome(*2 * [Route("blocks")], [])
    monkeypatch.setattr(beginning, "choose_route", lambda harness: unchecked)
    other = lab.train(stage, *settings)
    assert run.metrics() == other.metrics()
    assert distance(weights_of(run), weights_of(other)) == 0


def test_evaluation_on_another_machine_does_not_trust_its_kernels(lab, capsys):
    from alignment.models.scoring import Answer

    run, answers = lab.train("dpo"), [Answer.after([3, 4, 5], [6, 7]), Answer.after([3, 4, 5], [8, 9, 10])]
    with as_gpu(flash="misaligned"):
        found = Policy.trained(run).score(answers)
    assert "Taking a safer path" in capsys.readouterr().err
    assert found == pytest.approx(Policy.trained(run).score(answers), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["misaligned", "raises"])
@pytest.mark.parametrize(
    "sharding",
    ["ddp", "fsdp", pytest.param("zero2", marks=needs_deepspeed), pytest.param("zero3", marks=needs_deepspeed)],
)
def test_all_ranks_give_up_a_kernel_that_is_wrong_on_one(lab, sharding, fault):
    cases = [("dpo", "method=lora", "model.template=chatml"), ("sft", "method=full")]
    runs = [opened(lab, *case, "hw.devices=2", f"hw.sharding={sharding}", "train.max_length=1024") for case in cases]
    (runs[0].folder / "runs.txt").write_text("\n".join(str(run.folder) for run in runs))
    plan, hw = plan_of(runs[0]), runs[0].recipe().hw
    command = [word.replace(launch.WORKER, "tests.stand_in_worker") for word in launch.command(runs[0], plan, hw)]
    subprocess.run(command, env=launch.environment(plan, hw) | {"FAULT": fault}, cwd=ROOT, check=True, timeout=900)
    for run, case in zip(runs, cases, strict=True):
        assert checked(run)["path"] == checked(run)["planned"].replace("varlen", "efficient")
        assert_same(run, alone(lab, *case, "train.max_length=1024"))


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["fsdp", pytest.param("zero2", marks=needs_deepspeed)])
def test_sharded_ranks_start_again_without_a_layer_that_raises_on_one(lab, monkeypatch, tmp_path, capsys, sharding):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(launch, "WORKER", "tests.crashing_layer_worker")
    run = lab.train("dpo", "hw.devices=2", f"hw.sharding={sharding}")
    assert "crashed (RuntimeError: no kernel image). Starting again" in capsys.readouterr().out
    assert checked(run)["path"] == checked(run)["planned"].removesuffix(", fused layers") != checked(run)["planned"]
    assert [line["loss"] for line in run.metrics()] == pytest.approx(
        [line["loss"] for line in lab.train("dpo").metrics()], rel=1e-4
    )

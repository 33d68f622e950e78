"""Each step's gradient depends on the recipe alone: not on micro-batch, ranks or sharding."""

import importlib.util
import subprocess

import pytest
import torch

from alignment.running import launch
from tests.recording_worker import record
from tests.support import ROOT, STAGES, distance, load_plainly, plan_of, weights_of, without_ties

# 11 pairs in steps of 5 end with a lone row. KTO's 22 rows in steps of 7 do too.
BATCH = {"sft": 5, "reward": 5, "dpo": 5, "kto": 7}
# Adam multiplies the rounding of a gradient near 0 by rate over epsilon, and the next step's gradient inherits that.
ADAM = ("trl.adam_beta1=0.0", "train.adam_epsilon=1e-4", "train.lr=1e-4")
RECORDING = (*ADAM, "train.max_grad_norm=0.5", "train.weight_decay=0.1")
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="deepspeed is not installed")


def opened(lab, stage, *overrides):
    return lab.opened(stage, f"train.global_batch={BATCH[stage]}", *RECORDING, *overrides)


def alone(lab, stage, *overrides):
    record(run := opened(lab, stage, *overrides))
    return run


def assert_same(run, baseline):
    label = f"{run.record()['stage']} {run.record()['method']}"
    ours, theirs = (torch.load(each.folder / "gradients.pt") for each in (run, baseline))
    assert len(theirs) >= 3
    for step, (mine, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert distance(mine, expected) < 1e-5, f"{label}, step {step}"
    assert distance(weights_of(run), weights_of(baseline)) < 1e-5, label
    for mine, expected in zip(run.metrics(), baseline.metrics(), strict=True):
        assert without_ties(mine) == pytest.approx(without_ties(expected), rel=1e-3, abs=1e-4), label


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.sample(2)
def test_micro_batch_changes_nothing(lab, stage, method):
    baseline = alone(lab, stage, f"method={method}", "hw.micro_batch=4")
    assert_same(alone(lab, stage, f"method={method}", "hw.micro_batch=1"), baseline)
    assert_same(alone(lab, stage, f"method={method}", "hw.micro_batch=2", "hw.checkpointing=true"), baseline)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.sample(2)
def test_the_plain_path_takes_the_same_steps(lab, stage):
    assert_same(alone(lab, stage, "hw.share_prefixes=false", "hw.micro_batch=2"), alone(lab, stage, "hw.micro_batch=4"))


def test_packed_rows_take_the_same_steps_on_either_path(lab):
    packed = ("train.packing=true", "train.global_batch=2", "train.max_length=128", "train.epochs=2")
    baseline = alone(lab, "sft", *packed, "hw.micro_batch=1")
    assert_same(alone(lab, "sft", *packed, "hw.micro_batch=2"), baseline)
    assert_same(alone(lab, "sft", *packed, "hw.micro_batch=2", "hw.share_prefixes=false"), baseline)


def launched(lab, hardware, cases, worker="tests.recording_worker"):
    runs = [opened(lab, stage, *case, *hardware) for stage, *case in cases]
    (runs[0].folder / "runs.txt").write_text("\n".join(str(run.folder) for run in runs))
    plan, hw = plan_of(runs[0]), runs[0].recipe().hw
    command = [word.replace(launch.WORKER, worker) for word in launch.command(runs[0], plan, hw)]
    subprocess.run(command, env=launch.environment(plan, hw), cwd=ROOT, check=True, timeout=900)
    return runs


def compare_launched(lab, hardware, cases):
    for run, (stage, *case) in zip(launched(lab, hardware, cases), cases, strict=True):
        assert_same(run, alone(lab, stage, *case, "hw.micro_batch=4"))
        assert all(value.isfinite().all() for value in load_plainly(run).state_dict().values())


@pytest.mark.parametrize(
    ("sharding", "devices"),
    [pytest.param("ddp", 3, marks=pytest.mark.slow), pytest.param("zero3", 2, marks=needs_deepspeed), ("fsdp", 2)],
)
def test_a_sample_of_strategies(lab, sharding, devices):
    cases = [("sft", "method=full"), ("reward", "method=lora"), ("dpo", "method=qlora"), ("kto", "method=full")]
    cases += [("dpo", "hw.share_prefixes=false")]  # There DDP looks for unused weights.
    cases = {"zero3": cases[:2], "fsdp": cases[2:4]}.get(sharding, cases)  # The next test has every pairing.
    compare_launched(lab, (f"hw.devices={devices}", f"hw.sharding={sharding}", "hw.micro_batch=2"), cases)


@pytest.mark.slow
@pytest.mark.parametrize(
    "hardware",
    [
        "ddp hw.devices=2",
        "ddp hw.devices=3",
        "fsdp hw.devices=2",
        pytest.param("zero2 hw.devices=2", marks=needs_deepspeed),
        pytest.param("zero3 hw.devices=2", marks=needs_deepspeed),
        pytest.param("zero2 hw.devices=2 hw.offload=true", marks=needs_deepspeed),
        pytest.param("zero3 hw.devices=2 hw.offload=true", marks=needs_deepspeed),
    ],
)
def test_every_strategy(lab, tiny, hardware):
    from tests.support import Lab

    earlier = Lab(lab.folder / "earlier", tiny(tie_word_embeddings=True), lab.data).train("sft")
    cases = [(stage, f"method={method}") for stage in STAGES for method in ("full", "lora")]
    cases += [("dpo", "method=qlora"), ("dpo", "hw.checkpointing=true")]
    cases += [
        ("sft", f"method={method}", f"model.path={tiny(tie_word_embeddings=True)}") for method in ("full", "lora")
    ]
    cases += [("dpo", f"method={method}", f"model.path={earlier.folder}") for method in ("full", "lora")]
    sized = [(*case, f"hw.micro_batch={(1, 2, 4)[number % 3]}") for number, case in enumerate(cases)]
    compare_launched(lab, f"hw.sharding={hardware}".split(), sized)


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("sharding", ["zero2", "zero3"])
def test_deepspeed_in_bf16_keeps_the_reference_and_a_tiny_update(lab, sharding):
    hardware = ("hw.devices=2", f"hw.sharding={sharding}", "hw.precision=bf16", "hw.micro_batch=1", "train.lr=5e-7")
    for run in launched(lab, hardware, [("dpo", "method=full"), ("kto", "method=lora")]):
        # Rounded to bf16, a reference of about -60 would be off by up to 0.25, and these rewards by a tenth of that.
        assert abs(run.metrics()[0]["rewards/chosen"]) < 1e-3
        assert any(not torch.equal(value, value.bfloat16().float()) for value in weights_of(run).values())

"""A run that is killed in the midst of a step's updates resumes to the same bits, on one rank and on two."""

import subprocess
import sys

import pytest

from alignment import api, checkpoints
from alignment.running import launch
from tests.running.test_resume import assert_identical
from tests.support import ROOT, distance, plan_of, weights_of
from tests.training.online_support import online_lab
from tests.training.test_ppo import pipeline
from tests.training.test_same_experiment import needs_deepspeed

WORKER = "tests.killed_worker"
SETTINGS = "train.max_steps=4 train.save_steps=2 train.lr=3e-3 lora.dropout=0.1 online.epochs=2 online.mini_batches=2"
ADAPTING = "ppo.kl_target=1e-3 ppo.kl_horizon=24 ppo.value_lr=1e-2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "ppo none lora ppo.value=reward",
        "grpo none full",
        "ppo ddp full",
        "ppo fsdp lora ppo.value=reward online.gathered_layers=1",
        pytest.param("ppo zero2 lora", marks=needs_deepspeed),
        pytest.param("ppo zero3 full ppo.value=reward hw.precision=bf16", marks=needs_deepspeed),
        pytest.param("ppo zero3 lora hw.precision=bf16 hw.offload=true", marks=needs_deepspeed),
    ],
)
def test_a_killed_run_resumes_to_the_same_bits_and_its_checkpoint_exports(lab, case):
    stage, sharding, method, *more = case.split()
    online, alone = online_lab(lab), sharding == "none"
    settings = [*(pipeline(online)[0] if "ppo.value=reward" in more else ()), *SETTINGS.split(), *more]
    settings += [f"method={method}", f"hw.sharding={sharding}", f"hw.devices={1 if alone else 2}"]
    settings += ADAPTING.split() * (stage == "ppo")
    unbroken, run = (online.opened(stage, *settings, name=name) for name in ("unbroken", "run"))
    (run.folder / "runs.txt").write_text(f"{unbroken.folder}\n{run.folder}")
    plan, hw = plan_of(run), run.recipe().hw
    command = [sys.executable, "-m", WORKER, run.folder] if alone else launch.command(run, plan, hw)
    command = [str(word).replace(launch.WORKER, WORKER) for word in command]
    assert subprocess.run(
        command, env=None if alone else launch.environment(plan, hw), cwd=ROOT, timeout=900
    ).returncode
    checkpoint = checkpoints.last_whole(run.checkpoints)[0]
    assert unbroken.model.exists() and not run.model.exists() and checkpoint.step == 2

    api.export(checkpoint.folder, online.folder / "early")
    online.train(stage, *settings, name="run")
    assert_identical(run, unbroken)
    api.export(run.folder, online.folder / "last")
    assert 0 < distance(weights_of(online.folder / "early"), weights_of(online.folder / "last")) < 0.5

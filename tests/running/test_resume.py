import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from alignment import checkpoints
from alignment.errors import RunFailed, UserError
from alignment.running import jobs, launch, worker
from alignment.runs import Run
from alignment.training import state
from tests.support import ROOT, STAGES, distance, weights_of, write_pairs

LONGER = ("train.max_steps=7", "train.save_steps=2", "lora.dropout=0.1", "train.warmup_ratio=0.3")


class At(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


@pytest.fixture
def interrupt(lab, monkeypatch):
    """Trains the run named `run` until `action` happens at `step`. By default that is a request to stop."""

    def train(stage, *overrides, step=5, action=lambda: os.kill(os.getpid(), signal.SIGTERM)):
        work = worker.work
        with monkeypatch.context() as patch:
            patch.setattr(worker, "work", lambda run: work(run, (At(step, action),)))
            return lab.train(stage, *LONGER, *overrides, name="run", status=jobs.STOPPED)

    return train


def assert_identical(run, unbroken):
    ours, theirs = weights_of(run), weights_of(unbroken)
    assert ours and all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert run.metrics() == unbroken.metrics()


def snapshot(run):
    return {file: file.read_bytes() for file in run.folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("method", ["full", "qlora"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.sample(2)
def test_a_stopped_run_resumes_to_the_same_bits(lab, interrupt, capsys, stage, method):
    run = interrupt(stage, f"method={method}")
    assert run.record()["status"] == "interrupted"
    assert [folder.name for folder in sorted(run.checkpoints.iterdir())] == ["step-000004", "step-000005"]
    assert {file.suffix for file in run.checkpoints.rglob("*.*")} == {".safetensors", ".json"}
    lab.train(stage, *LONGER, f"method={method}", name="run")
    assert "Resuming from step 5" in capsys.readouterr().out
    assert_identical(run, lab.train(stage, *LONGER, f"method={method}"))


@pytest.mark.parametrize("optimizer", ["rmsprop", "adafactor", "adamw_8bit", "paged_adamw_32bit"])
@pytest.mark.sample(2)
def test_other_optimizers_resume_to_the_same_bits(lab, interrupt, optimizer):
    settings = ("method=full", f"train.optimizer={optimizer}")
    interrupt("sft", *settings)
    assert_identical(lab.train("sft", *LONGER, *settings, name="run"), lab.train("sft", *LONGER, *settings))


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_each_signal_saves_at_the_next_step(interrupt, number):
    run = interrupt("sft", step=3, action=lambda: os.kill(os.getpid(), number))
    assert checkpoints.last_whole(run.checkpoints)[0].step == 3


def test_checkpoints_by_minutes(interrupt):
    run = interrupt("sft", "train.save_steps=null", "train.save_minutes=1e-9", "train.keep_checkpoints=9", step=3)
    assert len(list(run.checkpoints.iterdir())) == 3


def truncate(file):
    file.write_bytes(file.read_bytes()[:-40])


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "name", "reason"),
    [
        (truncate, "weights-00000.safetensors", "is damaged"),
        (flip_a_bit, "weights-00000.safetensors", "is damaged"),
        (os.remove, "optimizer-00000.safetensors", "is missing"),
        (truncate, "manifest.json", "is missing or damaged"),
        (lambda file: file.write_bytes(b"code"), "extra.pt", "was not written by this run"),
    ],
)
@pytest.mark.sample(1)
def test_a_damaged_checkpoint_is_named_and_passed_over(lab, interrupt, capsys, damage, name, reason):
    run = interrupt("dpo")
    damage(run.checkpoints / "step-000005" / name)
    lab.train("dpo", *LONGER, name="run")
    printed = capsys.readouterr().out
    assert f"Passing over checkpoint step-000005: {name} {reason}" in printed
    assert "Resuming from step 4" in printed
    assert_identical(run, lab.train("dpo", *LONGER))


def test_a_full_disk_in_a_save_leaves_the_earlier_checkpoint(lab, interrupt, monkeypatch, capsys):
    def fill(tensors, file):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="step 4 .*No space left.*intact"):
        interrupt("dpo", "train.keep_checkpoints=1", step=3, action=lambda: patch.setattr(state, "save_file", fill))
    run = Run(lab.folder / "run")
    assert run.record()["status"] == "failed"
    assert [folder.name for folder in run.checkpoints.iterdir()] == ["step-000002"]
    lab.train("dpo", *LONGER, name="run")
    assert "Resuming from step 2" in capsys.readouterr().out
    assert_identical(run, lab.train("dpo", *LONGER))


def test_disk_space_is_checked_before_the_first_step(lab, monkeypatch):
    usage = shutil.disk_usage(lab.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=1000))
    with pytest.raises(UserError, match="GiB of disk"):
        lab.train("sft", "method=full")


def test_a_run_resumes_with_another_micro_batch(lab, interrupt):
    steady = ("lora.dropout=0", "train.adam_epsilon=1e-4")
    interrupt("kto", *steady, "hw.micro_batch=4")
    run = lab.train("kto", *LONGER, *steady, "hw.micro_batch=1", name="run")
    assert distance(weights_of(run), weights_of(lab.train("kto", *LONGER, *steady))) < 1e-5


def test_deepspeed_shards_refuse_other_hardware_and_touch_nothing(lab, interrupt):
    run = interrupt("sft")
    manifest = run.checkpoints / "step-000005" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sharding": "zero3", "world_size": 2}))
    before = snapshot(run)
    with pytest.raises(UserError, match="Resume with hw.sharding=zero3 on 2"):
        lab.train("sft", *LONGER, name="run")
    assert snapshot(run) == before


def test_a_changed_recipe_data_or_model_is_refused_with_the_difference(lab, interrupt, tmp_path):
    lab.data, lab.model = write_pairs(tmp_path / "own.jsonl", 11), shutil.copytree(lab.model, tmp_path / "own")
    run = interrupt("dpo")
    before = snapshot(run)
    with pytest.raises(UserError, match="train.lr: was 0.001, now 0.002"):
        lab.train("dpo", *LONGER, "train.lr=2e-3", name="run")
    flip_a_bit(lab.model / "model.safetensors")
    with pytest.raises(UserError, match="starting model has changed"):
        lab.train("dpo", *LONGER, name="run")
    write_pairs(lab.data, 12)
    with pytest.raises(UserError, match="data has changed.*11 rows.*12 rows"):
        lab.train("dpo", *LONGER, name="run")
    assert snapshot(run) == before


def test_a_resume_keeps_the_method_that_auto_came_to(lab, interrupt):
    interrupt("sft", "method=qlora")
    assert lab.train("sft", *LONGER, "method=auto", name="run").record()["method"] == "qlora"


def test_a_finished_run_is_left_as_it_is(lab, capsys):
    run = lab.train("sft", name="run")
    before = snapshot(run)
    lab.train("sft", name="run")
    with pytest.raises(UserError, match="different recipe"):
        lab.train("sft", "train.seed=1", name="run")
    assert snapshot(run) == before
    assert "left as it is" in capsys.readouterr().out


def test_a_run_that_never_took_a_step_can_be_corrected_in_place(lab):
    with pytest.raises(UserError, match="qq_proj"):
        lab.train("sft", "lora.targets=[qq_proj]", name="run")
    assert lab.train("sft", "lora.targets=[q_proj]", name="run").record()["status"] == "finished"


def test_two_processes_cannot_share_a_directory(lab):
    with Run(lab.folder / "run").locked(), pytest.raises(UserError, match="Another process"):
        lab.train("sft", name="run")


def test_a_folder_that_is_not_a_run_is_never_written_to(lab):
    (lab.folder / "run" / "model").mkdir(parents=True)
    with pytest.raises(UserError, match="is not a run"):
        lab.train("sft", name="run")
    assert [path.name for path in (lab.folder / "run").iterdir()] == ["model"]


def test_running_out_of_memory_replans_with_the_same_global_batch(lab, monkeypatch):
    from alignment.training.trainer import StepTrainer

    compute_loss = StepTrainer.compute_loss

    def small_card(self, model, inputs, *args, **kwargs):
        if self.state.global_step == 3 and self.plan.micro_batch > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return compute_loss(self, model, inputs, *args, **kwargs)

    settings = (*LONGER, "lora.dropout=0", "train.adam_epsilon=1e-4")
    unbroken = lab.train("dpo", *settings)
    monkeypatch.setattr(StepTrainer, "compute_loss", small_card)
    run = lab.train("dpo", *settings)
    plan = json.loads(run.plan_file.read_text())
    assert (plan["micro_batch"], plan["accumulation"]) == (2, 2)
    assert plan["measured_peak_gib"] > 0
    assert distance(weights_of(run), weights_of(unbroken)) < 1e-5


@pytest.mark.slow
def test_the_short_stress_test():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/stress_resume.py", "--short"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def stop_launched(lab, *overrides):
    """Signals the front end of a launched run once it is training."""
    run = Run(lab.folder / "run")
    done = len(run.metrics())
    with subprocess.Popen(
        [sys.executable, "-m", "alignment", "dpo", *lab.overrides(*overrides, name="run")]
    ) as process:
        while len(run.metrics()) <= done and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
        assert process.wait(300) == jobs.STOPPED


@pytest.mark.slow
def test_a_run_moves_between_strategies_and_device_counts(lab):
    settings = ("method=full", "train.max_steps=40", "train.lr=1e-4", "train.adam_epsilon=1e-4")
    stop_launched(lab, *settings, "hw.devices=2", "hw.sharding=fsdp")
    stop_launched(lab, *settings, "hw.devices=3", "hw.sharding=ddp")
    stop_launched(lab, *settings, "hw.devices=2", "hw.sharding=fsdp")
    run, unbroken = lab.train("dpo", *settings, name="run"), lab.train("dpo", *settings)
    assert [line["step"] for line in run.metrics()] == list(range(1, 41))
    assert distance(weights_of(run), weights_of(unbroken)) < 1e-5


@pytest.mark.slow
def test_two_nodes_on_loopback(lab):
    settings = ("method=full", "train.adam_epsilon=1e-4")
    nodes = ("hw.nodes=2", "hw.address=127.0.0.1", f"hw.port={launch._free_port()}")
    command = [sys.executable, "-m", "alignment", "kto", *lab.overrides(*settings, *nodes, name="run")]
    processes = [subprocess.Popen([*command, f"hw.node_rank={rank}"]) for rank in (1, 0)]
    assert [process.wait(300) for process in processes] == [0, 0]
    run, alone = Run(lab.folder / "run"), lab.train("kto", *settings)
    assert distance(weights_of(run), weights_of(alone)) < 1e-5
    for ours, theirs in zip(run.metrics(), alone.metrics(), strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["ddp", "zero3"])
def test_the_accelerate_configs_work_by_hand(lab, sharding):
    settings = ("train.adam_epsilon=1e-4", "data.eval_fraction=0.2")
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        f"accelerate_configs/{sharding}.yaml",
    ]
    command += ["--num_processes", "2", "--main_process_port", str(launch._free_port()), "scripts/dpo.py"]
    variables = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    subprocess.run([*command, *lab.overrides(*settings, name="run")], cwd=ROOT, env=variables, check=True, timeout=300)
    run, alone = Run(lab.folder / "run"), lab.train("dpo", *settings)
    assert json.loads(run.plan_file.read_text())["sharding"] == sharding
    assert distance(weights_of(run), weights_of(alone)) < 1e-5
    ours, theirs = (json.loads(each.eval_file.read_text()) for each in (run, alone))
    assert (ours["accuracy"], ours["margin"]) == pytest.approx((theirs["accuracy"], theirs["margin"]), abs=1e-4)


@pytest.mark.slow
def test_a_failure_on_one_rank_ends_them_all_with_one_message(lab):
    overrides = lab.overrides("hw.devices=2", "lora.targets=[nope]")
    done = subprocess.run(
        [sys.executable, "-m", "alignment", "sft", *overrides], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 2
    assert done.stderr.count("error:") == 1 and "nope" in done.stderr
    assert "Traceback" not in done.stdout + done.stderr

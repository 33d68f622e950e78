"""A rank's death is a failure and never a stop; a request to stop is never a failure."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from alignment import checkpoints, signals
from alignment.errors import OutOfMemory, RunFailed, Stopped
from alignment.recipe.compose import Request
from alignment.running import jobs, launch, sweeps, worker
from alignment.runs import Run
from alignment.training.beginning import Beginning
from tests.support import ROOT, plan_of

FAULTY = "tests.running.faulty_rank"
FRONT_END = f"from alignment.running import launch; launch.WORKER = '{FAULTY}'; import alignment.__main__"
SETTINGS = ("train.max_steps=6", "train.save_steps=2")
# A rank with no libraries, which waits in C as NCCL's caller does.
BARE_RANK = """
import ctypes, pathlib, sys
from alignment import signals
signals.listen_as_rank(pathlib.Path(sys.argv[1]))
print("listening", flush=True)
ctypes.CDLL(None).sleep(3600)
"""


@pytest.fixture
def start():
    """Starts Python, and leaves nothing of it behind."""
    with contextlib.ExitStack() as stack:

        def begin(*arguments, before=None, **variables):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            variables = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
            process = subprocess.Popen(
                [sys.executable, *arguments], cwd=ROOT, env=variables, preexec_fn=before, **pipes
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield begin


def output_of(process, status):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == status, output
    return output


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs sigwaitinfo")
@pytest.mark.parametrize("asked", [False, True])
def test_a_rank_tells_its_launchers_signal_from_a_request_to_stop(start, tmp_path, asked):
    rank = start("-c", BARE_RANK, str(stop := tmp_path / "stop"), before=signals.hold_back)
    assert rank.stdout.readline() == "listening\n"
    if asked:
        subprocess.run(["bash", "-c", f"kill {rank.pid}"], check=True)
        while not stop.exists():
            assert rank.poll() is None
            time.sleep(0.01)
    rank.terminate()
    assert rank.wait(60) == 1 and stop.exists() == asked


def test_a_stop_file_does_not_excuse_a_launcher_that_failed(lab, monkeypatch):
    def command(run, plan, hw):
        return ["bash", "-c", 'touch "$0"; exit 1', str(run.stop_file)]

    monkeypatch.setattr(launch, "command", command)
    with pytest.raises(RunFailed, match="A rank died without a message.*launcher-0.log"):
        lab.train("sft", "hw.devices=2", name="run")
    assert Run(lab.folder / "run").record()["status"] == "failed"


def test_a_rank_that_aborts_after_an_orderly_stop_has_stopped(lab, monkeypatch):
    monkeypatch.setattr(launch, "command", lambda run, *_: ["bash", "-c", 'touch "$0"; exit 1', str(run.done_file(0))])
    assert lab.train("sft", "hw.devices=2", status=jobs.STOPPED).record()["status"] == "interrupted"


@pytest.mark.parametrize("node", [0, 1])
def test_a_node_ends_on_another_nodes_failure_but_not_on_an_old_one(lab, monkeypatch, node):
    run = lab.opened("sft", "hw.devices=2")
    plan, hw = plan_of(run), dataclasses.replace(run.recipe().hw, node_rank=node)
    run.announce_failure("RunFailed", "The disk is full.")
    monkeypatch.setattr(launch, "_LEAVING_SECONDS", 0)
    monkeypatch.setattr(launch, "command", lambda *_: ["sleep", "0.2"])
    launch.launch(run, plan, hw)

    def command(*args):
        run.announce_failure("RunFailed", "The disk is full.")
        return ["sleep", "3600"]

    monkeypatch.setattr(launch, "command", command)
    with pytest.raises(RunFailed, match="The disk is full"):
        launch.launch(run, plan, hw)


def test_any_node_announces_and_records_the_death_of_its_rank(lab, monkeypatch):
    run = lab.opened("sft", "hw.devices=2")
    run.announce_failure("RunFailed", "An old failure.")
    monkeypatch.setattr(launch, "command", lambda *_: ["false"])
    with pytest.raises(RunFailed, match="died without a message.*launcher-1.log") as caught:
        launch.launch(run, plan_of(run), dataclasses.replace(run.recipe().hw, node_rank=1))
    assert run.record()["status"] == "failed" and run.record()["error"] == run.failure()["message"] == str(caught.value)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_the_launcher_outlives_a_signal_to_every_process(lab, monkeypatch, number):
    code = f"import os; os.kill(os.getppid(), {number:d}); os.kill(os.getpid(), {number:d}); os.mkdir('survived')"
    monkeypatch.chdir(lab.folder)
    monkeypatch.setattr(launch, "command", lambda *_: [sys.executable, "-c", code])
    lab.train("sft", "hw.devices=2", status=jobs.STOPPED)
    assert (lab.folder / "survived").exists()


def test_a_killed_run_of_a_sweep_or_pipeline_has_failed(lab, monkeypatch, capsys):
    run, popen = lab.opened("sft", name="run"), subprocess.Popen
    request = Request("sft", lab.overrides(name="run"))
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", lambda command, **options: popen(["bash", "-c", "kill -9 $$"], **options))
        assert sweeps.run_apart(request) == 1
    assert "It ended on signal 9" in capsys.readouterr().err
    assert run.record()["status"] == "failed"


def test_a_stop_before_the_first_step_saves_nothing_and_resumes(lab, monkeypatch):
    def stop(*args, **kwargs):
        raise Stopped

    with monkeypatch.context() as patch:
        patch.setattr(Beginning, "on_train_begin", stop)
        run = lab.train("dpo", name="run", status=jobs.STOPPED)
    assert run.record()["status"] == "interrupted" and not run.has_progress()
    assert lab.train("dpo", name="run").record()["status"] == "finished"


def test_running_out_of_memory_does_not_lose_a_request_to_stop(lab, monkeypatch):
    def build(*args):
        monkeypatch.undo()
        os.kill(os.getpid(), signal.SIGTERM)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(worker, "build", build)
    with pytest.raises(RunFailed, match="Out of memory.*before the run could save and stop"):
        lab.train("sft")


def test_running_out_of_memory_never_replans_to_a_strategy_that_cannot_load_the_checkpoint(lab, monkeypatch):
    tried = []

    def exhausted(run, plan, hw):
        tried.append(plan.sharding)
        (partial := run.checkpoints / "new").mkdir(parents=True)
        checkpoints.seal(partial, checkpoints.Checkpoint(checkpoints.folder_for(run.checkpoints, 1), 1, "ddp", 2), 1)
        raise OutOfMemory("CUDA out of memory.")

    monkeypatch.setattr(launch, "launch", exhausted)
    with pytest.raises(RunFailed, match="Out of memory.*hw.margin"):
        lab.train("sft", "hw.devices=2")
    assert len(tried) > 1 and set(tried) <= {"ddp", "fsdp"}


def assert_failed(lab, output, message):
    run = Run(lab.folder / "run")
    assert output.count(message) == 1 and "Saving" not in output
    assert run.record()["status"] == "failed" and message in run.record()["error"]
    assert checkpoints.last_whole(run.checkpoints)[0].step == 2 and not run.stop_file.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("SIGKILL:1", "A rank died without"), ("SIGSEGV:0", "A rank died without"), ("exception:1", "Rank 1 failed")],
)
def test_a_rank_that_dies_fails_the_run(lab, start, fault, message):
    overrides = lab.overrides(*SETTINGS, "hw.devices=2", name="run")
    assert_failed(lab, output_of(start("-c", FRONT_END, "sft", *overrides, FAULT=fault), 1), message)
    assert len(lab.train("sft", *SETTINGS, name="run").metrics()) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("SIGKILL:0", "on node 0 died"), ("SIGKILL:1", "on node 1 died"), ("exception:1", "Rank 1 failed")],
)
def test_a_rank_that_dies_fails_every_node(lab, start, fault, message):
    nodes = ("hw.nodes=2", "hw.address=127.0.0.1", f"hw.port={launch._free_port()}")
    command = ("-c", FRONT_END, "sft", *lab.overrides(*SETTINGS, *nodes, name="run"))
    outputs = [output_of(node, 1) for node in [start(*command, f"hw.node_rank={node}", FAULT=fault) for node in (0, 1)]]
    for output in outputs:
        assert_failed(lab, output, message)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "status"), [("SIGKILL:1", "running"), ("exception:1", "failed")])
def test_a_rank_that_dies_under_the_users_launcher_is_no_stop(lab, start, fault, status):
    launcher = ("-m", "accelerate.commands.launch", "--config_file", "accelerate_configs/ddp.yaml")
    options = ("--num_processes", "2", "--main_process_port", str(launch._free_port()), "--module", FAULTY)
    command = (*launcher, *options, "sft", *lab.overrides(*SETTINGS, name="run"))
    output_of(start(*command, FAULT=fault, GLOO_SOCKET_IFNAME="lo"), 1)
    assert Run(lab.folder / "run").record()["status"] == status


@pytest.mark.slow
def test_one_rank_out_of_memory_is_reported_as_that(lab, start):
    overrides = lab.overrides(*SETTINGS, "hw.devices=2", "hw.micro_batch=1", "hw.sharding=ddp", name="run")
    assert "error: Out of memory (CUDA" in output_of(start("-c", FRONT_END, "sft", *overrides, FAULT="memory:1"), 1)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_every_process_saves_and_stops(lab, start, number):
    run = Run(lab.folder / "run")
    overrides = lab.overrides("train.max_steps=100000", "hw.devices=2", "trl.dataloader_num_workers=1", name="run")
    # A launcher that heard the signal would kill its ranks after this many seconds.
    process = start("-m", "alignment", "sft", *overrides, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="0")
    while not run.metrics() and process.poll() is None:
        time.sleep(0.05)
    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
        each.send_signal(number)
    assert "Stopped." in output_of(process, jobs.STOPPED)
    assert checkpoints.last_whole(run.checkpoints)[0].step == run.metrics()[-1]["step"]
    assert json.loads(run.record_file.read_text())["status"] == "interrupted"

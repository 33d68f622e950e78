"""What the tests of freeze, GaLore and MeZO share."""

import contextlib
import subprocess
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from alignment.running import jobs, launch, worker
from tests.support import ROOT, plan_of, weights_of

PLAIN = ("model.template=zephyr", "eval.enabled=false")  # This template brings no new tokens.


def starting_weights(folder):
    return load_file(folder / "model.safetensors")


def changes(run, start):
    return {name: value.double() - start[name].double() for name, value in weights_of(run).items() if name in start}


def assert_resumes_to_the_same_bits(lab, stage, *overrides, step=3):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == step:
                run.stop_file.touch()

    settings = ("train.max_steps=6", "eval.enabled=false", *overrides)
    run, work = lab.opened(stage, *settings, name="resumed"), worker.work
    with mock.patch.object(worker, "work", lambda run: work(run, (Stop(),))):
        lab.train(stage, *settings, name="resumed", status=jobs.STOPPED)
    assert {file.suffix for file in run.checkpoints.rglob("*.*")} == {".safetensors", ".json"}
    lab.train(stage, *settings, name="resumed")
    assert run.record()["resumes_from"] == f"step-{step:06d}"
    unbroken = lab.train(stage, *settings)
    ours, theirs = weights_of(run), weights_of(unbroken)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in theirs)
    for line, expected in zip(run.metrics(), unbroken.metrics(), strict=True):
        assert line == expected, {name: (line.get(name), expected[name]) for name, _ in expected.items() - line.items()}


def launched(lab, hardware, cases):
    """Trains each (stage, *overrides) in one launch of several ranks."""
    runs = [lab.opened(stage, *case, *hardware) for stage, *case in cases]
    (runs[0].folder / "runs.txt").write_text("\n".join(str(run.folder) for run in runs))
    plan, hw = plan_of(runs[0]), runs[0].recipe().hw
    command = [word.replace(launch.WORKER, __name__) for word in launch.command(runs[0], plan, hw)]
    subprocess.run(command, env=launch.environment(plan, hw), cwd=ROOT, check=True, timeout=900)
    return runs


if __name__ == "__main__":
    import os
    import sys
    from pathlib import Path

    from alignment.runs import Run

    for line in (Path(sys.argv[1]) / "runs.txt").read_text().splitlines():
        each = Run(Path(line))
        refuse = mock.patch("torch.nn.parallel.DistributedDataParallel.__init__", side_effect=AssertionError("DDP"))
        with refuse if each.recipe().method == "mezo" else contextlib.nullcontext():
            worker.work(each)
    os._exit(0)  # gloo sometimes aborts a rank as its interpreter shuts down.

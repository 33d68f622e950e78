"""A call leaves the caller's process as it found it, and nothing in that process changes the result."""

import io
import json
import os
import random
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from transformers import TrainerCallback

import alignment
from alignment import checkpoints
from alignment.models import tuning
from alignment.recipe import groups
from alignment.running import process_state
from alignment.training.strategy import keeping_accelerate_state
from tests.api.conftest import QUICK
from tests.api.test_callbacks import At
from tests.support import ROOT, distance, weights_of

OTHERS = [
    ("sft", "method=full", "hw.precision=bf16", "trl.full_determinism=true"),
    ("kto", "method=qlora"),
    ("reward", "method=freeze", "freeze.layers=1"),
]


def process():
    return {
        "variables": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "output": (sys.stdout, sys.stdout.errors, sys.stderr, Path.cwd()),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()),
        "kernels": (torch.backends.cudnn.deterministic, torch.backends.fp32_precision),
    }


def test_runs_leave_nothing_to_the_caller_or_to_each_other(train, monkeypatch):
    products, multiply = [], tuning._multiply
    tuning.untune_process()
    monkeypatch.setattr(tuning, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(tuning, "_multiply", lambda *sides: products.append(1) or multiply(*sides))
    first = train("dpo", "lora.dropout=0.1", output_dir="first")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    with keeping_accelerate_state():
        own, before = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=5), process()
        for other in OTHERS:
            train(*other, output_dir=f"é-{other[0]}")
            assert process() == before
        assert (own.mixed_precision, own.gradient_accumulation_steps) == ("bf16", 5)
    calls = len(products)
    assert calls and (torch.ones(2, 2) @ torch.ones(2, 2)).sum() == 8 and len(products) == calls
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            again = train("dpo", "lora.dropout=0.1", output_dir="again")
    finally:
        torch.set_default_dtype(torch.float32)
    assert distance(weights_of(again), weights_of(first)) == 0


def test_tf32_ends_with_the_run():
    with process_state.kept():
        torch.backends.fp32_precision = "tf32"
        torch.backends.cuda.matmul.allow_tf32 = True
    assert not torch.backends.cuda.matmul.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
    with process_state.kept():
        torch.backends.fp32_precision = "tf32"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_threads_take_turns(train):
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda name: train("dpo", "lora.dropout=0.1", output_dir=name), ["one", "two"]))
    assert distance(*map(weights_of, runs)) == 0


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, alignment.Stopped)]
)
def test_a_signal_saves_and_then_reaches_the_caller(train, number, raised):
    heard, run = [], alignment.Run("run")
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: heard.append(run.status)}
    earlier = signal.signal(number, handlers[number])
    try:
        with pytest.raises(raised):
            train("sft", callbacks=[At(2, lambda control: signal.raise_signal(number))], output_dir=run)
        assert signal.getsignal(number) is handlers[number] and checkpoints.newest(run.checkpoints).step == 2
        assert train("sft", output_dir=run).status == "finished"
    finally:
        signal.signal(number, earlier)
    assert heard == ["interrupted"] * (number == signal.SIGTERM)


def test_the_model_is_freed_even_if_the_error_is_kept(train):
    weights = []

    class Spoiling(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            weights.append(weakref.ref(weight := next(model.parameters())))
            weight.data *= float("nan")

    with pytest.raises(alignment.RunFailed, match="The loss is nan") as kept:
        train("sft", callbacks=[Spoiling()])
    assert kept.value.__traceback__ and weights[0]() is None


def program(lab, calls):
    return f"""
import alignment
for stage, *overrides in {calls!r}:
    run = alignment.train(stage, *{QUICK!r}, *overrides, model={str(lab.model)!r}, data={str(lab.data)!r})
    print("Returned", run.folder.name, run.model.is_dir())
"""


@pytest.mark.slow
def test_a_later_run_has_the_weights_of_one_in_a_new_process(lab, tmp_path):
    last = ("dpo", "lora.dropout=0.1", "data.eval_rows=3")
    earlier = [*OTHERS, ("sft", "method=galore", "galore.rank=4"), ("sft", "method=mezo"), ("dpo", "method=int8")]
    for name, calls in (("alone", []), ("after", earlier)):
        code = program(lab, [*calls, (*last, f"output_dir={name}")])
        variables = os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(tmp_path / f"cache-{name}")}
        subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path, env=variables)
    alone, after = (alignment.Run(tmp_path / name) for name in ("alone", "after"))
    assert distance(weights_of(after), weights_of(alone)) == 0
    assert json.loads(after.eval_file.read_text())["figures"] == json.loads(alone.eval_file.read_text())["figures"]


@pytest.mark.slow
def test_two_stages_under_the_user_s_own_launcher(lab, tmp_path):
    (tmp_path / "both.py").write_text(program(lab, [("sft", "output_dir=one"), ("dpo", "output_dir=two")]))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, "--nproc-per-node=2", "both.py"],
        cwd=tmp_path,
        env=variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [done.stdout.count(f"Returned {name} True") for name in ("one", "two")] == [2, 2]
    assert distance(weights_of(alignment.Run(tmp_path / "two")), weights_of(lab.train("dpo"))) < 1e-3


def test_threads_plan_at_once():
    groups._compose.cache_clear()
    with ThreadPoolExecutor(3) as pool:
        models = ["demo", "llama_7b", "stackllama"]
        assert all(pool.map(lambda model: alignment.plan("dpo", "hw=a100_80g", model=model).fits, models))

"""The save of model/ is tried before the first step, and a failure in it loses no training."""

import errno
import json
import shutil

import pytest
import torch
from transformers import GenerationConfig

from alignment import checkpoints
from alignment.errors import RunFailed
from alignment.models import model_folder, saving
from alignment.recipe.origin import Origin
from alignment.results.export import export
from alignment.running import keeping, launch, model_writer
from alignment.runs import Run
from alignment.training.trainer import StepTrainer
from tests.running.failing_save import failing_last
from tests.support import distance, weights_of
from tests.training.online_support import online_lab

STEPS = ("train.max_steps=3", "eval.enabled=false")
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


def edited(lab, name, **values):
    lab.model = shutil.copytree(lab.model, lab.folder / "base")
    file = lab.model / name
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def assert_same(run, unbroken):
    ours, theirs = weights_of(run), weights_of(unbroken)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert [line["loss"] for line in run.metrics()] == [line["loss"] for line in unbroken.metrics()]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("lora", {"do_sample": False, "temperature": 0.6}),
        ("full", {"do_sample": False, "temperature": 0.6, "top_p": 0.9}),
        ("freeze", {"length_penalty": 2.0, "use_cache": False, "cache_implementation": "static"}),
    ],
)
def test_a_generation_config_that_transformers_will_not_save_is_kept(lab, method, settings):
    edited(lab, "generation_config.json", **settings)
    run = lab.train("sft", *STEPS, f"method={method}")
    folders = [run.model]
    if method == "lora":
        export(run, lab.folder / "out")
        folders.append(lab.folder / "out")
    for folder in folders:
        saved = GenerationConfig.from_pretrained(folder)
        assert {name: getattr(saved, name) for name in settings} == settings
        assert saved.eos_token_id == run.record()["tokens"]["stop_ids"]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_save_that_cannot_work_fails_before_the_first_step(lab, monkeypatch, method):
    def refuse(*args, **kwargs):
        raise ValueError("Not\nserializable.")

    monkeypatch.setattr(GenerationConfig, "to_json_file", refuse)
    with pytest.raises(RunFailed, match="trial save before the first step.*ValueError: Not serializable"):
        lab.train("sft", f"method={method}", name="run")
    run = Run(lab.folder / "run")
    assert not run.has_progress() and not list(run.folder.glob("*model*"))


def test_the_trial_save_of_a_full_model_writes_no_weights_and_changes_no_config(lab):
    model = lab.built("sft", "method=full").trainer.model
    before = model.config.to_dict(), model.generation_config.to_dict(), model.config.dtype
    saving.write_model(lab.folder / "trial", model, saving.stand_in_weights(model), None, Origin("base"), {})
    assert sum(file.stat().st_size for file in (lab.folder / "trial").glob("*.safetensors")) < 100
    assert (model.config.to_dict(), model.generation_config.to_dict(), model.config.dtype) == before


@pytest.mark.parametrize(
    ("stage", "method", "error"),
    [
        ("dpo", "lora", FULL_DISK),
        ("sft", "full", ValueError("Unforeseen.")),
        ("reward", "freeze", MemoryError()),
        ("kto", "mezo", FULL_DISK),
        ("rloo", "lora", FULL_DISK),
    ],
)
@pytest.mark.sample(1)
def test_a_failed_last_save_is_finished_without_training_again(lab, monkeypatch, stage, method, error):
    settings = (*STEPS, f"method={method}")
    lab = online_lab(lab) if stage == "rloo" else lab
    unbroken = lab.train(stage, *settings)
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="Cannot write the model.*without training"):
        patch.setattr(model_folder, "write_model", failing_last(error))
        lab.train(stage, *settings, name="run")
    run = Run(lab.folder / "run")
    assert checkpoints.last_whole(run.checkpoints)[0].step == 3 and not list(run.folder.glob("*model*"))

    monkeypatch.setattr(StepTrainer, "get_batch_samples", None)
    assert lab.train(stage, *settings, name="run").record()["status"] == "finished"
    assert_same(run, unbroken)


def test_a_save_that_may_exhaust_the_ram_has_its_checkpoint_first(lab, monkeypatch):
    monkeypatch.setattr(keeping, "ram_gib", lambda: 0.1)
    monkeypatch.setattr(model_folder, "write_model", failing_last(SystemExit()))  # Like a kill, nothing catches it.
    with pytest.raises(SystemExit):
        lab.train("sft", *STEPS, name="run")
    assert checkpoints.last_whole(lab.folder / "run" / "checkpoints")[0].step == 3


def test_weights_that_are_not_finite_displace_no_checkpoint(lab, monkeypatch):
    monkeypatch.setattr(model_writer, "whole", lambda weight: weight.detach() * torch.nan)
    with pytest.raises(RunFailed, match="is not finite"):
        lab.train("sft", *STEPS, "train.save_steps=2", "train.keep_checkpoints=1", name="run")
    assert checkpoints.last_whole(lab.folder / "run" / "checkpoints")[0].step == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharding", "method"), [("ddp", "lora"), ("fsdp", "full"), ("zero2", "lora"), ("zero3", "full"), ("zero3", "lora")]
)
def test_a_failed_last_save_on_two_ranks(lab, monkeypatch, sharding, method):
    settings = (*STEPS, f"method={method}", "train.adam_epsilon=1e-4")
    ranks = ("hw.devices=2", f"hw.sharding={sharding}")
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="No space left.*without training again"):
        patch.setattr(launch, "WORKER", "tests.running.failing_save")
        lab.train("sft", *settings, *ranks, name="run")
    run = Run(lab.folder / "run")
    assert checkpoints.last_whole(run.checkpoints)[0].step == 3
    written = run.metrics_file.stat().st_mtime_ns
    lab.train("sft", *settings, *ranks, name="run")
    assert run.metrics_file.stat().st_mtime_ns == written
    assert distance(weights_of(run), weights_of(lab.train("sft", *settings))) < 1e-5

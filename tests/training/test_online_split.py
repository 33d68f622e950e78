"""Two ranks, under every strategy, draw the samples and take the steps of one."""

import json

import pytest

from tests import sampling_worker
from tests.support import plan_of
from tests.training import test_same_experiment
from tests.training.online_support import online_lab, stopping_folder
from tests.training.test_same_experiment import assert_same, launched, needs_deepspeed, opened

STREAMED, HALF = "online.gathered_layers=0", "online.gathered_layers=1"
SPLIT = ["fsdp", pytest.param("zero3", marks=needs_deepspeed)]


@pytest.fixture
def online(lab, monkeypatch):
    """11 prompts in steps of 5 are dealt out as 3 and 2, and end with one that leaves a rank without any."""
    monkeypatch.setattr(test_same_experiment, "BATCH", dict.fromkeys(("rloo", "grpo", "ppo"), 5))
    return online_lab(lab)


def seen(run):
    return [json.loads(file.read_text()) for file in sorted(run.folder.glob("seen-*.json"))]


def model(lab, family):
    return f"model.path={stopping_folder(lab.model.parent, family)}"


def compare(lab, hardware, cases):
    cases = [case.split() for case in cases]
    runs = launched(lab, ["hw.devices=2", *f"hw.sharding={hardware}".split()], cases, "tests.sampling_worker")
    for run, case in zip(runs, cases, strict=True):
        sampling_worker.record(alone := opened(lab, *case, "hw.micro_batch=5"))
        (one,), (first, second) = seen(alone), seen(run)
        assert [] in second["samples"], case
        both = [sorted(mine + yours) for mine, yours in zip(first["samples"], second["samples"], strict=True)]
        assert both == list(map(sorted, one["samples"])), case
        assert_same(run, alone)
        assert run.metrics()[-1].get("kl") != 0
        if (gathered := plan_of(run).gathered_layers) is not None:
            assert first["whole"] == min(gathered + 1, one["whole"]) and not first["left_whole"], case
    return runs


@pytest.mark.slow
@pytest.mark.parametrize("sharding", SPLIT)
def test_split_weights_give_the_samples_and_steps_of_one_rank(online, sharding):
    cases = [
        "grpo method=full hw.micro_batch=1 hw.checkpointing=true",
        f"rloo method=full {STREAMED} trl.normalize_advantages=true hw.micro_batch=2",
        "rloo method=lora hw.micro_batch=2",
        f"grpo method=lora {STREAMED}",
        "grpo method=qlora",
        f"rloo method=qlora lora.use_dora=true {HALF}",
        f"grpo lora.use_dora=true {STREAMED}",
    ]
    compare(online, sharding, cases)

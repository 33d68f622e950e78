"""What only a card can show. `make test-gpu` runs these."""

import importlib.util
import json
import math

import pytest
import torch

from alignment.results.export import export
from tests.support import STAGES, distance, load_plainly, weights_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")]


def losses(run):
    return [line["loss"] for line in run.metrics()]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", ["full", "lora", "qlora", "int8"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_card_follows_the_cpu(lab, stage, method, precision):
    capability = torch.cuda.get_device_capability()
    if (precision == "bf16" and capability < (8, 0)) or (method == "int8" and capability < (7, 5)):
        pytest.skip("this card lacks it")
    settings = (f"method={method}", "train.lr=1e-5", "train.epochs=3", "data.eval_fraction=0.2", "eval.samples=1")
    run = lab.train(stage, *settings, "hw=auto", "hw.devices=1", f"hw.precision={precision}")
    assert losses(run) == pytest.approx(losses(lab.train(stage, *settings)), rel=0.05)
    assert json.loads(run.plan_file.read_text())["measured_peak_gib"] > 0


@pytest.mark.parametrize("stage", STAGES)
def test_shared_prefixes_change_nothing_in_fp32(lab, stage):
    settings = ("hw=auto", "hw.devices=1", "hw.precision=fp32", "train.adam_epsilon=1e-4")
    runs = [lab.train(stage, *settings, f"hw.share_prefixes={shared}") for shared in (True, False)]
    assert distance(*map(weights_of, runs)) < 1e-4


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize("sharding", ["ddp", "fsdp", "zero2", "zero3", "zero3 hw.offload=true"])
def test_two_cards_follow_one(lab, sharding, method):
    if torch.cuda.device_count() < 2 or ("zero" in sharding and not importlib.util.find_spec("deepspeed")):
        pytest.skip("it needs two cards, and deepspeed for ZeRO")
    settings = ("hw=auto", f"method={method}", "train.lr=1e-5", "train.save_steps=1")
    run = lab.train("dpo", *settings, "hw.devices=2", *f"hw.sharding={sharding}".split())
    assert losses(run) == pytest.approx(losses(lab.train("dpo", *settings, "hw.devices=1")), rel=0.02)
    assert losses(run)[0] == pytest.approx(math.log(2), abs=0.01)
    assert all(value.isfinite().all() for value in load_plainly(run).state_dict().values())


def test_qlora_exports(lab):
    assert export(lab.train("sft", "hw=auto", "hw.devices=1", "method=qlora"), lab.folder / "out")["largest"] < 1e-3


@pytest.mark.parametrize(
    "method",
    [
        "freeze freeze.layers=1 hw.precision=fp16",
        "freeze freeze.layers=1",
        "galore galore.rank=8",
        "galore galore.rank=32 train.optimizer=adamw_8bit galore.layerwise=true galore.svd=randomized",
        "mezo",
        "mezo mezo.lora=true",
    ],
)
@pytest.mark.parametrize("stage", STAGES)
def test_the_lean_methods_follow_the_cpu_on_a_card(lab, stage, method):
    if "galore" in method and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card lacks bf16")
    settings = (*f"method={method}".split(), "train.lr=1e-5", "train.save_steps=1", "data.eval_fraction=0.2")
    run = lab.train(stage, "hw=auto", "hw.devices=1", *settings)
    assert losses(run) == pytest.approx(losses(lab.train(stage, *settings, "hw.precision=fp32")), rel=0.05)


@pytest.mark.parametrize("sharding", ["ddp", "device_map"])
def test_mezo_on_two_cards_takes_the_steps_of_the_cpu(lab, sharding):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two cards")
    settings = ("method=mezo", "train.lr=1e-4", "hw.precision=fp32")
    run = lab.train("dpo", "hw=auto", "hw.devices=2", f"hw.sharding={sharding}", *settings)
    slopes = [[line["projected_gradient"] for line in each.metrics()] for each in (run, lab.train("dpo", *settings))]
    assert slopes[0] == pytest.approx(slopes[1], abs=0.01)

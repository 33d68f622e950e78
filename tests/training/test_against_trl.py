"""Losses and gradients equal stock TRL's, for every stage."""

import json
import math

import pytest
import torch
from transformers import TrainerCallback

from alignment.models.sharded import trainable
from alignment.running.worker import work
from scripts.speed_bench.stock import stock_trainer
from tests.support import ROOT, STAGES, Lab, distance, without_ties, write_pairs

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "opt", "gpt2")
# A window shorter than the rows, and a cap that bites at these small scales.
CHANGES = {
    "mistral": {"sliding_window": 9},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 0.02, "final_logit_softcapping": 0.5},
    "qwen2": {"vocab_size": 520},  # Its tokenizer class adds a token.
    "opt": {"dropout": 0.0, "word_embed_proj_dim": 32},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
}


class Trace(TrainerCallback):
    """Keeps the first weights, or starts from another trace's, and then each step's loss and gradient."""

    def __init__(self, start=None):
        self.start, self.losses, self.gradients = start, [], []

    def on_train_begin(self, args, state, control, model, **kwargs):
        if self.start is None:
            self.start = {name: value.detach().clone() for name, value in trainable(model).items()}
        for name, value in trainable(model).items():
            value.data.copy_(self.start[name])

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients.append({name: value.grad.clone() for name, value in trainable(model).items()})

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.losses.append(dict(logs))


def both(lab, stage, *overrides, micro_batch=4):
    run = lab.opened(stage, "model.template=zephyr", *overrides)
    ours = Trace()
    work(run, (ours,))
    stock = stock_trainer(run, json.loads(run.plan_file.read_text()), micro_batch, pad_to_multiple_of=None)
    stock.add_callback(theirs := Trace(ours.start))
    stock.train()
    return ours, theirs


def assert_equal(ours, theirs, tolerance=1e-4):
    assert len(ours.gradients) == len(theirs.gradients) >= 2
    for mine, expected in zip(ours.gradients, theirs.gradients, strict=True):
        assert distance(mine, expected) < tolerance
    for mine, expected in zip(ours.losses, theirs.losses, strict=True):
        assert mine["loss"] == pytest.approx(expected["loss"], rel=tolerance)
        assert expected.keys() <= mine.keys()
        for name in without_ties(expected).keys() - {"epoch"}:
            assert mine[name] == pytest.approx(expected[name], rel=10 * tolerance, abs=10 * tolerance), name


def lab_for(tmp_path, tiny, family, seed):
    return Lab(tmp_path, tiny(family, **CHANGES.get(family, {})), write_pairs(tmp_path / "pairs.jsonl", 8, seed))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.sample(5)
def test_lora_on_every_architecture(tmp_path, tiny, stage, family):
    # Each case has its own seed, so its own lengths.
    lab = lab_for(tmp_path, tiny, family, seed=f"{stage}{family}")
    assert_equal(*both(lab, stage, "train.max_steps=2", "hw.micro_batch=2"))


@pytest.mark.parametrize("variant", ["method=full", "method=qlora", "hw.checkpointing=true"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.sample(2)
def test_other_methods(tmp_path, tiny, stage, variant):
    lab = lab_for(tmp_path, tiny, "gemma2" if stage == "dpo" else "llama", seed=variant)
    # Adam would magnify rounding in gradients that are nearly zero.
    assert_equal(*both(lab, stage, "train.max_steps=2", "train.lr=1e-5", variant))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.sample(2)
def test_eight_bits(tmp_path, tiny, stage):
    # These layers round their inputs to 8 bits, so a difference in the last place can flip a rounding.
    assert_equal(*both(lab_for(tmp_path, tiny, "llama", 0), stage, "train.max_steps=2", "method=int8"), tolerance=2e-2)


def test_kto_equals_trl_while_its_kl_estimate_is_positive(lab):
    ours, theirs = both(lab, "kto", "train.max_steps=5", "train.lr=1e-2", "loss.desirable_weight=4", "hw.micro_batch=1")
    assert max(line["kl"] for line in theirs.losses) > 0.01
    assert_equal(ours, theirs, tolerance=1e-3)


@pytest.mark.slow
def test_ten_dpo_steps_on_the_real_model_give_the_same_loss_curve(tmp_path):
    lab = Lab(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "recipes/data/demo.jsonl")
    settings = ("model.template=null", "train.max_steps=10", "train.global_batch=2", "train.lr=1e-4", "lora.r=16")
    ours, theirs = both(lab, "dpo", *settings, "train.max_length=256", micro_batch=2)
    curves = [[line["loss"] for line in trace.losses] for trace in (ours, theirs)]
    print(curves, [distance(*pair) for pair in zip(ours.gradients, theirs.gradients, strict=True)])
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert curves[0][0] == pytest.approx(math.log(2), abs=1e-5)
    assert curves[0][-1] < 0.9 * curves[0][0]
    assert torch.tensor(curves).shape == (2, 10)

"""An online step equals stock TRL's on the same samples, and depends on the recipe alone."""

import pytest

from alignment.running.worker import work
from tests.recording_worker import record
from tests.support import distance
from tests.training.online_support import online_lab, recorded_samples, stock_trainer
from tests.training.test_against_trl import Trace
from tests.training.test_same_experiment import RECORDING, assert_same

slow = pytest.mark.slow


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "case",
    [
        "rloo llama",
        "rloo gemma2 online.temperature=0.7 trl.normalize_advantages=true trl.reward_clip_range=[0.4,0.7]",
        "rloo opt method=full train.lr=3e-4 trl.mask_truncated_completions=true",
        "grpo llama method=full train.lr=1e-3 trl.mask_truncated_completions=true",
        "grpo mistral loss.type=grpo trl.scale_rewards=batch online.temperature=1.3",
        "grpo qwen3 loss.type=dr_grpo trl.scale_rewards=none loss.beta=0",
        "grpo llama loss.type=bnpo hw.share_prefixes=false online.temperature=0.7",
        *(pytest.param(f"grpo llama loss.type={name}", marks=slow) for name in ("cispo", "sapo", "luspo", "vespo")),
        *(pytest.param(f"rloo {family}", marks=slow) for family in ("qwen2", "gemma")),
    ],
)
def test_gradients_and_metrics_equal_stock_trls(lab, case):
    stage, family, *overrides = case.split()
    # Adam would magnify rounding in gradients that are nearly zero.
    settings = ("train.max_steps=2", "hw.micro_batch=3", "train.lr=1e-2", "train.adam_epsilon=1e-2", "loss.beta=0.5")
    run = online_lab(lab, family).opened(stage, *settings, *overrides)
    with recorded_samples() as steps:
        work(run, (ours := Trace(),))
    assert len({len(sample.ids) for step in steps for group in step for sample in group}) > 1
    stock = stock_trainer(run, steps)
    stock.add_callback(theirs := Trace(ours.start))
    stock.train()
    assert len(theirs.gradients) == 2
    for mine, expected in zip(ours.gradients, theirs.gradients, strict=True):
        assert distance(mine, expected) < 1e-4
    assert "loss.beta=0" in overrides or abs(theirs.losses[1]["kl"]) > 1e-5
    for mine, expected in zip(ours.losses, theirs.losses, strict=True):
        # TRL's RLOO counts ties after the KL penalty, which hides them.
        for name in expected.keys() - {"epoch", "step_time", *["frac_reward_zero_std"] * (stage == "rloo")}:
            assert mine[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name


def alone(lab, stage, *overrides):
    """11 prompts in steps of 5 end with a lone one."""
    record(run := lab.opened(stage, "train.global_batch=5", *RECORDING, *overrides))
    return run


@pytest.mark.parametrize(("stage", "family", "method"), [("rloo", "gpt2", "full"), ("grpo", "llama", "lora")])
def test_micro_batch_and_path_change_neither_samples_nor_gradients(lab, stage, family, method):
    runs, samples = [], []
    for hardware in ("micro_batch=5", "micro_batch=1 checkpointing=true", "micro_batch=2 share_prefixes=false"):
        with recorded_samples() as steps:
            pins = (f"hw.{pin}" for pin in hardware.split())
            runs.append(alone(online_lab(lab, family), stage, f"method={method}", *pins))
        samples.append([sample.ids for step in steps for group in step for sample in group])
    assert samples[0] == samples[1] == samples[2] and len(samples[0]) == 33
    for run in runs[1:]:
        assert_same(run, runs[0])

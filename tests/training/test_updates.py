"""Several updates from one step's samples."""

import itertools
import random

import pytest

from alignment.errors import UserError
from alignment.recipe.compose import Request
from alignment.recipe.online_schema import Online
from alignment.recipe.schema import Recipe, Train
from alignment.running.worker import work
from alignment.training.updates import mini_batches
from tests.support import distance
from tests.training.online_support import online_lab, recorded_samples, stock_trainer
from tests.training.test_against_trl import Trace
from tests.training.test_online_steps import alone
from tests.training.test_same_experiment import assert_same

# TRL's schedule moves with every update, and ours with every step.
SETTINGS = ("train.max_steps=2", "train.schedule=constant", "train.lr=3e-2", "train.adam_epsilon=1e-2", "loss.beta=0.5")


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "case",
    [
        "grpo online.clip=0.02 online.clip_high=0.05",
        "rloo online.clip=0.05",
        "grpo online.clip=0.01 loss.type=grpo trl.importance_sampling_level=sequence method=full train.lr=1e-3",
        "grpo online.clip=0.02 trl.delta=1.05 loss.beta=0 train.lr=3e-3",
    ],
)
def test_epochs_equal_stock_trls_iterations(lab, case):
    stage, *overrides = case.split()
    run = online_lab(lab).opened(stage, *SETTINGS, "online.epochs=3", "hw.micro_batch=3", *overrides)
    with recorded_samples() as steps:
        work(run, (ours := Trace(),))
    stock = stock_trainer(run, steps)
    stock.add_callback(theirs := Trace(ours.start))
    stock.train()
    assert len(theirs.gradients) == 6
    for mine, expected in zip(ours.gradients, theirs.gradients, strict=True):
        assert distance(mine, expected) < 1e-4
    for step, line in enumerate(run.metrics()):
        clipped = sum(each["clip_ratio/region_mean"] for each in theirs.losses[3 * step :][:3]) / 3
        assert line["clip_ratio/region_mean"] == pytest.approx(clipped, abs=1e-6) and clipped > 0
        assert (line["updates"], line["num_tokens"]) == (3, theirs.losses[3 * step]["num_tokens"])


@pytest.mark.sample(1)
@pytest.mark.parametrize("case", ["ppo method=full", "ppo method=lora", "grpo", "rloo"])
def test_mini_batches_do_not_depend_on_the_micro_batch_or_the_path(lab, case):
    stage, *overrides = *case.split(), "online.epochs=2", "online.mini_batches=2"
    first, *others = (
        alone(online_lab(lab), stage, *overrides, *(f"hw.{pin}" for pin in pins.split()))
        for pins in ("micro_batch=5", "micro_batch=1 checkpointing=true", "micro_batch=2 share_prefixes=false")
    )
    assert [line["updates"] for line in first.metrics()] == [4, 4, 2]  # The last step has one prompt.
    for run in others:
        assert_same(run, first)


def test_each_epoch_trains_once_on_every_prompt():
    chance = random.Random(0)
    for _ in range(200):
        prompts, epochs, parts = chance.randint(1, 20), chance.randint(1, 4), chance.randint(1, 8)
        recipe = Recipe(online=Online(epochs=epochs, mini_batches=parts), train=Train(seed=chance.randrange(99)))
        found = itertools.groupby(mini_batches(recipe, chance.randrange(99), prompts), key=lambda update: update[0])
        passes = [[places for _, places in updates] for _, updates in found]
        assert len(passes) == epochs
        for updates in passes:
            assert sorted(itertools.chain(*updates)) == list(range(prompts)) and len(updates) == min(parts, prompts)
            assert max(map(len, updates)) - min(map(len, updates)) <= 1


def test_updates_end_with_the_first_that_finds_the_policy_too_far(lab):
    lab, traces = online_lab(lab), []
    for keys in (
        ["online.epochs=2"],
        ["online.epochs=6", "online.stop_kl=1e-9"],
        ["online.epochs=3", "online.stop_kl=9"],
    ):
        work(run := lab.opened("grpo", *SETTINGS, *keys), (trace := Trace(),))
        traces.append(trace.gradients)
        assert [line["updates"] for line in run.metrics()] == [len(trace.gradients) / 2] * 2
    assert list(map(len, traces)) == [4, 4, 6]
    assert distance(traces[1][-1], traces[0][-1]) == 0


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("grpo online.epochs=0", "online.epochs is 0"),
        ("grpo online.mini_batches=17", "more than a step's 16 prompts"),
        ("grpo online.clip=0.1", "online.clip would be ignored"),
        ("rloo online.stop_kl=0.1", "online.stop_kl would be ignored"),
        ("grpo trl.delta=2.0", "trl.delta would be ignored"),
        ("ppo online.clip=1", "Set it below 1"),
        ("grpo trl.num_iterations=2", "set online.epochs"),
        ("grpo trl.epsilon_high=0.28", "online.clip_high"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(case, message):
    stage, *overrides = case.split()
    with pytest.raises(UserError, match=message):
        Request(stage, ["model=zephyr", *overrides]).compose("lora")

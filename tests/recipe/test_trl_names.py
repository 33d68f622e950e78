"""Our copies of TRL's names, against the installed TRL."""

import dataclasses
import inspect
import re

import pytest
import trl
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

from alignment.recipe import trl_names

CONFIGS = {"sft": trl.SFTConfig, "reward": trl.RewardConfig, "dpo": trl.DPOConfig, "kto": trl.KTOConfig}
CONFIGS |= {"rloo": trl.RLOOConfig, "grpo": trl.GRPOConfig}


@pytest.mark.parametrize("stage", CONFIGS)
def test_every_field_is_either_free_or_owned(stage):
    fields = {field.name for field in dataclasses.fields(CONFIGS[stage]) if field.init}
    assert fields - set(trl_names.OWNED_FIELDS) == set(trl_names.FREE_FIELDS[stage])


@pytest.mark.parametrize(("stage", "trainer"), [("dpo", trl.DPOTrainer), ("kto", trl.KTOTrainer)])
def test_every_loss_that_trl_offers_is_listed(stage, trainer):
    assert set(re.findall(r'loss_type == "(\w+)"', inspect.getsource(trainer))) == set(trl_names.LOSS_TYPES[stage])


def test_every_loss_that_grpo_offers_is_listed():
    tests = re.findall(r'loss_type (?:== "\w+"|in \[.*?\])', inspect.getsource(trl.GRPOTrainer))
    assert set(re.findall(r'"(\w+)"', " ".join(tests))) == set(trl_names.LOSS_TYPES["grpo"])


def test_schedules_and_optimizers_exist():
    assert set(trl_names.SCHEDULES) <= {each.value for each in SchedulerType}
    assert set(trl_names.OPTIMIZERS) <= {each.value for each in OptimizerNames}

"""The shipped stages. Each has a trainer in training/stages and its defaults in recipes/stage."""

from alignment.stages.dpo import DPO
from alignment.stages.kto import KTO
from alignment.stages.online import GRPO, RLOO
from alignment.stages.ppo import PPO
from alignment.stages.reference_free import ORPO, SIMPO
from alignment.stages.reward import REWARD
from alignment.stages.sft import SFT

SHIPPED = (SFT, REWARD, DPO, KTO, ORPO, SIMPO, RLOO, GRPO, PPO)

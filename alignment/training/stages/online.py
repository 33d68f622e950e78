"""RLOO and GRPO."""

from alignment.training.trainer import StepTrainer

ONLINE_TRAINERS: dict[str, type[StepTrainer]] = {}

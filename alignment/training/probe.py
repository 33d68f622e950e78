"""Finds out in the first seconds, not the last hour, whether the largest batch fits."""

import resource
import sys

import numpy as np
import torch

from alignment.data.lengths import counted_lengths
from alignment.training.trainer import StepTrainer


def try_worst_case(trainer: StepTrainer) -> None:
    """The fullest micro-batch that a step of the longest rows would make. It leaves no trace."""
    counted = counted_lengths(trainer.rows)
    lengths = counted.prompts + counted.answers.sum(1)
    rows = [trainer.rows[int(index)] for index in np.argsort(-lengths)[: trainer.plan.global_batch]]
    fullest = rows[: trainer.plan.micro_batch]
    if trainer.budget():
        passes = [own for hand in trainer.dealt(rows) for own in hand]
        fullest = max(passes, key=lambda own: sum(trainer.size(row).tokens for row in own))
    trainer.try_pass(trainer.trial_batch(fullest))


def peak_gib(device: str) -> float:
    """Allocated tensors on this process's fullest GPU; the whole process on CPU."""
    if device == "cuda":
        return max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)

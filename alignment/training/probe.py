"""Finds out in the first seconds, not the last hour, whether the largest batch fits."""

import resource
import sys

import numpy as np
import pyarrow.compute as pc
import torch

from alignment.training.trainer import StepTrainer


def try_worst_case(trainer: StepTrainer) -> None:
    """A pass over the longest rows. It leaves no trace."""
    table = trainer.rows.data.table
    lengths = sum(pc.list_value_length(table[name]).to_numpy() for name in table.column_names if name.endswith("_ids"))
    rows = [trainer.rows[int(index)] for index in np.argsort(-lengths)[: trainer.plan.micro_batch]]
    trainer.try_pass(trainer.trial_batch(rows))


def peak_gib(device: str) -> float:
    """Allocated tensors on this process's fullest card; the whole process on CPU."""
    if device == "cuda":
        return max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)

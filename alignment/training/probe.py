"""Finds out in the first seconds, not the last hour, whether the largest batch fits."""

import resource
import sys

import numpy as np
import pyarrow.compute as pc
import torch

from alignment.training.trainer import StepTrainer


def try_worst_case(trainer: StepTrainer) -> None:
    """A forward and backward pass over the longest rows, beside room for Adam's state. It leaves no trace."""
    table = trainer.rows.data.table
    lengths = sum(pc.list_value_length(table[name]).to_numpy() for name in table.column_names if name.endswith("_ids"))
    rows = [trainer.rows[int(index)] for index in np.argsort(-lengths)[: trainer.plan.micro_batch]]
    batch = trainer.trial_batch(rows)
    # DeepSpeed allocates its state when it starts.
    parameters = [] if trainer.is_deepspeed_enabled else trainer.model.parameters()
    reserved = [torch.empty_like(parameter) for parameter in parameters if parameter.requires_grad for _ in range(2)]
    # DeepSpeed would take an optimizer step if this pass counted as the end of one.
    trainer.accelerator.sync_gradients = False
    trainer.training_step(trainer.model_wrapped, batch)
    del reserved
    if not trainer.is_deepspeed_enabled:
        trainer.model_wrapped.zero_grad()


def peak_gib(device: str) -> float:
    """Allocated tensors on a card; the whole process on CPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)

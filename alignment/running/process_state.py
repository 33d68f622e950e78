"""What Trainer changes in the whole process, where it would reach the caller's own code and the next run."""

import contextlib
import os
import random
from collections.abc import Iterator

import numpy as np
import torch

from alignment.training.strategy import keeping_accelerate_state

# By how their names begin. A strategy and trl.torch_compile set the first two, and trl.full_determinism the rest.
_VARIABLES = ("ACCELERATE_", "FSDP_", "CUDA_LAUNCH_", "CUBLAS_WORKSPACE_", "FLASH_ATTENTION_", "ASCEND_", "HCCL_")


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Training gets gradients and fp32 whatever the caller has set, and all that it changes is put back."""
    backends, cudnn = torch.backends, torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        for manager in (keeping_accelerate_state(), torch.random.fork_rng(devices=[]), torch.enable_grad()):
            stack.enter_context(manager)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(_set_variables, _variables())
        stack.callback(_set_tf32, backends.fp32_precision, backends.cuda.matmul.fp32_precision)
        for name in ("deterministic", "benchmark"):
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}


def _set_variables(values: dict[str, str]) -> None:
    for name in _variables().keys() - values.keys():
        del os.environ[name]
    os.environ.update(values)


def _set_tf32(overall: str, matmul: str) -> None:
    torch.backends.fp32_precision = overall
    # For torch.compile accelerate sets the older switch, and torch raises if it disagrees with the newer one.
    if torch.backends.cuda.matmul.fp32_precision != matmul:
        torch.backends.cuda.matmul.allow_tf32 = matmul == "tf32"
        torch.backends.cuda.matmul.fp32_precision = matmul

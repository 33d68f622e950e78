"""Settings of the whole process that make training on a CPU faster. They change results by rounding only."""

import contextlib
import ctypes
import functools
import platform
import warnings
from pathlib import Path

import torch
from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 << 20
# Below this, oneDNN's set-up for each new shape costs more than it saves.
SMALLEST_SIDE = 64


def tune_process(device: str) -> None:
    if device == "cpu":
        _keep_freed_memory(2**31 - 1)
        if onednn_is_faster():
            use_onednn()


def untune_process() -> None:
    """For a process that goes on to other work. The allocator is left at the limits that glibc rises to by itself."""
    use_onednn.cache_clear()
    _keep_freed_memory(2 * _LARGEST_MMAP_THRESHOLD)


def _keep_freed_memory(most: int) -> None:
    """glibc hands freed activations back to the system, and every micro-batch then faults the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, most)


def onednn_is_faster() -> bool:
    """MKL, torch's default, leaves AVX-512 unused on AMD processors.

    This goes by the processor and not by a timing, so that a resumed run computes as it did before.
    """
    with contextlib.suppress(OSError):
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        return is_amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


@functools.cache
def use_onednn() -> torch.library.Library:
    """Sends large fp32 matrix products to oneDNN, for as long as the returned library lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being replaced.
        library.impl("mm", _multiply, "CPU")
    return library


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == right.dtype == torch.float32 and min(*left.shape, *right.shape) >= SMALLEST_SIDE:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return torch.mm(left, right, out=left.new_empty(0))

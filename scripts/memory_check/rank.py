"""The worker, with the kernel's count of its memory taken around it. Linux with glibc only."""

import ctypes
import gc
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import TrainerCallback

from alignment.running import worker
from alignment.runs import Run
from alignment.training import ranks

PEAK_FILE = "tensor_peak_bytes"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_work, _tune_process = worker.work, worker.tune_process


def _status(name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


class Meter(TrainerCallback):
    def __init__(self, run: Run) -> None:
        self.run, self.before = run, 0

    def tune_process(self, *args: Any, **kwargs: Any) -> None:
        """Give every tensor pages of its own, which go back when it is freed. Resident memory is then what is live."""
        _tune_process(*args, **kwargs)
        libc = ctypes.CDLL("libc.so.6")
        for option, value in ((_M_MMAP_THRESHOLD, 2**16), (_M_TRIM_THRESHOLD, 2**16), (_M_MMAP_MAX, 2**20)):
            libc.mallopt(option, value)
        gc.collect()
        libc.malloc_trim(0)
        self.before = _status("RssAnon")

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        # Pages of libraries are resident too, and only grow in number.
        peak = max(ranks.gather(_status("VmHWM") - _status("RssFile") - self.before))
        if ranks.is_main():
            (self.run.folder / PEAK_FILE).write_text(str(peak))


def work(run: Run) -> None:
    meter = Meter(run)
    with mock.patch.object(worker, "tune_process", meter.tune_process):
        _work(run, (meter,))


if __name__ == "__main__":
    with mock.patch.object(worker, "work", work):
        sys.exit(worker.main(sys.argv[1]))

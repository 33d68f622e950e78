"""Turning a signal into a request to save and leave."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_STOPPING = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def handled(handler: Callable[[int], None]) -> Iterator[None]:
    """Send SIGTERM, SIGUSR1 and Ctrl-C to `handler`. Only the main thread can."""
    numbers = _STOPPING if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda number, frame: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, own)


def stopping_through(stop_file: Path) -> contextlib.AbstractContextManager[None]:
    """The signals create `stop_file`. A second Ctrl-C leaves at once."""
    asked = False

    def ask(number: int) -> None:
        nonlocal asked
        if asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked = True
        stop_file.touch()
        os.write(2, b"\nSaving at the next step, then leaving. Ctrl-C again leaves without saving.\n")

    return handled(ask)


def die_with_parent() -> None:
    """So that a killed run leaves no rank behind to write into its directory."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

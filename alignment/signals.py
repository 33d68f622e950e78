"""Turning a signal into a request to save and leave."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_STOPPING = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_PR_SET_PDEATHSIG = 1
_received: set[int] = set()


@contextlib.contextmanager
def handled(handler: Callable[[int], None], numbers: Iterable[int] = _STOPPING) -> Iterator[None]:
    """Send SIGTERM, SIGUSR1 and Ctrl-C, or other `numbers`, to `handler`. Only the main thread can."""

    def receive(number: int, frame: object) -> None:
        _received.add(number)
        handler(number)

    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    # A handler that was not set from Python could not be put back.
    earlier = {number: signal.signal(number, receive) for number in numbers if signal.getsignal(number) is not None}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, own)


@contextlib.contextmanager
def passed_on() -> Iterator[None]:
    """The signals that we took meanwhile reach the program's own handlers afterwards. Ctrl-C's raises."""
    _received.clear()
    try:
        yield
    except KeyboardInterrupt:
        _received.discard(signal.SIGINT)
        raise
    finally:
        for number in sorted(_received):
            if callable(own := signal.getsignal(number)):
                own(number, None)


def interrupting() -> contextlib.AbstractContextManager[None]:
    """The signals, and a closed terminal, unwind the stack as Ctrl-C does. Later ones let the clean-up finish."""
    asked = False

    def interrupt(number: int) -> None:
        nonlocal asked
        if not asked:
            asked = True
            raise KeyboardInterrupt

    # Under nohup the hangup is ignored, and stays so.
    return handled(interrupt, [n for n in (*_STOPPING, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN])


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


def hold_back() -> None:
    """Blocks the signals in this process and in all that it starts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)


def listen_as_rank(stop_file: Path) -> None:
    """For a rank whose launcher was started under `hold_back`.

    Such a launcher passes no signal on, so one from it means that another rank has died, and ends this one at once.
    One from anyone else is a request to stop. A thread listens, since no handler runs while a collective waits.
    """

    def listen() -> None:
        while signal.sigwaitinfo(_STOPPING).si_pid != os.getppid():
            with contextlib.suppress(OSError):
                stop_file.touch()
        os._exit(1)

    if hasattr(signal, "sigwaitinfo"):  # On macOS the launcher kills the rank after 30 seconds.
        threading.Thread(target=listen, name="signals", daemon=True).start()


def crashed(status: int) -> bool:
    """Whether a child's return code tells of a signal that is not a request to stop."""
    return status < 0 and -status not in _STOPPING


def die_with_parent() -> None:
    """So that a killed run leaves no rank behind to write into its directory."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

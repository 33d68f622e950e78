"""What ranks need of the program that starts them and cannot read in the run: its own specs and callbacks."""

import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import cloudpickle

from alignment.errors import UserError
from alignment.specs.registry import register, registered

_FILE = "ALIGNMENT_HANDOVER"
_callbacks = ContextVar[tuple[Any, ...]]("callbacks", default=())


@contextlib.contextmanager
def giving(callbacks: Iterable[Any]) -> Iterator[None]:
    """Every rank that trains meanwhile gets these, whether it is this thread or another process."""
    given = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    if strays := [each for each in given if not hasattr(each, "on_step_end")]:
        raise UserError(f"A callback must be a transformers.TrainerCallback, and {strays[0]!r} is not.")
    token = _callbacks.set(given)
    try:
        yield
    finally:
        _callbacks.reset(token)


@contextlib.contextmanager
def offered() -> Iterator[dict[str, str]]:
    """Yields the ranks' environment variables. The file is not part of the run, which never holds code."""
    try:
        # By value where it was defined in a script or a notebook, and otherwise by its module's name.
        pickled = cloudpickle.dumps((registered(), _callbacks.get()))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"A callback or a registered spec cannot be sent to the other ranks: {error}. Have it open files and "
            "connections when training begins, and not when it is made."
        ) from None
    with tempfile.NamedTemporaryFile(prefix="alignment-") as file:
        pickle.dump((sys.path, pickled), file)
        file.flush()
        yield {_FILE: file.name}


def take() -> tuple[Any, ...]:
    """In a rank: registers the specs, and returns the callbacks."""
    if _FILE not in os.environ:
        return _callbacks.get()
    folders, pickled = pickle.loads(Path(os.environ[_FILE]).read_bytes())
    sys.path.extend(folder for folder in folders if folder not in sys.path)
    registered()  # Loads the plugins, whose modules the specs may name.
    specs, callbacks = pickle.loads(pickled)
    for spec in specs:
        register(spec)
    return callbacks

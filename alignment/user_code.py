"""Importing a user's own Python: a reward function or a plugin."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any


def import_source(source: str) -> Any:
    """`source` is a module's name or a .py file."""
    if not source.endswith(".py"):
        return importlib.import_module(source)
    file = Path(source).expanduser().resolve()
    return _run_file(file, file.read_bytes())


@functools.cache
def _run_file(file: Path, content: bytes) -> Any:
    """Once for each content, since a file may load a model of its own."""
    name = f"alignment_user_{file.stem}"
    found = importlib.util.spec_from_file_location(name, file)
    assert found is not None, "the name ends in .py"
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    sys.path.append(str(file.parent))  # For the files beside it.
    exec(compile(content, file, "exec"), vars(module))
    return module

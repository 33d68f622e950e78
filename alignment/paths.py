"""Where shipped files and caches live."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def shipped(folder: str) -> Path:
    """`recipes` or `accelerate_configs`: inside the package when installed from a wheel, else in the checkout."""
    installed = _PACKAGE / "_shipped" / folder
    return installed if installed.is_dir() else _PACKAGE.parent / folder


def cache_dir(kind: str) -> Path:
    """The folder for one kind of cache. It may not exist yet, and may be deleted at any time between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "alignment" / kind

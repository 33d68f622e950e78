"""Which image files prepared rows were made from, and whether they are still the same."""

import json
from pathlib import Path

from alignment.files import file_hash, is_local
from alignment.paths import cache_dir
from alignment.recipe.data_schema import Data

Hashes = dict[str, str | None]  # Of each file in which an image was sought. None if it was not there.
_FILE = "image_files.json"


def current_hash(name: str) -> str | None:
    try:
        return file_hash(Path(name)) if Path(name).is_file() else None
    except (OSError, ValueError):
        return None


def whereabouts(data: Data) -> list[str]:
    """Where the sources lie. The same rows in another place have other images beside them."""
    names = [name for each in data.mix or [data] for name in (each.path, each.eval_path, each.image_dir) if name]
    given = any(Path(name).is_relative_to(cache_dir("rows").absolute()) for name in names)
    return [str(Path(name).expanduser().absolute()) if is_local(name) else name for name in names + ["."] * given]


def write(folder: Path, files: Hashes, data: Data) -> None:
    (folder / _FILE).write_text(json.dumps({"files": files, "sources": whereabouts(data)}), encoding="ascii")


def since(folder: Path, data: Data) -> tuple[bool, int]:
    """Whether `data` may have other images now than this prepared folder, and how many of its files are gone."""
    try:
        was = json.loads((folder / _FILE).read_bytes())
    except (OSError, ValueError):  # It has no such files, or is damaged, which its seal shows.
        return False, 0
    if was["sources"] != whereabouts(data):
        return True, 0
    pairs = [(old, current_hash(name)) for name, old in was["files"].items()]
    return any(new not in (old, None) for old, new in pairs), sum(bool(old) and not new for old, new in pairs)

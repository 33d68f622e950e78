"""The identity of a starting model: equal for equal weights, wherever they lie."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from alignment.files import file_hash, write_atomically
from alignment.paths import cache_dir
from alignment.recipe.origin import Origin


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def fingerprint(origin: Origin) -> str:
    sources = [(origin.base, origin.revision), (origin.adapter, origin.adapter_revision)]
    return digest([origin.quantization, *(_source(source, revision) for source, revision in sources if source)])


def _source(source: str, revision: str | None) -> Any:
    folder = Path(source)
    if not folder.is_absolute():
        return [source, revision]
    files = (*folder.glob("*.safetensors"), *folder.glob("config.json"), *folder.glob("adapter_config.json"))
    return {file.name: _remembered_hash(file) for file in files}


def _remembered_hash(file: Path) -> str:
    """Reading a large model takes minutes, so its hash is kept for as long as the file is untouched."""
    status = file.stat()
    if status.st_size < 1 << 28:
        return file_hash(file)
    note = cache_dir("hashes") / digest([str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    if note.is_file():
        return note.read_text()
    value = file_hash(file)
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, value)
    return value

"""What a frozen tower has made of each image: on disk as far as there is room, and the latest of the rest in memory."""

import contextlib
import io
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
import xxhash

from alignment.files import write_atomically

MEMORY_BYTES = 2**28
_HASH = 8


class FeatureCache:
    def __init__(self, folder: Path | None, gib: float | None = None, reserved: float = 0, writers: int = 1) -> None:
        """Without `gib` it takes half of the disk that is free beyond `reserved` bytes. `writers` share the room."""
        self._folder, self._room = folder, 0.0
        self._recent: OrderedDict[str, bytes] = OrderedDict()
        if folder and gib != 0:
            with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
                folder.mkdir(parents=True, exist_ok=True)
                used = sum(file.stat().st_size for file in folder.glob("*.pt"))
                free = shutil.disk_usage(folder).free - reserved
                self._room = min(free, ((free + used) / 2 if gib is None else gib * 2**30) - used) / writers

    def get(self, name: str, device: torch.device) -> Any:
        """None for an entry that is missing or damaged."""
        content = self._recent.get(name, b"")
        if content:
            self._recent.move_to_end(name)
        elif self._folder:
            with contextlib.suppress(OSError):
                content = (self._folder / f"{name}.pt").read_bytes()
        if xxhash.xxh3_64_digest(content[_HASH:]) != content[:_HASH]:
            return None
        return torch.load(io.BytesIO(content[_HASH:]), device, weights_only=True)

    def put(self, name: str, entry: Any) -> None:
        torch.save(entry, buffer := io.BytesIO())
        content = xxhash.xxh3_64_digest(buffer.getbuffer()) + buffer.getvalue()
        if self._folder and len(content) <= self._room:
            try:
                write_atomically(self._folder / f"{name}.pt", content)
                self._room -= len(content)
                return
            except OSError:
                self._room = 0
        self._recent[name] = content
        while sum(map(len, self._recent.values())) > MEMORY_BYTES:
            self._recent.popitem(last=False)

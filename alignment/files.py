"""Files that appear whole or not at all, and their hashes."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash


def write_atomically(file: Path, content: str | bytes) -> None:
    partial = file.with_name(f".{file.name}.{secrets.token_hex(4)}.partial")  # Process ids repeat across nodes.
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def partial_folder(folder: Path) -> Path:
    """Where `folder` is built. Nothing ever reads from there."""
    return folder.with_name(f".{folder.name}.partial")


def publish(partial: Path, folder: Path) -> None:
    """Flush a finished folder to the disk, and only then give it its name."""
    for path in (*partial.rglob("*"), partial):
        sync(path)
    remove_folder(folder)
    partial.rename(folder)
    sync(folder.parent)


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `folder` if the block succeeds."""
    partial = partial_folder(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that a kill never leaves half of it under its own name."""
    if folder.exists():
        doomed = folder.with_name(f".{folder.name}.removed.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def file_hash(file: Path) -> str:
    """A 128-bit hash that keeps up with a disk. It detects damage and change, not forgery."""
    digest = xxhash.xxh3_128()
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_local(name: str) -> bool:
    """Whether a path or a glob names something on this machine."""
    path = os.path.expanduser(name)  # noqa: PTH111
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH110, PTH207

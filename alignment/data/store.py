"""Examples on disk, as Arrow streams that `datasets` maps into memory."""

import hashlib
import json
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from alignment.files import file_hash, write_atomically
from alignment.specs import STAGES, Rows

_IDS = pa.list_(pa.int32())
_CODED_IDS = pa.list_(pa.int64())
_COLUMNS = {
    Rows.CONVERSATIONS: [("input_ids", _IDS), ("loss_mask", pa.list_(pa.int8()))],
    Rows.PAIRS: [("prompt_ids", _IDS), ("chosen_ids", _IDS), ("rejected_ids", _IDS)],
    Rows.LABELLED: [("prompt_ids", _IDS), ("completion_ids", _IDS), ("label", pa.bool_())],
    Rows.PROMPTS: [("prompt_ids", _IDS), ("turns", pa.string()), ("columns", pa.string())],  # The last two are JSON.
}
_BATCH_ROWS = 512
_SEAL = "hashes.json"


def schema(stage: str, packed: bool = False, images: bool = False) -> pa.Schema:
    """An image's code takes 64 bits."""
    own = [(name, _CODED_IDS if images and kind == _IDS else kind) for name, kind in _COLUMNS[STAGES[stage].rows]]
    return pa.schema([*own, *([("seq_lengths", _IDS)] if packed else []), ("source_row", pa.int64())])


def write(path: Path, columns: pa.Schema, rows: Iterable[list[Any]]) -> int:
    """Write rows whose values are in the schema's order, and return their number."""
    count = 0
    batch: list[list[Any]] = []
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, columns) as writer:
        for count, row in enumerate(rows, 1):
            batch.append(row)
            if count % _BATCH_ROWS == 0:
                writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=columns))
                batch = []
        if batch:
            writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=columns))
    return count


def batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


def seal(folder: Path) -> None:
    """Note the hash of every file of a prepared folder."""
    write_atomically(folder / _SEAL, json.dumps({file.name: file_hash(file) for file in folder.iterdir()}, indent=1))


def damage(folder: Path) -> str | None:
    """The name of a file in a prepared folder that is no longer as it was written, if there is one."""
    name = _SEAL
    try:
        if (folder / name).is_file():
            for name, value in json.loads((folder / _SEAL).read_bytes()).items():
                if file_hash(folder / name) != value:
                    return name
            return None
        # Without a seal, the summary's sizes and digest tell nearly as much.
        summary = json.loads((folder / (name := "summary.json")).read_bytes())
        for name, size in summary["bytes"].items():
            if (folder / name).stat().st_size != size:
                return name
            for batch in batches(folder / name) if name.endswith(".arrow") else ():
                batch.validate(full=True)
        name = "train.arrow or eval.arrow"
        return None if digest([folder / "train.arrow", folder / "eval.arrow"]) == summary["digest"] else name
    except (OSError, ValueError, KeyError, AttributeError, pa.ArrowException):
        return name


def select(source: Path, target: Path, columns: pa.Schema, copies: np.ndarray) -> None:
    """Copy each row as many times as `copies` says."""
    start = 0
    with pa.OSFile(str(target), "wb") as file, pa.ipc.new_stream(file, columns) as writer:
        for batch in batches(source):
            picked = np.repeat(np.arange(len(batch)), copies[start : start + len(batch)])
            start += len(batch)
            if len(picked):
                writer.write_batch(batch.take(picked).cast(columns))


def digest(paths: list[Path]) -> str:
    """A hash of what is trained on. It ignores where in its source each row stood, and how rows are batched."""
    whole = hashlib.sha256()
    for path in paths:
        hashes: dict[str, Any] = {}
        for batch in batches(path):
            for name in batch.schema.names[:-1]:
                for index, part in enumerate(_as_bytes(batch[name])):
                    hashes.setdefault(f"{name}{index}", hashlib.sha256()).update(part)
        whole.update(repr({name: value.hexdigest() for name, value in hashes.items()}).encode())
    return whole.hexdigest()


def _as_bytes(column: pa.Array) -> list[bytes]:
    if pa.types.is_string(column.type):
        return ["".join(column.to_pylist()).encode()]  # Each is a JSON list or object, which shows its own end.
    parts = [column.flatten(), column.value_lengths()] if pa.types.is_list(column.type) else [column]
    return [part.to_numpy(zero_copy_only=False).tobytes() for part in parts]


def best_fit(lengths: list[int], size: int) -> list[list[int]]:
    """Whole documents in rows of at most `size` tokens: longest first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # The keys of `with_room`, sorted.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect_left(rooms, lengths[index])
        if place == len(rooms):
            room, row = size, len(rows)
            rows.append([])
        else:
            room = rooms[place]
            row = with_room[room].pop()
            if not with_room[room]:
                del with_room[rooms.pop(place)]
        rows[row].append(index)
        if (room := room - lengths[index]) not in with_room:
            insort(rooms, room)
        with_room.setdefault(room, []).append(row)
    return sorted(sorted(row) for row in rows)


def pack(path: Path, size: int) -> int:
    """Replace a file of SFT documents by one of packed rows, and return their number."""
    packed = path.with_suffix(".packed")
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_stream(file).read_all()
        ids, masks, source_rows = table["input_ids"], table["loss_mask"], table["source_row"]
        lengths = [length for chunk in ids.chunks for length in chunk.value_lengths().to_pylist()]

        def joined(row: list[int]) -> list[Any]:
            tokens = np.concatenate([ids[index].values.to_numpy() for index in row])
            mask = np.concatenate([masks[index].values.to_numpy() for index in row])
            sizes = [lengths[index] for index in row]
            mask[np.cumsum(sizes[:-1], dtype=int)] = 0  # Or the document before would be trained to predict this one.
            return [tokens, mask, sizes, source_rows[row[0]].as_py()]

        columns = schema("sft", packed=True, images=ids.type == _CODED_IDS)
        count = write(packed, columns, map(joined, best_fit(lengths, size)))
    packed.replace(path)
    return count

"""MIMIC-IT, the format of the Otter models: X_instructions.json, and X.json or X.parquet from image ids to base64."""

import io
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from alignment.data import encoded_images
from alignment.data.archives import COMPRESSIONS, File, Member, explained, members, open_bytes
from alignment.data.columnar import read_columnar
from alignment.data.encoded_images import PLACEHOLDER
from alignment.data.image_files import ImageReader, content_of
from alignment.data.records import Malformed, Row
from alignment.data.values import as_list, typed
from alignment.errors import UserError
from alignment.paths import cache_dir

_IMAGES, _RELATED = _KEYS = ("image_ids", "rel_ins_ids")
_ID_COLUMNS = ("id", "image_id", "index", "__index_level_0__", "__null_dask_index__")  # The last two hold an index.
_CONTENT_COLUMNS = ("base64", "image")


def is_instructions(document: dict[str, Any]) -> bool:
    data = document.get("data")
    return isinstance(data, dict) and any(isinstance(entry, dict) and entry.keys() & _KEYS for entry in data.values())


def rows(path: File, document: dict[str, Any]) -> Iterator[Row]:
    """Related instructions come first, as earlier turns. SFT trains on their answers too, as Otter does."""
    entries = document["data"]
    wanted = {name for entry in entries.values() if isinstance(entry, dict) for name in _ids(entry, _IMAGES)}
    table = ImageTable(path, wanted)
    for name in entries:
        try:
            yield Row(f"{path}, id {name}", _values(name, entries), origin=table)
        except Malformed as cause:
            yield Row(f"{path}, id {name}", {}, str(cause))


def _ids(entry: dict[str, Any], key: str) -> list[str]:
    return list(map(str, as_list(entry.get(key))))


def _entry(name: str, entries: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(entry := entries.get(name), dict) or "instruction" not in entry:
        raise Malformed(f"the file has no instruction with the id '{name[:80]}'")
    return entry


def _values(name: str, entries: dict[str, Any]) -> dict[str, Any]:
    own = _entry(name, entries)
    related = [_entry(other, entries) for other in _ids(own, _RELATED) if other != name]
    asked, images, last = [], list[str](), list[str]()
    for entry in (*related, own):
        text, shown = typed(entry["instruction"]), _ids(entry, _IMAGES)
        # The turns of a conversation about one image each list it, and it is shown once.
        if PLACEHOLDER in text or (shown and shown != last):
            text = text if PLACEHOLDER in text else PLACEHOLDER * len(shown) + text
            images, last = images + shown, shown
        asked.append(text)
    history = [[text, typed(entry.get("answer"))] for text, entry in zip(asked, related, strict=False)]
    if not all(answer for _, answer in history):
        raise Malformed("one of its related instructions has no answer")
    others = {key: value for key, value in own.items() if key not in _KEYS}
    return others | {"instruction": asked[-1], "history": history, "images": images}


def set_apart(files: list[File]) -> tuple[list[File], list[File]]:
    """Of a folder's data files: those with rows, and those with images. Beside instructions, no other file has rows."""
    listings = [file for file in files if _lists_instructions(file)]
    homes = {Path(str(file)).parent for file in listings}
    usual = {Path(str(file)).with_name(name) for file in listings for name in _usual_names(file)}
    beside = {file for file in files if not homes.isdisjoint(Path(str(file)).parents)} - set(listings)
    tables = [file for file in beside if not usual.isdisjoint([Path(str(file)), Path(str(file)).parent])]
    return [file for file in files if file not in beside], tables


def _lists_instructions(file: File) -> bool:
    if "instructions.json" not in file.name.lower():
        return False
    with explained(file), open_bytes(file) as stream:
        return bool(re.search(rb'(?s)"data"\s*:\s*\{.*"(?:image|rel_ins)_ids"', stream.read(1 << 16)))


def _usual_names(instructions: File) -> list[str]:
    stem = re.sub(r"(?i)[_-]?instructions$", "", instructions.name.partition(".")[0])
    names = [f"{each}{kind}" for each in (stem, f"{stem}_images", "images") for kind in (".parquet", ".json")]
    return [name + end for name in names for end in ("", *COMPRESSIONS) if name + end != instructions.name]


class ImageTable:
    """The file of images may be far larger than memory. It is read once, only as far as needed, into a scratch file."""

    def __init__(self, instructions: File, wanted: set[str]) -> None:
        self._instructions, self._wanted = instructions, wanted
        self._places: dict[str, tuple[int, int]] = {}
        self._unread: Iterator[tuple[str, Any]] | None = None

    def open_image(self, name: str, reader: ImageReader, folder: str | None) -> IO[bytes]:
        if self._unread is None:
            self._file = self._find(folder)
            parts = _parts(self._file)
            for part in parts:
                reader.depend_on(part.archive if isinstance(part, Member) else part)
            cache_dir("data").mkdir(parents=True, exist_ok=True)  # The system's own scratch folder may be in memory.
            self._scratch = reader.resources.enter_context(tempfile.TemporaryFile(dir=cache_dir("data")))  # noqa: SIM115
            self._unread = (pair for part in parts for pair in _pairs(part))
        while name not in self._places:
            if (pair := next(self._unread, None)) is None:
                raise Malformed(f"is not in {self._file}")
            if pair[0] in self._wanted and isinstance(pair[1], str | bytes):
                content = pair[1] if isinstance(pair[1], bytes) else pair[1].encode(errors="replace")
                self._places[pair[0]] = self._scratch.seek(0, io.SEEK_END), self._scratch.write(content)
        self._scratch.seek(self._places[name][0])
        content = self._scratch.read(self._places[name][1])
        return io.BytesIO(content if encoded_images.is_encoded(content) else content_of(content.decode("latin-1")))

    def _find(self, given: str | None) -> File:
        own, names = self._instructions, _usual_names(self._instructions)
        if given and (path := Path(given).expanduser()).suffix.lower() in (".json", ".parquet", *COMPRESSIONS):
            return path
        near: list[File]
        if given:
            near = members(path) if path.is_file() else list(path.glob("*"))
        elif isinstance(own, Member):
            near = [file for file in members(own.archive) if Path(str(file)).parent == Path(str(own)).parent]
        else:
            near = list(own.parent.iterdir())
        if found := [file for name in names for file in near if file.name == name]:
            return found[0]
        raise UserError(
            f"{own} names its images by id, and {given or 'its folder'} has no {names[0]} or "
            f"{names[0].removesuffix('parquet')}json. Name the file that holds them: data.image_dir=FILE."
        )


def _parts(file: File) -> list[File]:
    """A large Parquet table is a folder of parts."""
    return [*sorted(file.glob("*.parquet"))] if isinstance(file, Path) and file.is_dir() else [file]


def _pairs(file: File) -> Iterator[tuple[str, Any]]:
    import ijson

    with explained(file):
        if ".parquet" not in file.name.lower():
            with open_bytes(file) as stream:
                yield from ijson.kvitems(stream, "", buf_size=1 << 20)
            return
        for row in read_columnar(file, parquet=True):
            key, value = (next(filter(row.values.__contains__, each), "") for each in (_ID_COLUMNS, _CONTENT_COLUMNS))
            if not (key and value):
                raise UserError(f"{file} needs the columns id and base64, and has {', '.join(row.values)}.")
            content = row.values[value]
            yield str(row.values[key]), content.get("bytes") if isinstance(content, dict) else content

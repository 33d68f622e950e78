"""Open a data file, gzipped or not, as text in whatever encoding it was saved in."""

import codecs
import gzip
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, cast

from alignment.errors import UserError

Note = Callable[[str], None]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it begins with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
BAD_BYTES = re.compile("[\ud800-\udfff]")  # What undecodable bytes become, so that the row that has them is named.


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def open_text(path: Path, encoding: str) -> IO[str]:
    """Every kind of line end reads as a newline, also inside a quoted cell."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors="surrogateescape")


def detect_encoding(path: Path, note: Note) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) // 16:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"

    bad = wide = in_runs = 0
    with open_text(path, "utf-8") as text:
        while chunk := text.read(1 << 20):
            if not chunk.isascii():
                invalid = len(BAD_BYTES.findall(chunk))
                bad += invalid
                wide += len(chunk) - len(chunk.encode("ascii", "ignore")) - invalid
                in_runs += sum(map(len, re.findall("[^\x00-\x7f]{4,}", chunk))) if invalid else 0
            if wide > bad + 1000:
                break
    if wide >= bad:
        return "utf-8"
    # Western text has an accent here and there. Whole words of high bytes are another script.
    if in_runs > (bad + wide) / 3:
        raise UserError(
            f"{path} is neither UTF-8 nor Windows-1252. Save it as UTF-8, or name its encoding, "
            "such as data.encoding=gb18030, shift_jis or cp1251."
        )
    note(f"{path.name} is not UTF-8 and was read as Windows-1252; data.encoding names another")
    return "cp1252"

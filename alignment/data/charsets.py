"""Open a data file as text, in whatever encoding it was saved in."""

import io
import re
from collections.abc import Callable
from typing import IO

from alignment.data.archives import File
from alignment.data.archives import open_bytes as open_bytes
from alignment.decoding import MOST_BYTES, encoding_of, remark

Note = Callable[[str], None]

BAD_BYTES = re.compile("[\ud800-\udfff]")  # What undecodable bytes become, so that the row that has them is named.


def no_note(text: str) -> None:
    """For a caller that keeps no ledger."""


def listing(names: list[str], most: int = 20) -> str:
    """Names for a note, as many as can be read at a glance."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def open_text(path: File, encoding: str) -> IO[str]:
    """Every kind of line end reads as a newline, also inside a quoted cell."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors="surrogateescape")


def detect_encoding(path: File, note: Note) -> str:
    with open_bytes(path) as file:
        head = file.read(MOST_BYTES)
    cure = "Mend it, or drop the rows that have such bytes with data.encoding=utf-8 data.on_error=skip."
    encoding = encoding_of(head, str(path), cure)
    if told := remark(head, path.name, encoding, "data.encoding names another"):
        note(told)
    return encoding

"""Rows from JSON and JSON Lines. The content decides which it is, as the two suffixes are often mixed up."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from alignment.data import mimic_it
from alignment.data.archives import File
from alignment.data.charsets import Note, listing, no_note, open_text
from alignment.data.columns import is_known
from alignment.data.records import MAX_IMAGE_BYTES, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, Row
from alignment.errors import UserError

_MAX_SOURCE_CHARS = 6 * MAX_ROW_CHARS + MAX_IMAGE_BYTES  # JSON may spend six characters on one.
# With comments, and the fence around text that was copied from a chat.
_SEPARATORS = re.compile(r"(?:[\s,\ufeff]+|(?:```|#|//).*)*+")
_CHUNK_CHARS = 1 << 20


class Decimal(float):
    """A number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "Decimal":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise ValueError(f"the key '{key}' has two values")
    return values


_DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object, strict=False)


def read_json(path: File, encoding: str, named_lines: bool, note: Note = no_note) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        head = file.read(1 << 16)
    head = head[_skip(head, 0) :]
    first, _, rest = head.partition("\n")
    pretty = first.strip() == "{"
    with open_text(path, encoding) as file:
        if head.startswith("[") and not (rest.startswith("[") and first.rstrip().endswith("]")):
            for index, (line, value) in enumerate(_values(path, file, listed=True), 1):
                yield _row(f"{path}, line {line} (item {index})", value)
        elif (named_lines and not pretty) or (first.rstrip(", ").endswith("}") and rest.lstrip("\n").startswith("{")):
            yield from _lines(path, file)
        else:
            yield from _documents(path, file, note)


def _row(where: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(where, value)
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return Row(where, {"messages": value})
    return Row(where, {}, f"expected an object with named columns, not {json.dumps(value)[:40]}")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        stray = re.search(r",\s*[\]}]\Z", error.doc[max(0, error.pos - 80) : error.pos + 1])
        problem = "remove the comma before the closing bracket" if stray else error.msg.removesuffix(" at")
        return f"not valid JSON ({problem} at column {error.colno})"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def _lines(path: File, file: IO[str]) -> Iterator[Row]:
    number = 0
    while line := file.readline(_MAX_SOURCE_CHARS):
        number += 1
        where = f"{path}, line {number}"
        if len(line) == _MAX_SOURCE_CHARS and not line.endswith("\n"):
            yield Row(where, {}, TOO_LARGE)
            while line and not line.endswith("\n"):
                line = file.readline(_CHUNK_CHARS)
        elif line := line[_skip(line, 0) :].rstrip("\x1a, \t\n"):
            try:
                yield _row(where, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield Row(where, {}, _cause(error))


def _broken(path: File, line: int, cause: str) -> UserError:
    return UserError(f"{path}, line {line}: {cause}. Nothing after it can be read; JSON Lines would allow skipping it.")


def _skip(text: str, at: int) -> int:
    match = _SEPARATORS.match(text, at)
    return match.end() if match else at


def _values(path: File, file: IO[str], listed: bool) -> Iterator[tuple[int, Any]]:
    """The items of a list, or values that follow one another, each with the line where it starts.

    Streaming parsers refuse the NaN that Python writes, and respell numbers, so json is given a list in chunks.
    """
    text = file.read(_CHUNK_CHARS if listed else -1)
    end = _skip(text, 0) + listed
    line = 1 + text.count("\n", 0, end)
    while True:
        start = _skip(text, end)
        first = line + text.count("\n", end, start)
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if len(text) - end < _MAX_SOURCE_CHARS and (more := file.read(max(_CHUNK_CHARS, len(text) - end))):
                text, end = text[end:] + more, 0
                continue
            if listed and text.startswith("]", start):
                if text[start + 1 :].strip("`\x1a \t\n"):
                    raise _broken(path, first, "more text follows the end of the list") from None
            elif listed or start < len(text):
                at = getattr(error, "pos", start)
                if file.read(1) and (at - end >= _MAX_SOURCE_CHARS or str(error).startswith("Unterminated")):
                    raise _broken(path, first, TOO_LARGE) from None
                raise _broken(path, first + text.count("\n", start, at), _cause(error)) from None
            return
        yield first, value
        line = first + text.count("\n", start, end)


def _documents(path: File, file: IO[str], note: Note) -> Iterator[Row]:
    """Objects one after another, or a single one that wraps the rows."""
    values = _values(path, file, listed=False)
    head = list(itertools.islice(values, 2))
    only = head[0][1] if len(head) == 1 and isinstance(head[0][1], dict) else {}
    if mimic_it.is_instructions(only):
        yield from mimic_it.rows(path, only)
    elif (rows := _unwrap(path, only, note)) is not None:
        yield from (_row(f"{path}, item {index}", row) for index, row in enumerate(rows, 1))
    else:
        yield from (_row(f"{path}, line {line}", value) for line, value in itertools.chain(head, values))


def _unwrap(path: File, document: dict[str, Any], note: Note) -> list[Any] | None:
    """The rows of {"data": [...]} and of pandas' layouts; None if the object is itself a row."""
    parts = list(document.values())
    if not parts:
        return None
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    if not any(map(is_known, document)):
        tables = [key for key, part in document.items() if part and isinstance(part, list) and type(part[0]) is dict]
        if len(tables) > 1:
            raise UserError(f"{path} holds several lists of rows ({', '.join(tables)}). Save each as its own file.")
        if tables:
            if others := [key for key in document if key != tables[0]]:
                note(f"{path.name}: the rows are in '{tables[0]}'; keys not read: {listing(others)}")
            return list(document[tables[0]])
        if all(isinstance(part, dict) and any(map(is_known, part)) for part in parts):
            return parts
    if all(isinstance(part, dict) and part and all(map(str.isdigit, part)) for part in parts):
        return [{name: part.get(index) for name, part in document.items()} for index in parts[0]]
    in_columns = all(isinstance(part, list) and part and len(part) == len(parts[0]) for part in parts)
    if in_columns and not any(isinstance(part[0], dict) for part in parts):
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    return None

"""Rows from JSON and JSON Lines. The content decides which it is, as the two suffixes are often mixed up."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from alignment.data.charsets import open_text
from alignment.data.columns import is_known
from alignment.data.records import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, Row
from alignment.errors import UserError

_MAX_SOURCE_CHARS = 6 * MAX_ROW_CHARS  # JSON may spend six characters on one.
# With comments, and the fence around text that was copied from a chat.
_SEPARATORS = re.compile(r"(?:[\s,\ufeff]+|(?:```|#|//).*)*+")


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


def read_json(path: Path, encoding: str, named_lines: bool) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        head = file.read(1 << 16)
    head = head[_skip(head, 0) :]
    first, _, rest = head.partition("\n")
    pretty = first.strip() == "{"
    with open_text(path, encoding) as file:
        if head.startswith("[") and not (rest.startswith("[") and first.rstrip().endswith("]")):
            yield from _array(path, file)
        elif (named_lines and not pretty) or (first.rstrip(", ").endswith("}") and rest.lstrip("\n").startswith("{")):
            yield from _lines(path, file)
        else:
            yield from _documents(path, file.read())


def _row(where: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(where, value)
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return Row(where, {"messages": value})
    return Row(where, {}, f"expected an object with named columns, not {json.dumps(value)[:40]}")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def _lines(path: Path, file: IO[str]) -> Iterator[Row]:
    number = 0
    while line := file.readline(_MAX_SOURCE_CHARS):
        number += 1
        where = f"{path}, line {number}"
        if len(line) == _MAX_SOURCE_CHARS and not line.endswith("\n"):
            yield Row(where, {}, TOO_LARGE)
            while line and not line.endswith("\n"):
                line = file.readline(1 << 20)
        elif line := line[_skip(line, 0) :].rstrip("\x1a, \t\n"):
            try:
                yield _row(where, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield Row(where, {}, _cause(error))


def _broken(path: Path, line: int, cause: str) -> UserError:
    return UserError(f"{path}, line {line}: {cause}. Nothing after it can be read; JSON Lines would allow skipping it.")


def _skip(text: str, at: int) -> int:
    match = _SEPARATORS.match(text, at)
    return match.end() if match else at


def _array(path: Path, file: IO[str]) -> Iterator[Row]:
    """One element at a time, so that memory does not grow with the file."""
    text = file.read(1 << 20)
    at = _skip(text, 0) + 1
    line, counted, index = 1, 0, 0
    while True:
        at = _skip(text, at)
        line, counted = line + text.count("\n", counted, at), at
        if text.startswith("]", at):
            if (text[at + 1 :] + file.read(1 << 20)).strip("`\x1a \t\n"):
                raise _broken(path, line, "more text follows the end of the list")
            return
        try:
            value, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if cut_short and len(text) - at > _MAX_SOURCE_CHARS:
                raise _broken(path, line, TOO_LARGE) from None
            if not cut_short or not (more := file.read(max(1 << 20, len(text) - at))):
                raise _broken(path, line + text.count("\n", at, error.pos), f"not valid JSON ({error.msg})") from None
            text, at, counted = text[at:] + more, 0, 0
        except (ValueError, RecursionError) as error:
            raise _broken(path, line, _cause(error)) from None
        else:
            index += 1
            yield _row(f"{path}, line {line} (item {index})", value)


def _documents(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, or a single one that wraps the rows."""
    line, counted, at = 1, 0, _skip(text, 0)
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise _broken(path, getattr(error, "lineno", line), _cause(error)) from None
        alone, at = at == _skip(text, 0), _skip(text, end)
        if alone and at == len(text) and isinstance(value, dict) and (rows := _unwrap(path, value)) is not None:
            yield from (_row(f"{path}, item {index}", row) for index, row in enumerate(rows, 1))
        else:
            yield _row(f"{path}, line {line}", value)


def _unwrap(path: Path, document: dict[str, Any]) -> list[Any] | None:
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
            return list(document[tables[0]])
        if all(isinstance(part, dict) and any(map(is_known, part)) for part in parts):
            return parts
    if all(isinstance(part, dict) and part and all(map(str.isdigit, part)) for part in parts):
        return [{name: part.get(index) for name, part in document.items()} for index in parts[0]]
    in_columns = all(isinstance(part, list) and part and len(part) == len(parts[0]) for part in parts)
    if in_columns and not any(isinstance(part[0], dict) for part in parts):
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    return None

"""Rows from one file of any supported format."""

import re
from collections.abc import Iterator
from pathlib import Path

from alignment.data.archives import COMPRESSIONS, File, explained, open_bytes
from alignment.data.charsets import Note, detect_encoding, open_text
from alignment.data.columnar import read_columnar
from alignment.data.columns import mapped_names
from alignment.data.json_files import read_json
from alignment.data.records import Row
from alignment.data.tables import find_header, read_csv
from alignment.data.workbooks import read_workbook
from alignment.errors import UserError
from alignment.recipe.data_schema import Source

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".xlsm", ".txt")


def suffix(path: File) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def read_file(path: File, source: Source, note: Note) -> Iterator[Row]:
    with explained(path):
        for row in _rows(path, source, note):
            row.origin = row.origin or path
            yield row


def _rows(path: File, source: Source, note: Note) -> Iterator[Row]:
    kind, mapped = suffix(path), mapped_names(source.columns)
    with open_bytes(path) as file:
        magic = file.read(4)
    if magic == b"PAR1" or kind in (".parquet", ".arrow"):
        return read_columnar(path, parquet=kind != ".arrow")
    if magic == b"\xd0\xcf\x11\xe0":
        raise UserError(f"{path} is an old or password-protected Excel file. Save it as plain .xlsx or .csv.")
    if kind in (".xlsx", ".xlsm"):
        return read_workbook(path, source.sheet, mapped, note)
    if magic == b"PK\x03\x04":
        raise UserError(f"{path} is a zip archive. Name it .zip, or, if it is a spreadsheet, save it as .xlsx or .csv.")
    encoding = source.encoding or detect_encoding(path, note)
    if kind in (".csv", ".tsv"):
        return read_csv(path, encoding, mapped, tabs=kind == ".tsv", note=note)
    with open_text(path, encoding) as text:
        head = text.read(4096).lstrip("\ufeff \t\n")
    if kind in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"', head):
        return read_json(path, encoding, named_lines=kind != ".json", note=note)
    if kind != ".txt":
        raise UserError(f"{path} is not a known kind of file. Its name should end in one of {' '.join(SUFFIXES)}.")
    # Excel saves "Unicode text" as a tab-separated .txt.
    if _has_header(head, mapped):
        return read_csv(path, encoding, mapped, tabs=True, note=note)
    return _text_lines(path, encoding)


def _has_header(head: str, mapped: set[str]) -> bool:
    return any(find_header([line.split(mark) for line in head.split("\n")[:5]], mapped)[1] > 1 for mark in "\t,;")


def _text_lines(path: File, encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield Row(f"{path}, line {number}", {"text": line.removesuffix("\n")})

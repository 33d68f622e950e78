"""Rows from one file of any supported format."""

import csv
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import ParseError

from alignment.data.charsets import Note, detect_encoding, open_bytes, open_text
from alignment.data.columnar import read_columnar
from alignment.data.columns import mapped_names
from alignment.data.json_files import read_json
from alignment.data.records import Row
from alignment.data.tables import find_header, read_csv
from alignment.data.workbooks import read_workbook
from alignment.errors import UserError
from alignment.recipe.data_schema import Source

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".xlsm", ".txt")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, source: Source, note: Note) -> Iterator[Row]:
    try:
        yield from _rows(path, source, note)
    except (OSError, EOFError, ValueError, KeyError, csv.Error, zlib.error, zipfile.BadZipFile, ParseError) as error:
        raise UserError(f"Cannot read {path}: {str(error).partition(chr(10))[0]}") from error


def _rows(path: Path, source: Source, note: Note) -> Iterator[Row]:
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
        raise UserError(f"{path} is a zip archive. Unpack it, or, if it is a spreadsheet, save it as .xlsx or .csv.")
    encoding = source.encoding or detect_encoding(path, note)
    if kind in (".csv", ".tsv"):
        return read_csv(path, encoding, mapped, tabs=kind == ".tsv")
    with open_text(path, encoding) as text:
        head = text.read(4096).lstrip("\ufeff \t\n")
    if kind in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"', head):
        return read_json(path, encoding, named_lines=kind != ".json")
    if kind != ".txt":
        raise UserError(f"{path} is not a known kind of file. Its name should end in one of {' '.join(SUFFIXES)}.")
    # Excel saves "Unicode text" as a tab-separated .txt.
    return read_csv(path, encoding, mapped, tabs=True) if _has_header(head, mapped) else _text_lines(path, encoding)


def _has_header(head: str, mapped: set[str]) -> bool:
    return any(find_header([line.split(mark) for line in head.split("\n")[:5]], mapped)[1] > 1 for mark in "\t,;")


def _text_lines(path: Path, encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield Row(f"{path}, line {number}", {"text": line.removesuffix("\n")})

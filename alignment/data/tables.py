"""Rows from CSV and TSV, and what all tables share: finding the header. Every cell stays text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from alignment.data.archives import File
from alignment.data.charsets import Note, no_note, open_text
from alignment.data.columns import is_known, normal
from alignment.data.image_columns import NAMES as IMAGE_NAMES
from alignment.data.records import MAX_IMAGE_BYTES, MAX_ROW_CHARS, TOO_LARGE, Malformed, Row
from alignment.errors import UserError

HEADER_SEARCH_ROWS = 30
Line = tuple[str, list[Any] | str]  # Where it is, and its cells or why they could not be read.


def filled(cells: Iterable[Any]) -> list[Any]:
    return [cell for cell in cells if not isinstance(cell, str) or cell.strip()]


def find_header(head: list[list[Any]], mapped: set[str]) -> tuple[int, int]:
    """The header's place among the first rows, and how many of its names are recognised."""
    known = [len({normal(str(c)) for c in row if is_known(str(c)) or normal(str(c)) in mapped}) for row in head]
    widths = [len(filled(row)) for row in head]
    widest = max(widths, default=0)
    # The first row that will do, since a later one may be data that happens to read "question, answer".
    for enough in (2, 1):
        for index, count in enumerate(known):
            if count >= enough and widths[index] * 2 > widest or count >= 3:
                # A row of group names, such as Prompt and Answers, may stand above the names of the columns.
                grouped = widths[index] < widest and known[index + 1 : index + 2] > [count]
                return index + grouped, known[index + grouped]
    return (widths.index(widest) if head else 0), 0


def table_rows(lines: Iterator[Line], mapped: set[str], note: Note = no_note) -> Iterator[Row]:
    lines = (line for line in lines if isinstance(line[1], str) or filled(line[1]))
    head = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    if not head:
        return
    start, _ = find_header([[] if isinstance(cells, str) else cells for _, cells in head], mapped)
    where, header = head[start]
    if isinstance(header, str):
        raise UserError(f"{where}: {header}.")
    names = [str(name).strip("\ufeff \t\n\xa0") for name in header]
    plain = [normal(name) for name in names]
    for name in names:
        if plain.count(normal(name)) > 1 and (is_known(name) or normal(name) in (*mapped, *IMAGE_NAMES)):
            raise UserError(f"{where}: two columns are called '{name}'. Rename or remove one.")
    if above := sum(not re.match(r"sep=|```", str(cells[0])) for _, cells in head[:start]):
        rows = f"{above} rows above it were" if above > 1 else "row above it was"
        note(f"{where} is the header, and the {rows} not read")
    nameless = [place for place, name in enumerate(names) if not name]
    for where, cells in itertools.chain(head[start + 1 :], lines):
        if isinstance(cells, str):
            yield Row(where, {}, cells)
        elif filled(cells[len(names) :]):
            yield Row(where, {}, f"it has {len(cells)} cells and the header {len(names)}; is a quote missing?")
        elif filled(cells) == ["```"]:  # The end of a table that was copied from a chat.
            continue
        elif [str(cell).strip("\ufeff ") for cell in cells] != names:  # Joined exports repeat their header.
            pairs = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
            values = {name: cell for name, cell in pairs if name}
            for place in [place for place in nameless if filled(cells[place : place + 1])]:
                nameless.remove(place)
                note(f"{head[start][0]}: column {place + 1} has no name, and was not read")
            fault = next((str(cell) for cell in values.values() if isinstance(cell, Malformed)), None)
            yield Row(where, values, fault, flat=True)


def read_csv(path: File, encoding: str, mapped: set[str], tabs: bool, note: Note = no_note) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + MAX_IMAGE_BYTES))
    with open_text(path, encoding) as file:
        head = file.read(1 << 18).lstrip("\ufeff")
    declared = re.match(r'"?sep=(.)"?\n', head)
    dialect = _dialect(head, declared[1] if declared else "\t,;|" if tabs else ",;\t|", mapped)
    if dialect["delimiter"] == "\t" and _quotes_are_text(path, encoding):
        dialect["quoting"] = csv.QUOTE_NONE
    with open_text(path, encoding) as file:
        yield from table_rows(_lines(path, csv.reader(file, strict=True, **dialect)), mapped, note)


def _dialect(head: str, delimiters: str, mapped: set[str]) -> dict[str, Any]:
    """The delimiter that makes a header appear. Counting characters would be misled by the commas in prose."""
    best: tuple[tuple[int, int], dict[str, Any]] = ((-1, -1), {})
    for delimiter in delimiters:
        rows = (row for row in csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True) if filled(row))
        first = list(itertools.islice(rows, HEADER_SEARCH_ROWS)) or [[]]
        start, known = find_header(first, mapped)
        width = len(first[start])
        merit = (known, sum(len(row) == width for row in first) if width > 1 else 0)
        if merit > best[0]:
            # Spaces after a delimiter are layout only if the header has them too.
            header = next((line for line in head.split("\n") if all(name in line for name in first[start])), "")
            spaced = header.count(f"{delimiter} ") >= max(width - 1, 1)
            best = (merit, {"delimiter": delimiter, "skipinitialspace": spaced})
    return best[1]


def _quotes_are_text(path: File, encoding: str) -> bool:
    """Spreadsheets quote a TSV's cells. Scripts often do not, and then a quote is only a character."""
    with open_text(path, encoding) as file:
        if len({line.count("\t") for line in file if "\t" in line}) > 1:
            return False
    with open_text(path, encoding) as file:
        try:
            for _ in csv.reader(file, delimiter="\t", strict=True):
                pass
        except csv.Error:
            return True
    return False


def _lines(path: File, reader: Any) -> Iterator[Line]:
    while True:
        where = f"{path}, line {reader.line_num + 1}"
        try:
            yield where, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield where, TOO_LARGE if "field limit" in str(error) else "a quote is not closed, or not doubled in a cell"

"""Rows from an XLSX workbook, each cell as the text that was typed."""

import datetime
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from alignment.data.charsets import Note, open_bytes
from alignment.data.records import Malformed, Row
from alignment.data.tables import HEADER_SEARCH_ROWS, Line, filled, find_header, table_rows
from alignment.errors import UserError, suggest

_CELL_REFERENCE = re.compile(r"(?<![A-Za-z])\$?[A-Z]{1,3}\$?\d+(?![\d(])|\[")


def read_workbook(path: Path, sheet: str | None, mapped: set[str], note: Note) -> Iterator[Row]:
    import openpyxl

    with ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            typed, computed = (
                stack.enter_context(
                    closing(openpyxl.load_workbook(stack.enter_context(open_bytes(path)), True, data_only=values))
                )
                for values in (False, True)
            )
        tables = {page.title: (page, computed[page.title]) for page in typed.worksheets}
        if sheet is None:
            sheet = _choose_sheet(path, tables, mapped)
        elif sheet not in tables:
            raise UserError(f"{path} has no sheet '{sheet}'. {suggest(sheet, tables)}")
        yield from table_rows(_lines(path, *tables[sheet], note), mapped)


def _choose_sheet(path: Path, tables: dict[str, tuple[Any, Any]], mapped: set[str]) -> str:
    known = {}
    for title, pages in tables.items():
        rows = (list(cells) for _, cells in _lines(path, *pages, lambda _: None) if filled(cells))
        if head := list(itertools.islice(rows, HEADER_SEARCH_ROWS)):
            known[title] = min(find_header(head, mapped)[1], 2)
    best = [title for title in known if known[title] == max(known.values())]
    best = [title for title in best if tables[title][0].sheet_state == "visible"] or best or list(tables)[:1]
    if len(best) > 1:
        raise UserError(f"{path} has tables on several sheets: {', '.join(best)}. Choose one: data.sheet='{best[0]}'.")
    return best[0]


def _lines(path: Path, typed: Any, computed: Any, note: Note) -> Iterator[Line]:
    for page in (typed, computed):
        page.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    for number, (cells, results) in enumerate(zip(typed.iter_rows(), computed.iter_rows(), strict=True), 1):
        texts = list(map(_cell, cells, results))
        if any(cell.data_type == "f" and text != cell.value for cell, text in zip(cells, texts, strict=True)):
            note(f"{path.name} has formulas that read other cells, and their results were taken")
        yield f"{path}, sheet {typed.title}, row {number}", texts


def _cell(cell: Any, result: Any) -> str | Malformed:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "f":
        formula = str(getattr(value, "text", value))
        if formula.upper() in ("=TRUE()", "=FALSE()"):  # How LibreOffice stores a truth value.
            return formula[1:-2].upper()
        # "=1+1" is somebody's answer. A formula that reads other cells was meant to be computed.
        value = formula if result.value is None or not _CELL_REFERENCE.search(formula) else result.value
        if result.data_type == "e" and value is result.value:
            return Malformed(f"the formula in {cell.coordinate} gives {value}")
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return unescape(str(value)).replace("\r\n", "\n")


def _number(value: float, style: str) -> str:
    """Zero padding, fixed decimals and per cent are applied; other styles are not part of the text."""
    if simple := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", style):
        whole, decimals, percent = simple[1], len(simple[2] or ""), simple[3]
        shown = value * 100 if percent else value
        if abs(round(shown, decimals) - shown) < 1e-9:  # A style that rounds would turn near scores into ties.
            return f"{shown:0{len(whole) + decimals + bool(decimals)}.{decimals}f}{percent}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"

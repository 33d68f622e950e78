"""Excel files for the tests."""

import openpyxl


def workbook(path, sheets, merged=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    for cells in merged:
        page.merge_cells(cells)
    book.save(path)
    return path

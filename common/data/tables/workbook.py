"""Workbooks: .xlsx, .xls and .ods."""

import io
import logging
import re
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fedsieve.common.data.tables.opendocument import Range, extents_of
from fedsieve.common.data.tables.sheet import Reading, Sheet, check_table, columns_of
from fedsieve.common.errors import InputError

log = logging.getLogger(__name__)

_CELL = re.compile(rb'<c\b[^>]*?\sr="([A-Z]{1,3})(\d{1,7})"[^>/]*>(?:[^<]++|<(?!/?c\b))*+</c>')
# A formula whose saved value is an empty text has the type `str`.
_UNSAVED = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^>]*?(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
# Calamine holds the whole rectangle from A1 to the last cell.
_FREE_AREA, _AREA_PER_CELL, _MOST_STRAYS = 2**18, 20, 10

Rows = list[list[Any]]


def read_workbook(path: Path, reading: Reading) -> Sheet:
    content, unsaved = _screened(path) if zipfile.is_zipfile(path) else (path.read_bytes(), [])
    merged = _merged_in_ods(path) if zipfile.is_zipfile(path) else {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {
            about.name: _rows(book, about.name, merged.get(about.name))
            for about in book.sheets_metadata
            if (about.typ, about.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        }
    except CalamineError as error:
        raise ValueError(error) from error
    # A sheet of notes has no rows of several cells.
    tables = {
        title: rows
        for title, rows in sheets.items()
        if sum(len(row) - row.count("") > 1 for row in rows) > 1
    }
    if len(sheets := tables or {title: rows for title, rows in sheets.items() if rows}) > 1:
        raise InputError(
            f"{path} has tables on several sheets ({', '.join(sheets)}): keep only one"
        )
    rows = next(iter(sheets.values()), [])
    for letters, line in unsaved:
        row, column = rows[int(line) - 1 : int(line)], _position(letters) - 1
        if row and row[0][column : column + 1] == [""]:
            raise InputError(
                f"{path}, cell {(letters + line).decode()}: its formulas have no saved values. "
                "Open it in a spreadsheet program, and save it again."
            )
    return Sheet(columns_of(rows), np.arange(1, len(rows) + 1))


def _rows(book: CalamineWorkbook, title: str, merged: list[Range] | None) -> Rows:
    """A cell that is merged over several rows holds for each of them."""
    sheet = book.get_sheet_by_name(title, load_merged_cells=merged is None)
    rows: Rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in (
        sheet.merged_cell_ranges if merged is None else merged
    ) or ():
        for row in rows[top + 1 : bottom + 1] if left == right < len(rows[0]) else ():
            if row[left] != "":  # pandas writes spans that are too long
                break
            row[left] = rows[top][left]
    return rows


def _merged_in_ods(path: Path) -> dict[str, list[Range]]:
    with zipfile.ZipFile(path) as given:
        extents = (
            extents_of(given.read(name)) if (name := "content.xml") in given.namelist() else {}
        )
    for title, extent in extents.items():
        if extent.rows * extent.columns > _FREE_AREA + _AREA_PER_CELL * extent.cells:
            raise InputError(
                f"{path}, sheet {title}: its cells reach to row {extent.rows} and column "
                f"{extent.columns}, far from its table. Delete the stray ones."
            )
    return {title: extent.merged for title, extent in extents.items()}


def _screened(path: Path) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """The file without stray cells, and the places of formulas that have no value."""
    content, unsaved = io.BytesIO(), []
    with zipfile.ZipFile(path) as given, zipfile.ZipFile(content, "w") as screened:
        check_table(size=sum(entry.file_size for entry in given.infolist()))
        for name in given.namelist():
            part = given.read(name)
            if name.startswith("xl/worksheets/"):
                unsaved += _UNSAVED.findall(part)
                part = _without_strays(path, part)
            screened.writestr(name, part)
    return content.getvalue(), unsaved


def _without_strays(path: Path, part: bytes) -> bytes:
    places = np.fromiter(
        ((int(cell[2]), _position(cell[1])) for cell in _CELL.finditer(part)), (np.int64, 2)
    )
    most = _FREE_AREA + _AREA_PER_CELL * len(places)
    if places.max(axis=0, initial=0).prod() <= most:
        return part
    rows, columns = np.sort(places, axis=0)[max(0, len(places) - 1 - _MOST_STRAYS)]
    if rows * columns > most:
        raise InputError(f"{path} has many cells that lie far from its table: delete them")

    def unless_stray(cell: re.Match[bytes]) -> bytes:
        if int(cell[2]) <= 2 * rows + _MOST_STRAYS and _position(cell[1]) <= columns + _MOST_STRAYS:
            return cell[0]
        log.warning(
            "%s: cell %s is far from the table, and is skipped", path, (cell[1] + cell[2]).decode()
        )
        return b""

    return _CELL.sub(unless_stray, part)


@cache
def _position(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))

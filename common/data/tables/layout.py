"""Finds the table among a sheet's titles, notes and empty cells."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsieve.common.data.amounts import is_numeral
from fedsieve.common.data.cells import is_date, is_missing
from fedsieve.common.data.dataset import canonical
from fedsieve.common.data.tables.sheet import Reading, Sheet
from fedsieve.common.errors import InputError

log = logging.getLogger(__name__)

LABEL_NAMES = ("label", "target", "class", "y")
_PREVIEW = 200
_TOTALS = ("total", "totals", "grand total", "sum")
_MOST_NOTES, _LONGEST_UNIT = 5, 20


@dataclass(frozen=True)
class Layout:
    rows: NDArray[np.intp]
    """Those that are samples."""
    names: dict[int, str]
    """Of the table's columns, by position. One with no heading is named by its number from 1."""
    has_header: bool


def find_layout(path: Path, sheet: Sheet, reading: Reading) -> Layout:
    """The sheet's columns must be trimmed text."""
    filled = np.zeros((len(sheet.columns), len(sheet.lines)), dtype=bool)
    for flags, column in zip(filled, sheet.columns, strict=True):
        flags[:] = pc.not_equal(column, "")
    if sheet.header is None:
        filled[_side_notes(filled)] = False
    if not len(rows := np.flatnonzero(filled.any(axis=0))):
        raise InputError(f"{path} is empty")
    header = list(map(canonical, sheet.header or ()))
    if sheet.header is None:
        # A short row is whole if it lacks only columns that are empty in every row.
        widths = range(np.flatnonzero(filled.any(axis=1))[-1] + 1, len(filled))
        sheet = replace(sheet, misfits={n: w for n, w in sheet.misfits.items() if w not in widths})
        header, rows = _below_titles(path, sheet, filled, rows, reading.label)
        rows = _above_notes(path, sheet, filled, rows)
    elif not reading.labelled:  # each record gets its prediction, so that the two line up
        rows = np.arange(len(sheet.lines))
    _check_rows(path, sheet, rows)
    names = {
        position: (header[position] if header else "") or str(position + 1)
        for position, flags in enumerate(filled)
        if (header and header[position]) or flags[rows].any()
    }
    return Layout(rows, names, bool(header))


def _side_notes(filled: NDArray[np.bool_]) -> slice:
    """The columns past an empty one, if they have only a few cells beside a far longer table."""
    counts = filled.sum(axis=1)
    beyond = np.cumsum(counts[::-1])[::-1]
    is_gap = (counts == 0) & (beyond <= _MOST_NOTES) & (2 * beyond < counts.max(initial=0) - 1)
    return slice(next(iter(np.flatnonzero(is_gap)), len(counts)), None)


def _below_titles(
    path: Path, sheet: Sheet, filled: NDArray[np.bool_], rows: NDArray[np.intp], label: str | None
) -> tuple[list[str], NDArray[np.intp]]:
    """The header, if there is one, and the other rows."""
    top, used = rows[: 2 * _PREVIEW], filled.sum(axis=1) > 0
    columns = [
        c.take(top).to_pylist() if flag else [""] * len(top)
        for c, flag in zip(sheet.columns, used, strict=True)
    ]
    preview = [list(map(canonical, cells)) for cells in zip(*columns, strict=True)]
    counts = filled[:, top].sum(axis=0)
    is_full = (counts > max(1, counts.max() // 2)) & ~np.isin(sheet.lines[top], list(sheet.misfits))
    start = int(np.argmax(is_full))
    if len(top) < 2:
        raise InputError(f"{path} needs a header and a row, or several rows")
    if start + 1 < len(top) and _is_header(preview[start], preview[start + 1 :], label):
        _refuse_second_header(path, sheet, rows[start], used)
        if has_units := _holds_units(preview[start + 1], preview[start + 2 :]):
            log.info("%s: skipped the units at line %d", path, sheet.lines[rows[start + 1]])
        return preview[start], rows[start + 1 + has_units :]
    # With no header below it, a row of several cells is a sample, however sparse.
    titles = [i for i in range(start) if counts[i] == 1 and not _is_value(max(preview[i]))]
    return [], np.delete(rows, titles)


def _is_header(first: list[str], rest: list[list[str]], label: str | None) -> bool:
    others = [cells for cells in rest if cells != first] or rest[:1]
    like_names = like_data = 0
    for head, cells in zip(first, map(set, zip(*others, strict=True)), strict=True):
        if (
            head
            and head in (canonical(label or ""), *LABEL_NAMES)
            and not (head in cells or _is_value(head))
        ):
            return True
        if _is_value(head) or (head and head in cells):
            like_data += 1
        elif not is_missing(head):
            like_names += all(_is_value(cell) or is_missing(cell) for cell in cells)
    return like_names >= like_data


def _holds_units(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a row has words above numbers, and nothing that any row below it has."""
    above_numbers = 0
    for cell, below in zip(first, map(set, zip(*rest, strict=True)), strict=False):
        is_word = not (cell[:1].isdigit() or _is_value(cell) or len(cell) > _LONGEST_UNIT)
        if cell and (cell in below or is_missing(cell) or not is_word):
            return False
        above_numbers += bool(cell) and any(map(_is_value, below))
    return above_numbers > 0


def _is_value(cell: str) -> bool:
    return is_numeral(cell) or is_date(cell)


def _refuse_second_header(path: Path, sheet: Sheet, row: int, used: NDArray[np.bool_]) -> None:
    is_alike = np.arange(len(sheet.lines)) > row
    for position in np.flatnonzero(used):
        if is_alike.any():
            is_alike &= np.asarray(pc.equal(sheet.columns[position], sheet.columns[position][row]))
    for line in sheet.lines[is_alike][:1]:
        raise InputError(f"{path}, line {line}: the header appears again")


def _above_notes(
    path: Path, sheet: Sheet, filled: NDArray[np.bool_], rows: NDArray[np.intp]
) -> NDArray[np.intp]:
    """A note is one cell of several words, under an empty row at the table's end."""
    for start in range(max(1, len(rows) - _MOST_NOTES), len(rows)):
        notes = rows[start:]
        if (
            rows[start] > rows[start - 1] + 1
            and filled[:, rows[0]].sum() > 1
            and all(
                len(cells := np.flatnonzero(filled[:, row])) == 1
                and " " in sheet.columns[cells[0]][row].as_py()
                for row in notes
            )
        ):
            log.info(
                "%s: skipped the note at line %d, under the table", path, sheet.lines[notes[0]]
            )
            return rows[:start]
    return rows


def _check_rows(path: Path, sheet: Sheet, rows: NDArray[np.intp]) -> None:
    lines, first = sheet.lines[rows], sheet.columns[0]
    for line in lines[np.isin(lines, list(sheet.misfits))][:1]:
        raise InputError(
            f"{path}, line {line}: {sheet.misfits[line]} cells, but most rows have "
            f"{len(sheet.columns)}"
        )
    last = first[rows[-1]]
    if (
        canonical(last.as_py()).rstrip(":") in _TOTALS
        and pc.sum(pc.equal(first, last)).as_py() == 1
    ):
        raise InputError(
            f"{path}, line {lines[-1]}: this is a row of totals, not a sample. Remove it."
        )

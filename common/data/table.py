"""Tables as people and spreadsheets save them: titles, headers, labels and odd spellings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data.cells import Unclear, is_date, is_missing, is_numeral, respelled
from fedsieve.common.data.dataset import MEMBER, Cells, Dataset, canonical
from fedsieve.common.data.sheets import Lines, Sheet
from fedsieve.common.errors import InputError

MAX_LABEL = 200
_PREVIEW = 200
_LABEL_NAMES = ("label", "target", "class", "y")
_TOTALS = ("total", "totals", "grand total", "sum")


def read_table(
    path: Path,
    sheet: Sheet,
    label: str | None,
    ignore: Sequence[str],
    labelled: bool,
    day_first: bool | None,
    dates: bool,
) -> Dataset:
    """Columns of a table with no header are named by their position, from 1."""
    if not sheet.lines:
        raise InputError(f"{path} is empty")
    if sheet.header is None:
        header, lines = _separate_header(path, _drop_titles(path, sheet.lines), label)
    else:
        header, lines = list(map(canonical, sheet.header)), sheet.lines
    _refuse_totals(path, lines)
    rows = np.array(list(lines))
    columns = _name_columns(path, header, lines, set(map(canonical, ignore)))
    for name, cells in columns.items():
        try:
            values = respelled(cells.values, sheet.separator, day_first, dates)
        except Unclear as error:
            line = rows[cells.first(cells.values.index(error.cell))]
            raise InputError(f"{path}, line {line}, column {name!r}: {error}") from None
        columns[name] = replace(cells, values=values)

    labels = None
    if labelled:
        cells = columns.pop(_label_column(path, label, list(columns), bool(header)))
        for index, value in enumerate(cells.values):
            if is_missing(value) or len(value) > MAX_LABEL:
                problem = "no label" if is_missing(value) else "this is text, not a label"
                raise InputError(f"{path}, line {rows[cells.first(index)]}: {problem}")
        labels = cells.spread(list(map(canonical, cells.values)))
    member = _membership(path, columns.pop(MEMBER)) if MEMBER in columns else None
    if not columns:
        raise InputError(f"{path} has no feature columns")
    return Dataset.table(str(path), columns, labels, rows, member)


def _membership(path: Path, cells: Cells) -> NDArray[np.bool_]:
    values = list(map(canonical, cells.values))
    if not np.isin(values, ("1", "true", "yes", "0", "false", "no")).all():
        raise InputError(f"{path}: the column {MEMBER} must hold only 1 and 0")
    return cells.spread(np.isin(values, ("1", "true", "yes")))


def _drop_titles(path: Path, lines: Lines) -> Lines:
    """Skip the lines of text above the table, and refuse any other row that does not fit it."""
    width = Counter(map(len, lines.values())).most_common(1)[0][0]
    for line, cells in list(islice(lines.items(), _PREVIEW)):
        filled = [cell for cell in cells if cell]
        if len(filled) > max(1, width // 2) or width == 1 or is_numeral(filled[0]):
            break
        del lines[line]
    for line, cells in lines.items():
        if len(cells) < width or any(cells[width:]):
            raise InputError(f"{path}, line {line}: {len(cells)} cells, but most rows have {width}")
        del cells[width:]
    return lines


def _separate_header(path: Path, lines: Lines, label: str | None) -> tuple[list[str], Lines]:
    if len(lines) < 2:
        raise InputError(f"{path} needs a header and a row, or several rows")
    first, *rest = lines.values()
    preview = [cells for cells in rest[:_PREVIEW] if cells != first] or rest[:1]
    columns = [set(map(canonical, column)) for column in zip(*preview, strict=True)]
    numeric = [all(_is_value(c) or is_missing(c) for c in cells) for cells in columns]
    heads = [canonical(cell) for cell in first]
    like_names = sum(
        over_numbers and not _is_value(head) and not is_missing(head)
        for head, over_numbers in zip(heads, numeric, strict=True)
    )
    like_data = sum(
        _is_value(head) or (bool(head) and head in cells)
        for head, cells in zip(heads, columns, strict=True)
    )
    names_label = any(
        head in (canonical(label or ""), *_LABEL_NAMES) and not is_numeral(head)
        for head, cells in zip(heads, columns, strict=True)
        if head and head not in cells
    )
    if like_data > like_names and not names_label:
        return [], lines
    for line, cells in islice(lines.items(), 1, None):
        if cells == first:
            raise InputError(f"{path}, line {line}: the header appears again")
    return heads, dict(islice(lines.items(), 1, None))


def _is_value(cell: str) -> bool:
    return is_numeral(cell) or is_date(cell)


def _name_columns(
    path: Path, header: list[str], lines: Lines, ignore: set[str]
) -> dict[str, Cells]:
    columns: dict[str, Cells] = {}
    for position, cells in enumerate(zip(*lines.values(), strict=True)):
        name = (header[position] if header else "") or str(position + 1)
        unnamed = not header or not header[position]
        if name in ignore or (unnamed and not any(cells)):
            continue
        if name in columns:
            raise InputError(f"{path} has two columns named {name!r}")
        columns[name] = Cells.of(cells)
    return columns


def _refuse_totals(path: Path, lines: Lines) -> None:
    *earlier, last = lines
    first_cell = lines[last][0]
    if canonical(first_cell).rstrip(":") in _TOTALS and all(
        lines[n][0] != first_cell for n in earlier
    ):
        raise InputError(f"{path}, line {last}: this is a row of totals, not a sample. Remove it.")


def _label_column(path: Path, label: str | None, names: list[str], has_header: bool) -> str:
    if label is None:
        usual = [name for name in names if name in _LABEL_NAMES]
        if len(usual) == 1:
            return usual[0]
    elif canonical(label) in names:
        return canonical(label)
    problem = "needs --label" if label is None else f"has no column {label!r}"
    choices = ", ".join(names[:30]) if has_header else f"1 to {names[-1]} (it has no header)"
    raise InputError(f"{path} {problem}. Its columns are {choices}.")

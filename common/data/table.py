"""Delimited text tables, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data.cells import is_missing, is_numeral
from fedsieve.common.data.dataset import MEMBER, Dataset, canonical, canonical_all
from fedsieve.common.errors import InputError

MAX_CELL = 200
_PREVIEW = 200
_LABEL_NAMES = ("label", "target", "class", "y")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_COMMA_GROUP = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_DIGIT_GROUP = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_WHOLE = re.compile(r"[+-]?\d+")
_TOTALS = ("total", "totals", "grand total", "sum")

Lines = dict[int, list[str]]


def read_table(path: Path, label: str | None, ignore: Sequence[str], labelled: bool) -> Dataset:
    """Columns of a table with no header are named by their position, from 1."""
    try:
        text = unicodedata.normalize("NFKC", path.read_text("utf-8-sig")).replace("−", "-")
        separator, lines = _split(text)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error
    except csv.Error as error:
        raise InputError(f"{path} is not a valid table: {error}") from error
    header, lines = _separate_header(path, _drop_titles(path, lines), label)
    _refuse_totals(path, lines)
    columns = {
        name: _with_decimal_points(f"{path}, column {name!r}", cells, separator)
        for name, cells in _name_columns(path, header, lines, set(map(canonical, ignore))).items()
    }
    rows = np.array(list(lines))

    name = _label_column(path, label, list(columns), bool(header)) if labelled else None
    labels = columns.pop(name, None) if name else None
    if labels is not None:
        labels = canonical_all(labels)
        for value in np.unique(labels):
            if is_missing(value):
                raise InputError(f"{path}, line {rows[np.argmax(labels == value)]}: no label")
    member = _membership(path, columns.pop(MEMBER)) if MEMBER in columns else None
    if not columns:
        raise InputError(f"{path} has no feature columns")
    cells = np.stack(list(columns.values()), axis=1)
    return Dataset(str(path), cells, labels, rows, tuple(columns), member)


def _membership(path: Path, cells: NDArray[np.str_]) -> NDArray[np.bool_]:
    values = canonical_all(cells)
    if not np.isin(values, ("1", "true", "yes", "0", "false", "no")).all():
        raise InputError(f"{path}: the column {MEMBER} must hold only 1 and 0")
    return np.isin(values, ("1", "true", "yes"))


def _split(text: str) -> tuple[str, Lines]:
    """The non-empty rows by line number, split at the separator that gives the most even table."""

    def evenness(separator: str) -> tuple[int, bool]:
        rows = islice(csv.reader(io.StringIO(text[: 2**17]), delimiter=separator), _PREVIEW)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        # Decimal commas can line up by chance, so a comma loses a tie.
        return max(widths.values(), default=0), separator != ","

    separator = max(",;\t|", key=evenness)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return separator, {line: cells for line, cells in rows if any(cells)}


def _drop_titles(path: Path, lines: Lines) -> Lines:
    """Skip the lines of text above the table, and refuse any other row that does not fit it."""
    if not lines:
        raise InputError(f"{path} is empty")
    width = Counter(map(len, lines.values())).most_common(1)[0][0]
    for line, cells in list(islice(lines.items(), _PREVIEW)):
        filled = [cell for cell in cells if cell]
        if len(filled) > max(1, width // 2) or width == 1 or is_numeral(filled[0]):
            break
        del lines[line]
    for line, cells in lines.items():
        if len(cells) < width or any(cells[width:]):
            raise InputError(f"{path}, line {line}: {len(cells)} cells, but most rows have {width}")
    return {line: cells[:width] for line, cells in lines.items()}


def _separate_header(path: Path, lines: Lines, label: str | None) -> tuple[list[str], Lines]:
    if len(lines) < 2:
        raise InputError(f"{path} needs a header and a row, or several rows")
    first, *rest = lines.values()
    preview = [cells for cells in rest[:_PREVIEW] if cells != first] or rest[:1]
    columns = [set(map(canonical, column)) for column in zip(*preview, strict=True)]
    numeric = [all(is_numeral(c) or is_missing(c) for c in cells) for cells in columns]
    heads = [canonical(cell) for cell in first]
    like_names = sum(
        over_numbers and not is_numeral(head) and not is_missing(head)
        for head, over_numbers in zip(heads, numeric, strict=True)
    )
    like_data = sum(
        is_numeral(head) or (bool(head) and head in cells)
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


def _name_columns(
    path: Path, header: list[str], lines: Lines, ignore: set[str]
) -> dict[str, Sequence[str]]:
    columns: dict[str, Sequence[str]] = {}
    for position, cells in enumerate(zip(*lines.values(), strict=True)):
        name = (header[position] if header else "") or str(position + 1)
        unnamed = not header or not header[position]
        if name in ignore or (unnamed and not any(cells)):
            continue
        if name in columns:
            raise InputError(f"{path} has two columns named {name!r}")
        if max(map(len, cells)) > MAX_CELL:
            line = next(n for n, cell in zip(lines, cells, strict=True) if len(cell) > MAX_CELL)
            raise InputError(
                f"{path}, line {line}: column {name!r} holds over {MAX_CELL} characters. "
                "Close the open quote, or list the column in the setting `ignore`."
            )
        columns[name] = cells
    return columns


def _refuse_totals(path: Path, lines: Lines) -> None:
    *earlier, last = lines
    first_cell = lines[last][0]
    if canonical(first_cell).rstrip(":") in _TOTALS and all(
        lines[n][0] != first_cell for n in earlier
    ):
        raise InputError(f"{path}, line {last}: this is a row of totals, not a sample. Remove it.")


def _with_decimal_points(place: str, cells: Sequence[str], separator: str) -> NDArray[np.str_]:
    column = np.array(cells, dtype=str)
    marked = sorted({cell for cell in cells if not is_missing(cell) and not _WHOLE.fullmatch(cell)})
    # Semicolons are the sign of a locale in which a point groups digits.
    groups = _DIGIT_GROUP if separator == ";" else _COMMA_GROUP
    if marked and all(map(groups.fullmatch, marked)):
        raise InputError(
            f"{place}: the mark in {marked[0]!r} could mean decimals or thousands. Save the file "
            "with commas between cells, decimal points and no digit groups."
        )
    if marked and all(map(_DECIMAL_COMMA.fullmatch, marked)):
        return np.strings.replace(column, ",", ".")
    return column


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

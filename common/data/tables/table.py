"""Makes a Dataset of a sheet: plain spellings, labels and membership."""

import logging
import re
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsieve.common.data.amounts import decimal_marks, with_points
from fedsieve.common.data.cells import Unclear, are_dates, is_missing, iso_dates, some_of
from fedsieve.common.data.dataset import MEMBER, Cells, Dataset, canonical
from fedsieve.common.data.samples import Units
from fedsieve.common.data.tables.layout import LABEL_NAMES, find_layout
from fedsieve.common.data.tables.sheet import Reading, Sheet
from fedsieve.common.errors import InputError

log = logging.getLogger(__name__)

MAX_LABEL = 200
_LONG_CELL = 40
_CODE = re.compile(r"[A-Z][A-Za-z]")
_ANSWERS = {"no", "ok"}


def read_table(path: Path, sheet: Sheet, reading: Reading) -> Dataset:
    skipped = set(map(canonical, reading.ignore))
    for position, name in enumerate(sheet.header or [""] * len(sheet.columns)):
        column = (
            pa.nulls(len(sheet.lines))
            if name and canonical(name) in skipped
            else sheet.columns[position]
        )
        sheet.columns[position] = _as_text(path, name, column)
        del column
        pa.default_memory_pool().release_unused()
    layout = find_layout(path, sheet, reading)
    lines, columns = sheet.lines[layout.rows], dict[str, Any]()
    for position, name in layout.names.items():
        if name in columns:
            raise InputError(f"{path} has two columns named {name!r}")
        sheet.columns[position] = sheet.columns[position].take(layout.rows)
        pa.default_memory_pool().release_unused()
        if name not in skipped:
            columns[name] = _encoded(sheet.columns[position])
        sheet.columns[position] = None
    pa.default_memory_pool().release_unused()
    _respell(path, columns, lines, sheet.separator, reading)
    member = _membership(path, Cells.held_in(columns.pop(MEMBER))) if MEMBER in columns else None
    labels = None
    if reading.labelled:
        labels = columns.pop(_label_column(path, reading.label, list(columns), layout.has_header))
    if not columns:
        raise InputError(f"{path} has no feature columns")
    data = Dataset.table(str(path), columns, None, lines, member)
    return data if labels is None else _labelled(data, Cells.held_in(labels), reading)


def _as_text(path: Path, name: str, column: Any) -> Any:
    try:
        if pa.types.is_floating(column.type):
            column = column.cast(pa.float64())
        return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")
    except pa.ArrowException as error:
        raise InputError(
            f"{path}: the column {name!r} holds {column.type}, not plain values. List it in the "
            "setting `ignore`."
        ) from error


def _encoded(column: Any) -> Any:
    """With each different value held once, and in one Unicode form."""
    column = pa.chunked_array(column).combine_chunks()
    if not pc.all(is_ascii := pc.string_is_ascii(column)).as_py():
        others = column.filter(is_other := pc.invert(is_ascii)).dictionary_encode()
        plain = (unicodedata.normalize("NFKC", cell) for cell in others.dictionary.to_pylist())
        spelled = pa.array((cell.replace("−", "-").strip() for cell in plain), pa.string())
        column = pc.replace_with_mask(column, is_other, spelled.take(others.indices))
    if column.nbytes < _LONG_CELL * len(column):
        return column.dictionary_encode()
    # That would take four times the column's size, and sorting takes none.
    ranks = pc.rank(column, tiebreaker="dense").to_numpy()
    distinct = Units.of(ranks)
    return pa.DictionaryArray.from_arrays(
        distinct.index.astype(np.int32), column.take(distinct.first)
    )


def _respell(
    path: Path, columns: dict[str, Any], lines: NDArray[np.int64], separator: str, reading: Reading
) -> None:
    """Numbers get decimal points, and dates the ISO form. It takes a whole file to tell how."""
    marks = {name: decimal_marks(column.dictionary) for name, column in columns.items()}
    in_file = {mark for found in marks.values() for mark in found or ()}
    # Semicolons are the sign of a locale in which a point groups digits.
    if points_are_usual := separator != ";":
        in_file = set() if "," in in_file else in_file
    for name, column in columns.items():
        values, found = column.dictionary, marks[name]
        try:
            if reading.dates and are_dates(some_of(values)):
                values = pa.array(iso_dates(values.to_pylist(), reading.day_first), pa.string())
            elif found is not None:
                known = {reading.decimal} if reading.decimal else found or in_file
                values = with_points(
                    values,
                    min(known) if len(known) == 1 else None,
                    points_are_usual=points_are_usual,
                )
        except Unclear as error:
            line = lines[pc.index(column.indices, pc.index(values, error.cell).as_py()).as_py()]
            raise InputError(f"{path}, line {line}, column {name!r}: {error}") from None
        columns[name] = pa.DictionaryArray.from_arrays(column.indices, values)


def _labelled(data: Dataset, cells: Cells, reading: Reading) -> Dataset:
    for index in np.flatnonzero([len(value) > MAX_LABEL for value in cells.values])[:1]:
        raise InputError(f"{data.place(cells.first(index))}: this is text, not a label")
    data = replace(data, labels=cells.spread(list(map(canonical, cells.values))))
    # Among codes such as EU and SA, or Ca and Mg, NA is one more.
    codes = [v for v in cells.values if _CODE.fullmatch(v) and v.casefold() not in _ANSWERS]
    has_codes = len(codes) > 1 and 2 * len(codes) > len(cells.values)
    classes = cells.values if reading.unlabelled == "class" else codes * has_codes
    lacking = cells.spread([not v or (is_missing(v) and v not in classes) for v in cells.values])
    if not (count := int(lacking.sum())):
        return data
    if reading.unlabelled == "skip" and count < len(data):
        log.warning("%s: skipped %d rows that have no label", data.source, count)
        return data[~lacking]
    first = int(np.argmax(lacking))
    spelled = cells.values[cells.index[first]]
    raise InputError(
        f"{data.place(first)}: no label. {count} of the {len(data)} rows have none. To skip them, "
        'set unlabelled = "skip".'
        + f' If {spelled!r} is a class, set it to "class".'
        * bool(spelled)
    )


def _membership(path: Path, cells: Cells) -> NDArray[np.bool_]:
    values = list(map(canonical, cells.values))
    if not np.isin(values, ("1", "true", "yes", "0", "false", "no")).all():
        raise InputError(f"{path}: the column {MEMBER} must hold only 1 and 0")
    return cells.spread(np.isin(values, ("1", "true", "yes")))


def _label_column(path: Path, label: str | None, names: list[str], has_header: bool) -> str:
    if label is None:
        usual = [name for name in names if name in LABEL_NAMES]
        if len(usual) == 1:
            return usual[0]
    elif canonical(label) in names:
        return canonical(label)
    problem = "needs --label" if label is None else f"has no column {label!r}"
    choices = (
        ", ".join(names[:30])
        if has_header
        else f"1 to {max(map(int, names), default=1)} (it has no header)"
    )
    raise InputError(f"{path} {problem}. Its columns are {choices}.")

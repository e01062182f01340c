"""CSV and its kin."""

import csv
import io
import logging
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedsieve.common.data.tables.sheet import (
    MAX_TABLE_BYTES,
    Reading,
    Sheet,
    check_table,
    columns_of,
)
from fedsieve.common.errors import InputError

log = logging.getLogger(__name__)

_PREVIEW_ROWS, _PREVIEW_BYTES = 200, 2**20
_LONGEST_ROW = _CHUNK = 2**22


def read_delimited(path: Path, reading: Reading) -> Sheet:
    content = _as_utf8(path, reading.encoding)
    separator, width = _dialect(content[:_PREVIEW_BYTES].decode(errors="ignore"))
    check_table(columns=width)
    content = re.sub(rb'(?<=%b) +(?=")' % re.escape(separator).encode(), b"", content)
    # Tab-separated text often has no quoting at all, and its quotes are then just text.
    is_quoted = separator != "\t" or b'"' not in content or not _bad_quote(content, separator)
    try:
        sheet = _parsed(content, separator, width, is_quoted=is_quoted)
    except pa.ArrowInvalid:
        _check_quotes(path, content, separator)
        raise
    if is_quoted and (sheet.misfits or _has_line_breaks(sheet)):
        _check_quotes(path, content, separator)
    return sheet


def _as_utf8(path: Path, encoding: str | None) -> bytes:
    chunks: list[bytes] = []
    with pa.input_stream(path) as stream:  # it unpacks by the file's suffix
        while len(chunks) * _CHUNK <= MAX_TABLE_BYTES and (chunk := stream.read(_CHUNK)):
            chunks.append(chunk)
    check_table(size=sum(map(len, chunks)))
    if not (content := b"".join(chunks)).strip():
        raise InputError(f"{path} is empty")
    chunks.clear()
    name = encoding or chardet.detect(content, max_bytes=len(content))["encoding"] or "utf-8"
    if not encoding and not name.lower().startswith(("ascii", "utf")):
        log.info("Reading %s as %s text. If that is wrong, set `encoding`.", path, name)
    try:
        return content.decode(name).encode()
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} is not {name} text: set `encoding` ({error})") from error


def _dialect(preview: str) -> tuple[str, int]:
    """The separator that gives the most rows one width, and that width."""
    has_only_decimal_commas = not re.search(r"\D,|,\D", preview)

    def fit(separator: str) -> tuple[int, bool, int, bool, str]:
        rows = csv.reader(io.StringIO(preview, None), delimiter=separator, skipinitialspace=True)
        widths: Counter[int] = Counter()
        with suppress(csv.Error):  # a quote that never closes
            widths.update(len(row) for row in islice(rows, _PREVIEW_ROWS) if len(row) > 1)
        width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(1, 0))
        # Commas line up by chance, in decimals and addresses. Bars do too, in lists.
        is_likely = count > 0 and separator in (";\t|" if has_only_decimal_commas else ";\t")
        return count, is_likely, width, separator == ",", separator

    _, _, width, _, separator = max(map(fit, ",;\t|"))
    return separator, width


def _parsed(content: bytes, separator: str, width: int, *, is_quoted: bool) -> Sheet:
    names, uneven = list(map(str, range(width))), dict[int, list[str]]()

    def set_aside(row: Any) -> str:
        cells = csv.reader(io.StringIO(row.text, None), delimiter=separator)
        uneven[row.number - 1] = next(cells, []) if is_quoted else row.text.split(separator)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.py_buffer(content if content.endswith(b"\n") else content + b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_LONGEST_ROW),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char=is_quoted and '"',
            newlines_in_values=is_quoted,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    columns, count = table.columns, len(table) + len(uneven)
    del table
    if uneven:  # back in their places, cut or filled to the width
        order = np.argsort(np.append(np.setdiff1d(np.arange(count), list(uneven)), list(uneven)))
        fitted = columns_of([*row, *[""] * width][:width] for row in uneven.values())
        for index, more in enumerate(fitted):
            columns[index] = pa.chunked_array([*columns[index].chunks, more]).take(order)
    breaks = np.zeros(count, np.int64)
    for column in columns if b'"' in content else ():
        breaks += pc.count_substring(column, "\n").to_numpy()
    lines = np.arange(1, count + 1) + np.cumsum(breaks) - breaks
    misfits = {
        int(lines[row]): len(cells)
        for row, cells in uneven.items()
        if len(cells) < width or any(map(str.strip, cells[width:]))
    }
    return Sheet(columns, lines, separator=separator, misfits=misfits)


def _has_line_breaks(sheet: Sheet) -> bool:
    in_last_row = any("\n" in column[-1].as_py() for column in sheet.columns)
    return in_last_row or sheet.lines[-1] > len(sheet.lines)


def _check_quotes(path: Path, content: bytes, separator: str) -> None:
    """Arrow lets a quote that is not closed swallow the rows after it."""
    if line := _bad_quote(content, separator, spans_lines=True):
        raise InputError(f"{path}, line {line}: a quote is not closed")


def _bad_quote(content: bytes, separator: str, *, spans_lines: bool = False) -> int | None:
    """The first line with a cell that opens with a quote, and does not end with the closing one."""
    mark = re.escape(separator).encode()
    cells = rb'(?<![^%b\r\n])"((?:[^"]++|"")*+)(?:("(?![^%b\r\n]))|")?' % (mark, mark)
    for cell in re.finditer(cells, content):
        if not cell[2] and (not spans_lines or b"\n" in cell[1]):
            return content.count(b"\n", 0, cell.start()) + 1
    return None

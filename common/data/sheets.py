"""The rows of text in a table's file, whatever its format."""

import csv
import io
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fedsieve.common.errors import InputError

_PREVIEW = 200

Lines = dict[int, list[str]]
"""The rows that are not empty, by line number."""


@dataclass(frozen=True)
class Sheet:
    lines: Lines
    header: list[str] | None = None
    """For a format that names its columns. In the others, it must be told from the rows."""
    separator: str = ","


def read_delimited(path: Path) -> Sheet:
    try:
        text = _plain(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error

    def evenness(separator: str) -> tuple[int, bool]:
        rows = islice(csv.reader(io.StringIO(text[: 2**17]), delimiter=separator), _PREVIEW)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        # Decimal commas can line up by chance, so a comma loses a tie.
        return max(widths.values(), default=0), separator != ","

    separator = max(",;\t|", key=evenness)
    try:
        return Sheet(_split(text, separator, strict=True), separator=separator)
    except csv.Error as error:
        # Tab-separated text often has no quoting at all, and its quotes are then just text.
        quoting = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
        lines = _split(text, separator, quoting=quoting)
        for line, cells in lines.items():
            if any("\n" in cell for cell in cells):
                raise InputError(f"{path}, line {line}: a quote is not closed ({error})") from error
        return Sheet(lines, separator=separator)


def _split(text: str, separator: str, **dialect: Any) -> Lines:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **dialect)
    lines, start = {}, 1
    for row in reader:
        if any(cells := list(map(str.strip, row))):
            lines[start] = cells
        start = reader.line_num + 1
    return lines


def read_workbook(path: Path) -> Sheet:
    import openpyxl

    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs store wrong ones
            if sheet.sheet_state == "visible" and (lines := _lines(enumerate(sheet.values, 1))):
                sheets[sheet.title] = lines
    # A sheet of notes has no rows of several cells.
    tables = {
        title: lines
        for title, lines in sheets.items()
        if sum(len(list(filter(None, cells))) > 1 for cells in lines.values()) > 1
    }
    if len(sheets := tables or sheets) > 1:
        raise InputError(
            f"{path} has tables on several sheets ({', '.join(sheets)}): keep only one"
        )
    lines = next(iter(sheets.values()), {})
    width = max(map(len, lines.values()), default=0)
    return Sheet({line: cells + [""] * (width - len(cells)) for line, cells in lines.items()})


def read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(path)
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    rows = zip(*(table[name].to_pylist() for name in names), strict=True)
    return Sheet(_lines(enumerate(rows, 1)), names)


def read_json_lines(path: Path) -> Sheet:
    records = {}
    with path.open(encoding="utf-8-sig") as file:
        for line, text in enumerate(file, 1):
            try:
                record = json.loads(text) if text.strip() else {}
                records[line] = {key.strip().casefold(): value for key, value in record.items()}
            except (ValueError, AttributeError, RecursionError) as error:
                raise InputError(f"{path}, line {line}: not a JSON object ({error})") from error
    names = list(dict.fromkeys(key for record in records.values() for key in record))
    return Sheet(_lines((line, map(record.get, names)) for line, record in records.items()), names)


def _lines(rows: Iterable[tuple[int, Iterable[Any]]]) -> Lines:
    lines = {}
    for line, row in rows:
        cells = []
        for value in row:
            if isinstance(value, list | dict | bytes):
                raise ValueError(f"line {line} holds a {type(value).__name__}, not a plain value")
            cells.append("" if value is None else _plain(str(value)).strip())
        if any(cells):
            lines[line] = cells
    return lines


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("−", "-")


SHEETS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".data"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}

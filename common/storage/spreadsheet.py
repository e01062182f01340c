"""CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from fedsieve.common.data.cells import is_number
from fedsieve.common.storage.files import write_atomically


def write_csv(path: Path, rows: Iterable[Iterable[object]], *, mode: int = 0o666) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    write_atomically(path, text.getvalue().encode(), mode=mode)


def _as_text(cell: object) -> object:
    """Keep a name from being run as a formula."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) and not is_number(cell):
        return f"'{cell}"
    return cell

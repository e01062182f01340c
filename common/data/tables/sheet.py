"""The cells of a table's file, whatever its format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

MAX_TABLE_BYTES = 2**31 - 1
MAX_COLUMNS = 20_000


@dataclass(frozen=True)
class Reading:
    """A party's settings for reading a table. `read_dataset` explains them."""

    label: str | None = None
    ignore: Sequence[str] = ()
    labelled: bool = True
    unlabelled: Literal["refuse", "skip", "class"] = "refuse"
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    dates: bool = True


@dataclass(frozen=True)
class Sheet:
    columns: list[Any]
    """Arrow arrays. Reading the table empties the list, so that each is freed once it is used."""
    lines: NDArray[np.int64]
    """Where each row starts in its file."""
    header: list[str] | None = None
    """For a format that names its columns. In the others, it must be told from the rows."""
    separator: str = ","
    misfits: dict[int, int] = field(default_factory=dict)
    """By line, the number of cells in each row that has too few or too many."""


def check_table(*, size: int = 0, columns: int = 0) -> None:
    if size > MAX_TABLE_BYTES:
        raise ValueError("a table may hold up to 2 GiB once unpacked")
    if columns > MAX_COLUMNS:
        raise ValueError(f"it has {columns} columns; the limit is {MAX_COLUMNS}. Save it as .npz")


def columns_of(rows: Iterable[Sequence[Any]]) -> list[Any]:
    return [pa.array(map(_spelled, cells), pa.string()) for cells in zip_longest(*rows)]


def _spelled(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return "" if value is None else str(int(value) if is_whole else value)

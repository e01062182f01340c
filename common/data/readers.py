"""Read a data file of any supported kind."""

import csv
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from fedsieve.common.data.arrays import (
    check_size,
    holds_records,
    read_idx_pair,
    read_npz,
)
from fedsieve.common.data.dataset import Dataset
from fedsieve.common.data.media import read_folder
from fedsieve.common.data.own import from_pairs, from_task
from fedsieve.common.data.tables.delimited import read_delimited
from fedsieve.common.data.tables.named import is_frame, read_frame, read_json_lines, read_parquet
from fedsieve.common.data.tables.sheet import Reading
from fedsieve.common.data.tables.table import read_table
from fedsieve.common.data.tables.workbook import read_workbook
from fedsieve.common.errors import InputError
from fedsieve.common.plugins import instance_of, lent, resolve
from fedsieve.common.settings import PartySettings

_DAMAGE = (
    *(OSError, ValueError, EOFError, MemoryError, KeyError, SyntaxError),
    *(zipfile.BadZipFile, zlib.error, csv.Error, pa.ArrowException),
)
_SHEETS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".data"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    ".parquet": read_parquet,
}
_PACKED = (".gz", ".bz2", ".zst")


def read_dataset(
    path: str | Path,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
    labelled: bool = True,
    unlabelled: Literal["refuse", "skip", "class"] = "refuse",
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    dates: bool = True,
    reader: str | None = None,
    task: str | None = None,
    only: Sequence[int] | None = None,
) -> Dataset:
    """Parse a file or folder of any kind in docs/data.md.

    Args:
        path: Where it is.
        label: A table's label column, by name or by its number from 1.
        ignore: Columns to skip.
        labelled: Whether it must hold labels.
        unlabelled: What to do with a row whose label is missing, or reads so, as `NA` does.
        encoding: A text file's, such as `cp1252`. By default, it is detected.
        decimal: The decimal mark, for a number such as 1,234 where the file does not show it.
        day_first: Whether 01/02/2026 is in February, where the column does not show it.
        dates: Whether a table's dates are read as dates. Pass the schema's `reads_dates`.
        reader: A `module:function` that reads the path instead.
        task: A `module:Class` whose `dataset` does.
        only: Which samples of their torch Dataset to take. By default, all.

    >>> _ = Path("pets.csv").write_text("kilos,kind\\n4,cat\\n30,dog")
    >>> read_dataset("pets.csv", label="kind").labels.tolist()
    ['cat', 'dog']
    """
    path = Path(path)
    suffix, given = path.suffix.lower(), lent(str(path))
    if suffix in _PACKED:
        suffix = Path(path.stem).suffix.lower()
    reading = Reading(label, ignore, labelled, unlabelled, encoding, decimal, day_first, dates)
    try:
        check_size(path.stat().st_size)
        if task and not holds_records(path):
            own = instance_of(task, "task")
            dataset = from_task(path, own, own.dataset(path) if given is None else given, only)
        elif is_frame(given):
            dataset = read_table(Path("the data frame"), read_frame(given), reading)
        elif given is not None:
            dataset = from_pairs(path, given, only)
        elif reader:
            read: Callable[[Path], Any] = resolve(reader, {}, "reader")
            dataset = from_pairs(path, read(path), only)
        elif path.is_dir() and any(path.rglob("*.parquet")):
            dataset = read_table(path, read_parquet(path, reading), reading)
        elif path.is_dir():
            dataset = read_folder(path, labelled)
        elif suffix == ".npz":
            dataset = read_npz(path)
        elif suffix in _SHEETS:
            dataset = read_table(path, _SHEETS[suffix](path, reading), reading)
        elif "images-idx3" in path.name:
            dataset = read_idx_pair(path)
        else:
            raise ValueError(
                f"expected a table ({', '.join(_SHEETS)}), an .npz file, IDX images "
                "(*images-idx3*), or a folder of images or sound"
            )
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if labelled:
        dataset.require_labels()
    return dataset


def read_labelled(
    path: Path, settings: PartySettings, *, dates: bool = True, only: Sequence[int] | None = None
) -> Dataset:
    """`read_dataset`, with a party's `settings` for its other arguments.

    >>> len(read_labelled(Path("data.npz"), PartySettings()))
    100
    """
    options = settings.model_dump(
        include=set(PartySettings.model_fields) - {"task", "model", "loss"}
    )
    return read_dataset(path, dates=dates, task=settings.own_task, only=only, **options)

"""Read a data file of any supported kind."""

import csv
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedsieve.common.data.arrays import (
    check_archive,
    check_size,
    holds_records,
    read_idx_pair,
    read_npz,
)
from fedsieve.common.data.dataset import Dataset
from fedsieve.common.data.media import read_folder
from fedsieve.common.data.own import from_pairs, from_task
from fedsieve.common.data.sheets import SHEETS
from fedsieve.common.data.table import read_table
from fedsieve.common.errors import InputError
from fedsieve.common.plugins import instance_of, lent, resolve
from fedsieve.common.settings import PartySettings

_DAMAGE = (
    *(OSError, ValueError, EOFError, MemoryError, KeyError, SyntaxError),
    *(zipfile.BadZipFile, zlib.error, csv.Error),
)


def read_dataset(
    path: str | Path,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
    labelled: bool = True,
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
    try:
        check_size(path.stat().st_size)
        if task and not holds_records(path):
            own = instance_of(task, "task")
            dataset = from_task(path, own, own.dataset(path) if given is None else given, only)
        elif given is not None:
            dataset = from_pairs(path, given, only)
        elif reader:
            read: Callable[[Path], Any] = resolve(reader, {}, "reader")
            dataset = from_pairs(path, read(path), only)
        elif path.is_dir():
            dataset = read_folder(path, labelled)
        elif suffix == ".npz":
            dataset = read_npz(path)
        elif suffix in SHEETS:
            if suffix == ".xlsx":
                check_archive(path)
            sheet = SHEETS[suffix](path)
            dataset = read_table(path, sheet, label, ignore, labelled, day_first, dates)
        elif "images-idx3" in path.name:
            dataset = read_idx_pair(path)
        else:
            raise ValueError(
                f"expected a table ({', '.join(SHEETS)}), an .npz file, IDX images "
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
    options = settings.model_dump(include={"label", "ignore", "day_first", "reader"})
    return read_dataset(path, dates=dates, task=settings.own_task, only=only, **options)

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
    from_pairs,
    read_idx_pair,
    read_npz,
)
from fedsieve.common.data.dataset import Dataset
from fedsieve.common.data.media import read_folder
from fedsieve.common.data.sheets import SHEETS
from fedsieve.common.data.table import read_table
from fedsieve.common.errors import InputError
from fedsieve.common.plugins import resolve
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
) -> Dataset:
    """Parse `path`. Unless `labelled`, it need not hold labels.

    Unless `dates`, a table's dates stay as they are written: pass the schema's `reads_dates`.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        check_size(path.stat().st_size)
        if reader:
            read: Callable[[Path], Any] = resolve(reader, {}, "reader")
            dataset = from_pairs(path, read(path))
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


def read_labelled(path: Path, settings: PartySettings, *, dates: bool = True) -> Dataset:
    options = settings.model_dump(include={"label", "ignore", "day_first", "reader"})
    return read_dataset(path, dates=dates, **options)

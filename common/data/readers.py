"""Read a data file of any supported kind."""

import gzip
import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data.dataset import MEMBER, Dataset, canonical_all
from fedsieve.common.data.table import read_table
from fedsieve.common.errors import InputError
from fedsieve.common.files import write_atomically
from fedsieve.common.settings import PartySettings

MAX_BYTES = 16 * 2**30


def read_dataset(
    path: Path, *, label: str | None = None, ignore: Sequence[str] = (), labelled: bool = True
) -> Dataset:
    """Parse `path`. Unless `labelled`, the file need not hold labels."""
    try:
        _check_size(path.stat().st_size)
        if path.suffix.lower() == ".npz":
            dataset = _read_npz(path)
        elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
            dataset = read_table(path, label, ignore, labelled)
        elif "images-idx3" in path.name:
            dataset = _read_idx_pair(path)
        else:
            raise ValueError("expected a .npz, .csv or .tsv file, or IDX images (*images-idx3*)")
    except InputError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if labelled:
        dataset.require_labels()
    return dataset


def read_labelled(path: Path, settings: PartySettings) -> Dataset:
    return read_dataset(path, label=settings.label, ignore=settings.ignore)


def write_npz(path: Path, dataset: Dataset) -> None:
    """Save a dataset so that `read_dataset` gives it back."""
    arrays: dict[str, Any] = {"x": dataset.x, "y": dataset.require_labels(), "lines": dataset.rows}
    if dataset.columns:
        arrays["columns"] = dataset.columns
    if dataset.member is not None:
        arrays[MEMBER] = dataset.member
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_atomically(path, content.getvalue())


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds {size / 2**30:.0f} GiB; the limit is {MAX_BYTES >> 30} GiB")


def _read_npz(path: Path) -> Dataset:
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(entry.file_size for entry in archive.infolist()))
    with np.load(path, allow_pickle=False) as file:
        arrays = {name.lower(): file[name] for name in file}
    if "x" not in arrays:
        raise ValueError(f"expected arrays named x and y, found {', '.join(arrays) or 'none'}")
    return _from_arrays(path, arrays)


def _read_idx_pair(images: Path) -> Dataset:
    labels = images.with_name(images.name.replace("images-idx3", "labels-idx1"))
    return _from_arrays(images, {"x": _read_idx(images), "y": _read_idx(labels)})


def _read_idx(path: Path) -> NDArray[np.uint8]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise ValueError(f"{path.name} is not an IDX file of unsigned bytes")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
        _check_size(math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)


def _from_arrays(path: Path, arrays: dict[str, NDArray[Any]]) -> Dataset:
    x, columns = arrays["x"], tuple(map(str, arrays.get("columns", ())))
    if x.ndim == 0 or x.size == 0:
        raise ValueError("it holds no samples")
    if columns:
        if x.shape[1:] != (len(columns),):
            raise ValueError(f"x has shape {x.shape}, but there are {len(columns)} columns")
        x = x.astype(str)
    elif x.dtype.kind not in "biuf":
        raise ValueError(f"x must hold numbers, not {x.dtype}")
    elif x.ndim == 1:
        x = x[:, None]

    def per_sample(name: str) -> NDArray[Any] | None:
        array = arrays.get(name)
        if array is not None and array.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(f"{name} has shape {array.shape}; expected one value for each of the "
                             f"{len(x)} samples")  # fmt: skip
        return None if array is None else array.reshape(-1)

    y, member, lines = per_sample("y"), per_sample(MEMBER), per_sample("lines")
    if y is not None and y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError(f"sample {np.argmin(np.isfinite(y))} has no label")
    if member is not None and not np.isin(member, (0, 1)).all():
        raise ValueError(f"{MEMBER} must hold only 0 and 1")
    return Dataset(
        source=str(path),
        x=x,
        labels=None if y is None else canonical_all(y),
        rows=np.arange(len(x)) if lines is None else lines,
        columns=columns,
        member=None if member is None else member.astype(bool),
    )

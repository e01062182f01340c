"""Samples that come as arrays: .npz and IDX files."""

import gzip
import io
import json
import math
import zipfile
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data import rows
from fedsieve.common.data.dataset import MEMBER, Cells, Dataset, Media, canonical, canonical_all
from fedsieve.common.data.records import pack_records, unpack_records
from fedsieve.common.data.rows import Array, chunks, lazy
from fedsieve.common.storage.files import cannot_write

MAX_BYTES = 64 * 2**30


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds {size / 2**30:.0f} GiB; the limit is {MAX_BYTES >> 30} GiB")


def check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_size(sum(entry.file_size for entry in archive.infolist()))


def holds_records(path: Path) -> bool:
    """Whether `write_npz` wrote it from a user's Dataset."""
    if path.suffix != ".npz" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "fedsieve_records.npy" in archive.namelist()


def read_npz(path: Path) -> Dataset:
    check_archive(path)
    with np.load(path, allow_pickle=False) as file:
        arrays = {name.lower(): _mapped(file.zip, name) or file[name] for name in file}
    if "x" not in arrays:
        raise ValueError(f"expected arrays named x and y, found {', '.join(arrays) or 'none'}")
    return from_arrays(path, arrays)


def _mapped(archive: zipfile.ZipFile, name: str) -> rows.Rows | None:
    """A large, uncompressed `x` stays in its file."""
    entry = archive.getinfo(f"{name}.npy")
    if name.lower() != "x" or entry.compress_type or entry.file_size <= rows.MAX_IN_MEMORY:
        return None
    with archive.open(entry) as member, Path(str(archive.filename)).open("rb") as file:
        np.lib.format.read_magic(member)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(member)
        file.seek(entry.header_offset + 26)  # the lengths of the local header's name and extras
        start = file.tell() + 4 + int(np.fromfile(file, "<u2", 2).sum()) + member.tell()
        if dtype.kind not in "biuf":
            return None
        return lazy(np.memmap(file, dtype, "r", start, shape, "F" if by_column else "C"))


def write_npz(path: Path, data: Dataset) -> None:
    """Save `data` to `path`, a chunk at a time, so that `read_dataset` gives it back.

    >>> from fedsieve.common.data import read_dataset
    >>> write_npz(Path("half.npz"), read_dataset("data.npz")[:50])
    """
    arrays: dict[str, Any] = {"x": data.x, "y": data.require_labels(), "lines": data.rows}
    arrays |= {MEMBER: data.member, "media": data.media and [data.media], "files": data.files}
    arrays |= pack_records(data.records)
    if data.columns:
        arrays["x"], values = np.empty(data.x.shape, np.int32), bytearray()
        for position, cells in enumerate(map(data.column, data.columns)):  # no other sample's
            arrays["x"][:, position] = cells.index
            values += json.dumps([cells.values]).encode() + b"\n"
        arrays |= {"columns": data.columns, "values": np.frombuffer(values, np.uint8)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                if array is not None:
                    _write_member(archive, name, array if name == "x" else np.asarray(array))
    except OSError as error:
        raise cannot_write(path, error) from error


def _write_member(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks(len(array), math.prod(array.shape[1:]) * array.dtype.itemsize):
            file.write(np.asarray(array[chunk]).tobytes())


def read_idx_pair(images: Path) -> Dataset:
    labels = images.with_name(images.name.replace("images-idx3", "labels-idx1"))
    found = {"y": _read_idx(labels)} if labels.exists() else {}
    return from_arrays(images, {"x": _read_idx(images)} | found)


def _read_idx(path: Path) -> NDArray[np.uint8]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise ValueError(f"{path.name} is not an IDX file of unsigned bytes")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
        check_size(math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)


def from_arrays(path: Path, arrays: Mapping[str, Any]) -> Dataset:
    x, names = arrays["x"], [canonical(str(name)) for name in arrays.get("columns", ())]
    if x.ndim == 0 or 0 in x.shape:
        raise ValueError("it holds no samples")

    def per_sample(name: str) -> NDArray[Any] | None:
        array = arrays.get(name)
        if array is not None and array.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(f"{name} has shape {array.shape}; expected one value for each of the "
                             f"{len(x)} samples")  # fmt: skip
        return None if array is None else np.asarray(array).reshape(-1)

    y, member, lines = per_sample("y"), per_sample(MEMBER), per_sample("lines")
    if y is not None and y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError(f"sample {np.argmin(np.isfinite(y))} has no label")
    if member is not None and not np.isin(member, (0, 1)).all():
        raise ValueError(f"{MEMBER} must hold only 0 and 1")
    labels = None if y is None else canonical_all(y)
    member = None if member is None else member.astype(bool)
    lines = np.arange(len(x)) if lines is None else lines
    if names:
        if x.shape[1:] != (len(names),):
            raise ValueError(f"x has shape {x.shape}, but there are {len(names)} columns")
        if "values" in arrays:
            # Each line lists some columns' values, so that few are ever held as Python's texts.
            values = chain.from_iterable(map(json.loads, io.BytesIO(arrays["values"])))
            columns: Iterable[Cells] = map(Cells, values, np.asarray(x).T)
        else:
            columns = (Cells.of(cells.astype(str).tolist()) for cells in np.asarray(x).T)
        held = dict(zip(names, map(Cells.as_array, columns), strict=True))
        return Dataset.table(str(path), held, labels, lines, member)
    if x.dtype.kind not in "biuf":
        raise ValueError(f"x must hold numbers, not {x.dtype}")
    return Dataset(
        source=str(path),
        x=np.asarray(x)[:, None] if x.ndim == 1 else x,
        labels=labels,
        rows=lines,
        member=member,
        media=cast(Media, str(arrays["media"][0])) if "media" in arrays else None,
        files=per_sample("files"),
        records=unpack_records(arrays),
    )

"""Arrays that are too large to copy: they stay in a file, and only the rows in use are read."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_IN_MEMORY = 2**28
_CHUNK_BYTES = 2**21
_MAX_DENSE = 2**23


@dataclass(frozen=True)
class Sparse:
    """Rows that differ from a usual one in few places. Only those are held."""

    usual: NDArray[np.float32]
    starts: NDArray[np.intp]
    places: NDArray[np.unsignedinteger[Any]]
    values: NDArray[np.float32]
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), len(self.usual)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        counts = self.starts[rows + 1] - self.starts[rows]
        held = np.repeat(self.starts[rows + 1] - counts.cumsum(), counts) + np.arange(counts.sum())
        result = np.tile(self.usual, (len(rows), 1))
        result[np.repeat(np.arange(len(rows)), counts), self.places[held]] = self.values[held]
        return result


@dataclass(frozen=True)
class Rows:
    """Chosen rows of some arrays, as if they were joined. `np.asarray` reads them."""

    parts: tuple[NDArray[Any] | Sparse, ...]
    index: NDArray[np.intp]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.parts[0].shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(part.dtype for part in self.parts))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, chosen: NDArray[Any] | slice) -> "Rows":
        return Rows(self.parts, self.index[chosen])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        result, start = np.empty(self.shape, dtype or self.dtype), 0
        for part in self.parts:
            inside = (start <= self.index) & (self.index < start + len(part))
            result[inside] = part[self.index[inside] - start]
            start += len(part)
        return result


Array = NDArray[Any] | Rows


def lazy(array: Array) -> Rows:
    return array if isinstance(array, Rows) else Rows((array,), np.arange(len(array)))


def joined(first: Array, second: Array) -> Array:
    if not isinstance(first, Rows) and not isinstance(second, Rows):
        return np.concatenate([first, second])
    first, second = lazy(first), lazy(second)
    offset = sum(map(len, first.parts))
    return Rows(first.parts + second.parts, np.concatenate([first.index, second.index + offset]))


def chunks(count: int, row_bytes: int) -> list[slice]:
    step = max(1, _CHUNK_BYTES // max(1, row_bytes))
    return [slice(start, start + step) for start in range(0, count, step)]


def filled(shape: tuple[int, ...], dtype: Any, make: Callable[[slice], NDArray[Any]]) -> Array:
    """An array that is made a chunk at a time: in a nameless temporary file, if it is large."""
    row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
    result: NDArray[Any]
    if large := shape[0] * row_bytes > MAX_IN_MEMORY:
        with tempfile.TemporaryFile() as file:
            result = np.memmap(file, dtype, "w+", shape=shape)
    else:
        result = np.empty(shape, dtype)
    for chunk in chunks(shape[0], row_bytes):
        result[chunk] = make(chunk)
    return lazy(result) if large else result


def sparse(shape: tuple[int, ...], make: Callable[[slice], NDArray[Any]]) -> Array:
    """Like `filled`, for float32 rows in which most features have one usual value."""
    if 4 * math.prod(shape) <= _MAX_DENSE:
        return filled(shape, np.float32, make)
    usual, place_type = None, np.min_scalar_type(shape[1])
    # These grow in place, where joining the chunks' arrays would hold everything twice.
    counts, places, values = np.zeros(shape[0] + 1, np.intp), bytearray(), bytearray()
    for chunk in chunks(shape[0], 4 * shape[1]):
        x = make(chunk).astype(np.float32, copy=False)
        usual = np.sort(x, axis=0)[len(x) // 2].copy() if usual is None else usual
        differs = x.view(np.int32) != usual.view(np.int32)  # −0 too, since rows are hashed
        rows, columns = np.divmod(np.flatnonzero(differs), shape[1])
        counts[1:][chunk] = np.bincount(rows, minlength=len(x))
        places += columns.astype(place_type).tobytes()
        values += x[rows, columns].tobytes()
    assert usual is not None
    found = np.frombuffer(places, place_type), np.frombuffer(values, np.float32)
    held = Sparse(usual, counts.cumsum(), *found)
    return Rows((held,), np.arange(shape[0]))

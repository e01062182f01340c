"""A file's content, parsed but not yet encoded."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsieve.common.data.cells import MISSING
from fedsieve.common.data.records import Records, joined_records
from fedsieve.common.data.rows import Array, joined
from fedsieve.common.errors import InputError

_MISSING = f"^({'|'.join(map(re.escape, MISSING))})$"
MEMBER = "fedsieve_member"
"""The array or column that gives a shadow set's membership. It is never a feature."""

Media = Literal["image", "audio"]


@dataclass(frozen=True)
class _Texts(Sequence[str]):
    """Some of an Arrow array's. Only those asked for become Python's far larger strings."""

    values: Any
    chosen: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.values.take(self.chosen[index]).to_pylist()
        return self.values[self.chosen[index]].as_py()

    def __iter__(self) -> Iterator[str]:
        yield from self[:]


@dataclass(frozen=True)
class Cells:
    """A column of text, with each different value held, and so parsed, only once."""

    values: Sequence[str]
    index: NDArray[np.integer[Any]]

    @classmethod
    def of(cls, cells: Iterable[str]) -> Self:
        numbers: dict[str, int] = {}
        index = np.fromiter((numbers.setdefault(cell, len(numbers)) for cell in cells), np.int32)
        return cls(list(numbers), index)

    @classmethod
    def held_in(cls, array: Any) -> Self:
        """From an Arrow array with a dictionary."""
        return cls(array.dictionary.to_pylist(), array.indices.to_numpy())

    def as_array(self) -> Any:
        return pa.DictionaryArray.from_arrays(self.index, pa.array(self.values, pa.string()))

    def texts(self) -> list[str]:
        return [self.values[i] for i in self.index.tolist()]

    def spread(self, per_value: Any) -> NDArray[Any]:
        return np.asarray(np.asarray(per_value)[self.index])

    def first(self, value: int) -> int:
        """The first sample that has this value."""
        return int(np.argmax(self.index == value))


@dataclass(frozen=True)
class Dataset:
    """What `read_dataset` gives. Index it as you would an array, and join two with `+`.

    >>> from fedsieve.common.data import read_dataset
    >>> data = read_dataset("data.npz")
    >>> len(data[:10] + data[-5:])
    15
    """

    source: str
    x: Array
    """Numbers of any shape for each sample. For a table, each cell's place in its `values`."""
    labels: NDArray[np.str_] | None
    rows: NDArray[np.int64]
    """Where each sample stands in its file: a table's line, or an array's index."""
    columns: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    """For each column, an Arrow array of its different values."""
    member: NDArray[np.bool_] | None = None
    """For a shadow set whose membership is given."""
    media: Media | None = None
    files: NDArray[np.str_] | None = None
    """For a folder, each sample's file. `x` is empty until they are decoded."""
    records: Records | None = None
    """Where training must read each sample from a user's Dataset."""

    @classmethod
    def table(
        cls,
        source: str,
        columns: Mapping[str, Any],
        labels: NDArray[np.str_] | None,
        rows: NDArray[np.int64],
        member: NDArray[np.bool_] | None = None,
    ) -> Self:
        """Each column is `Cells`, or an Arrow array with a dictionary."""
        arrays = [c.as_array() if isinstance(c, Cells) else c for c in columns.values()]
        x = np.empty((len(rows), len(arrays)), np.int32)
        for position, array in enumerate(arrays):
            x[:, position] = array.indices
        values = tuple(array.dictionary for array in arrays)
        return cls(source, x, labels, rows, tuple(columns), values, member)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, chosen: NDArray[Any] | slice) -> Self:
        return replace(
            self,
            x=self.x[chosen],
            rows=self.rows[chosen],
            labels=None if self.labels is None else self.labels[chosen],
            member=None if self.member is None else self.member[chosen],
            files=None if self.files is None else self.files[chosen],
            records=None if self.records is None else self.records[chosen],
        )

    def __add__(self, other: Self) -> Self:
        """The samples of both. Tables may order their columns differently."""
        if odd := set(self.columns) ^ set(other.columns):
            raise InputError(f"{self.source} and {other.source} differ in the column {min(odd)!r}")
        if (self.media, self.x.shape[1:]) != (other.media, other.x.shape[1:]):
            raise InputError(f"{self.source} and {other.source} hold different kinds of sample")
        labels = np.concatenate([self.require_labels(), other.require_labels()])
        rows = np.concatenate([self.rows, other.rows])
        if self.columns:
            columns = {
                name: pa.concat_arrays([self.texts(name), other.texts(name)]).dictionary_encode()
                for name in self.columns
            }
            return self.table(self.source, columns, labels, rows)
        files = (
            None
            if self.files is None or other.files is None
            else np.append(self.files, other.files)
        )
        x = joined(self.x, other.x)
        records = joined_records(self.records, other.records, (len(self), len(other)))
        return replace(
            self, x=x, labels=labels, rows=rows, member=None, files=files, records=records
        )

    def require_labels(self) -> NDArray[np.str_]:
        if self.labels is None:
            raise InputError(f"{self.source} has no labels")
        return self.labels

    def column(self, name: str) -> Cells:
        """With only the values that these samples have."""
        position = self.columns.index(name)
        used, index = np.unique(np.asarray(self.x)[:, position], return_inverse=True)
        return Cells(self.values[position].take(used).to_pylist(), index)

    def texts(self, name: str) -> Any:
        """A column's cell for each sample, as an Arrow array."""
        position = self.columns.index(name)
        return self.values[position].take(np.asarray(self.x)[:, position])

    def present(self, name: str) -> Sequence[str]:
        """The different values of a column, less those that mean missing."""
        position = self.columns.index(name)
        values = self.values[position]
        is_used = np.bincount(np.asarray(self.x)[:, position], minlength=len(values)) > 0
        is_missing = np.asarray(pc.match_substring_regex(values, _MISSING, ignore_case=True))
        return _Texts(values, np.flatnonzero(is_used & ~is_missing))

    def place(self, sample: int | np.integer[Any]) -> str:
        if self.files is not None:
            return str(self.files[sample])
        return f"{self.source}, {'line' if self.columns else 'sample'} {self.rows[sample]}"

    def places(self) -> tuple[str, list[Any]]:
        """A heading, and what tells the owner which sample each is."""
        if self.files is not None:
            return "file", self.files.tolist()
        return "line" if self.columns else "sample", self.rows.tolist()


def canonical(text: str) -> str:
    """One spelling for a label or category, whatever its case, spacing or final full stop."""
    text = " ".join(unicodedata.normalize("NFKC", text).split()).casefold()
    if text.isascii() and text.isdigit():
        return text.lstrip("0") or "0"
    try:
        number = float(text)
    except ValueError:
        return text.removesuffix(".")
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else text


def canonical_all(values: NDArray[Any]) -> NDArray[np.str_]:
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([canonical(value) for value in distinct.astype(str)], dtype=str)[inverse]

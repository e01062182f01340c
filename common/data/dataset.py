"""A file's content, parsed but not yet encoded."""

import unicodedata
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.errors import InputError

MEMBER = "fedsieve_member"
"""The array or column that gives a shadow set's membership. It is never a feature."""


@dataclass(frozen=True)
class Dataset:
    source: str
    x: NDArray[Any]
    """Numbers of any shape per sample, or a table's cells as text, one per entry of `columns`."""
    labels: NDArray[np.str_] | None
    rows: NDArray[np.int64]
    """Where each sample stands in its file: a table's line, or an array's index."""
    columns: tuple[str, ...] = ()
    member: NDArray[np.bool_] | None = None
    """For a shadow set whose membership is given."""

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, chosen: NDArray[Any]) -> Self:
        return replace(
            self,
            x=self.x[chosen],
            rows=self.rows[chosen],
            labels=None if self.labels is None else self.labels[chosen],
            member=None if self.member is None else self.member[chosen],
        )

    def require_labels(self) -> NDArray[np.str_]:
        if self.labels is None:
            raise InputError(f"{self.source} has no labels")
        return self.labels

    def column(self, name: str) -> NDArray[np.str_]:
        return self.x[:, self.columns.index(name)]

    def place(self, sample: int | np.integer[Any]) -> str:
        return f"{self.source}, {'line' if self.columns else 'sample'} {self.rows[sample]}"


def canonical(text: str) -> str:
    """One spelling for a label or category, whatever its case, spacing or final full stop."""
    text = " ".join(unicodedata.normalize("NFKC", text).split()).casefold()
    try:
        number = float(text)
    except ValueError:
        return text.removesuffix(".")
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else text


def canonical_all(values: NDArray[Any]) -> NDArray[np.str_]:
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([canonical(value) for value in distinct.astype(str)], dtype=str)[inverse]

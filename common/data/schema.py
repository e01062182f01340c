"""How every party encodes its data. It is fitted on the server's data, never on a client's."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsieve.common.data.cells import is_missing, is_numeral, to_numbers
from fedsieve.common.data.dataset import Dataset, canonical, canonical_all
from fedsieve.common.data.samples import Ids, Samples, hashes
from fedsieve.common.errors import InputError

MAX_CLASSES = 1000
MAX_CATEGORIES = 1000
# An extreme value would otherwise overflow, or swamp the gradient of its batch.
_MAX_STANDARD_SCORE = 10


class Column(BaseModel, frozen=True):
    """A table column: standardised if numeric, one-hot if it has categories."""

    name: str
    categories: list[str] = []

    @classmethod
    def fit(cls, name: str, cells: NDArray[np.str_], source: str) -> Self:
        present = [cell for cell in np.unique(cells).tolist() if not is_missing(cell)]
        if 2 * sum(map(is_numeral, present)) >= len(present):
            return cls(name=name)
        categories = sorted(set(map(canonical, present)))
        if len(categories) > min(MAX_CATEGORIES, max(20, len(cells) // 2)):
            raise InputError(
                f"{source}: column {name!r} has {len(categories)} different values, such as "
                f"{present[0]!r}. Free text, dates and ids are not supported: convert it to "
                f"numbers, or list it in the setting `ignore`."
            )
        return cls(name=name, categories=categories)

    def encode(self, data: Dataset) -> NDArray[np.float64]:
        cells = data.column(self.name)
        if self.categories:
            # An unseen or missing category has position -1, and so no flag set.
            flags = np.eye(len(self.categories) + 1, len(self.categories))
            return flags[_positions(cells, self.categories)]
        values = to_numbers(cells)
        for sample in np.flatnonzero(np.isinf(values))[:1]:
            raise InputError(
                f"{data.place(sample)}: {str(cells[sample])!r} in column {self.name!r} is not a "
                "plain number, such as 1234.5"
            )
        return values[:, None]


class Schema(BaseModel, frozen=True):
    classes: list[str]
    shape: tuple[int, ...]
    mean: list[float]
    scale: list[float]
    columns: list[Column] = []
    user: str | None = None
    """The column that says whose a record is, where membership is per user."""
    limit: float | None = _MAX_STANDARD_SCORE

    @classmethod
    def fit(cls, data: Dataset, classes: Iterable[str | int], user: str | None = None) -> Self:
        user = user and canonical(user)
        if user and user not in data.columns:
            raise InputError(f"{data.source} has no user column {user!r}")
        names = sorted({canonical(str(name)) for name in classes}, key=_naturally)
        if not 2 <= len(names) <= MAX_CLASSES:
            raise InputError(
                f"{data.source}: the labels take {len(names)} different values; a classifier "
                f"needs 2 to {MAX_CLASSES}. Is the right column the label?"
            )
        columns = [
            Column.fit(name, data.column(name), data.source)
            for name in sorted(data.columns, key=_naturally)
            if name != user
        ]
        x = _numbers(data, columns)
        mean, scale = _standardisation(x)
        return cls(
            classes=names, shape=x.shape[1:], mean=mean, scale=scale, columns=columns, user=user
        )

    def unscaled(self, data: Dataset) -> Self:
        """For a model from elsewhere, which takes the features as the file has and orders them."""
        columns = sorted(self.columns, key=lambda column: data.columns.index(column.name))
        return self.model_copy(
            update={"mean": [0.0], "scale": [1.0], "limit": None, "columns": columns}
        )

    def features(self, data: Dataset) -> NDArray[np.float32]:
        if difference := self.difference(data):
            raise InputError(f"{data.source} {difference}")
        x = _numbers(data, self.columns)
        # Large offsets, such as timestamps, must be removed before rounding to float32.
        x = x - np.array(self.mean, dtype=np.result_type(x, np.float32))
        x /= np.array(self.scale, dtype=x.dtype)
        if self.limit:
            np.clip(x, -self.limit, self.limit, out=x)
        if self.columns:
            np.nan_to_num(x, copy=False)  # a missing number becomes the mean
        return np.asarray(x, dtype=np.float32)

    def encode(self, data: Dataset) -> Samples:
        labels = data.require_labels()
        y = _positions(labels, self.classes)
        for sample in np.flatnonzero(y < 0)[:1]:
            raise InputError(
                f"{data.place(sample)}: the label {str(labels[sample])!r} is not one of the "
                f"classes {_listed(self.classes)}"
            )
        return Samples.of(self.features(data), y, self._users(data))

    def _users(self, data: Dataset) -> Ids | None:
        if not self.user:
            return None
        if self.user not in data.columns:
            raise InputError(f"{data.source} lacks the user column {self.user!r}")
        names, inverse = np.unique(canonical_all(data.column(self.user)), return_inverse=True)
        for index in np.flatnonzero([is_missing(name) for name in names])[:1]:
            raise InputError(f"{data.place(np.argmax(inverse == index))}: no {self.user}")
        return hashes(name.encode() for name in names)[inverse]

    def difference(self, data: Dataset) -> str | None:
        """How the data's layout differs from this schema, in words that quote no sample."""
        missing = [column.name for column in self.columns if column.name not in data.columns]
        if missing:
            return f"lacks the columns {_listed(missing)}"
        if not self.columns and (data.columns or data.x.shape[1:] != self.shape):
            found = "is a table" if data.columns else f"has samples of shape {data.x.shape[1:]}"
            return f"{found}, but arrays of shape {self.shape} are expected"
        return None


def _numbers(data: Dataset, columns: Sequence[Column]) -> NDArray[np.float64]:
    if columns:
        return np.hstack([column.encode(data) for column in columns])
    finite = np.isfinite(data.x).reshape(len(data), -1).all(axis=1)
    for sample in np.flatnonzero(~finite)[:1]:
        raise InputError(f"{data.place(sample)} holds NaN or infinity")
    return data.x


def _standardisation(x: NDArray[np.float64]) -> tuple[list[float], list[float]]:
    """Pixels share one scale; a table's or a vector's features each have their own."""
    if x.ndim > 2:
        return [float(x.mean(dtype=np.float64))], [float(x.std(dtype=np.float64)) or 1.0]
    known = np.ma.masked_invalid(x.astype(np.float64))
    mean, scale = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    # Standardising a rare flag would make it huge.
    is_flag = ((x == 0) | (x == 1)).all(axis=0)
    scale[is_flag | (scale <= 1e-12 * np.abs(mean))] = 1
    return mean.tolist(), scale.tolist()


def _positions(values: NDArray[np.str_], known: Sequence[str]) -> NDArray[np.int64]:
    """Each value's position in `known`, or -1."""
    position = {name: index for index, name in enumerate(known)}
    distinct, inverse = np.unique(canonical_all(values), return_inverse=True)
    return np.array([position.get(value, -1) for value in distinct], dtype=np.int64)[inverse]


def _naturally(name: str) -> tuple[int, str]:
    return (len(name) if name.isdigit() else 10**6), name


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (", …" if len(names) > 20 else "")

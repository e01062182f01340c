"""How every party encodes its data."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from fedsieve.common.data.amounts import amount_of
from fedsieve.common.data.cells import is_missing
from fedsieve.common.data.columns import Column
from fedsieve.common.data.dataset import Cells, Dataset, Media, canonical
from fedsieve.common.data.disclosure import one_row_each, safe_columns
from fedsieve.common.data.identities import exact_id, is_identifying
from fedsieve.common.data.kinds import MAX_CATEGORIES, kind_of, kind_of_numbers
from fedsieve.common.data.knots import is_discrete, knots_of
from fedsieve.common.data.labels import classes_of, naturally
from fedsieve.common.data.media import decoded, usual_shape
from fedsieve.common.data.rows import Array, filled, sparse
from fedsieve.common.data.samples import Ids, Samples, hashes
from fedsieve.common.data.scaling import far_values, standardisation
from fedsieve.common.errors import InputError
from fedsieve.common.settings import ColumnKind, SchemaSettings

log = logging.getLogger(__name__)

# An extreme value would otherwise overflow, or swamp the gradient of its batch.
_MAX_STANDARD_SCORE = 10
_MAX_VALUES_TO_FIT, _MAX_ROWS_FOR_KNOTS = 2**26, 20_000
_MIN_IMAGE_SIDE = 16
# With more features than this for each column, nearly all are flags that are off.
_SPARSE_WIDTH = 4
_USER_NAMES = ("user", "userid", "user_id", "user id")

Kind = Literal["table", "text", "ids", "image", "audio"]


class Schema(BaseModel, frozen=True):
    """A model is built from its `shape` and `outputs`, and `features` encodes data for it.

    >>> from fedsieve.common.data import read_dataset
    >>> data = read_dataset("data.npz")
    >>> schema = Schema.fit(data, data.labels)
    >>> schema.shape, schema.outputs, schema.features(data).shape
    ((40,), 4, (100, 40))
    """

    classes: list[str]
    """Empty if the label is a number to predict."""
    shape: tuple[int, ...]
    mean: list[float]
    scale: list[float]
    columns: list[Column] = []
    """In the order of their features. Id columns come last, and each gives its bucket's number."""
    media: Media | None = None
    user: str | None = None
    """The column that says whose a record is, where membership is per user."""
    limit: float | None = _MAX_STANDARD_SCORE
    target: tuple[float, float] = (0, 1)
    """The mean and scale of a number to predict."""
    exact_ids: bool = False
    """Whether ids that differ only in letter case or leading zeros are told apart."""
    keeps_depth: bool = False
    """Whether grey images of over 8 bits keep all of their levels."""
    has_channels_last: bool = False
    """Whether the samples are images shaped (height, width, channels)."""
    is_opaque: bool = False
    """Whether the samples are a `Task`'s, and so are passed on as they are."""
    reads_dates: bool = True
    """Whether a table's dates are read as dates, or left as they are written."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        """It is the one without a limit. Its dates were categories, in the file's own spelling."""
        return values if "limit" in values else {"reads_dates": False} | values

    @classmethod
    def fit(
        cls,
        data: Dataset,
        labels: Iterable[str | int],
        settings: SchemaSettings | None = None,
        *,
        shared: bool = True,
        partial: bool = False,
    ) -> Self:
        """`labels` are all that may occur, unless the settings list the classes.

        One that is `shared` with others holds no rare or identifying value. A `partial` one is
        to be merged with others, so it may have a single class.
        """
        settings = settings or SchemaSettings()
        if settings.own_task:
            return cls.opaque()
        classes = classes_of(data, settings.classes or labels, settings, fewest=1 if partial else 2)
        columns, user = _columns(data, settings, shared)
        if shared:
            columns = [c.refined(data) for c in safe_columns(columns, user, data, settings)]
            if settings.model in ("auto", "factors") and _has_items(columns, user):
                columns = [column for column in columns if column.name != user]
            for name in () if settings.classes else filter(is_identifying, classes):
                raise InputError(
                    f"{data.source}: the label {name!r} looks like a person's identity, and the "
                    "model file names every class. If it is a class, list them all in `classes`."
                )
        _check_columns(data, columns)
        if data.media:
            data = decoded(data, usual_shape(data, settings.image_size))
        shape = (sum(column.width for column in columns),) if columns else data.x.shape[1:]
        schema = cls(
            classes=classes,
            shape=shape,
            mean=[0],
            scale=[1],
            columns=sorted(columns, key=lambda column: column.kind == "id"),
            media=data.media,
            user=user,
            limit=None,
            exact_ids=True,
            keeps_depth=True,
            has_channels_last=not data.media and len(shape) == 3 and shape[2] <= 4 < min(shape[:2]),
        )
        if not settings.standardise:
            return schema
        some = data[:: math.ceil(len(data) * math.prod(shape) / _MAX_VALUES_TO_FIT)]
        mean, scale = schema._standardisation(some, shared)
        targets = np.zeros(1) if classes else schema._targets(data)
        target = float(targets.mean()), float(targets.std()) or 1.0
        if shared and schema.kind == "table":
            schema = schema._with_knots(some)
        return schema.model_copy(
            update={"mean": mean, "scale": scale, "target": target, "limit": _MAX_STANDARD_SCORE}
        )

    @classmethod
    def opaque(cls) -> Self:
        return cls(classes=[], shape=(1,), mean=[0], scale=[1], limit=None, is_opaque=True)

    @property
    def kind(self) -> Kind:
        kinds, (channels, *sides) = {c.kind for c in self.columns}, (1, 1, *self.shape)[-3:]
        if self.has_channels_last:
            *sides, channels = self.shape
        if self.media or (len(self.shape) < 4 and channels <= 4 and min(sides) >= _MIN_IMAGE_SIDE):
            return self.media or "image"
        return "ids" if "id" in kinds else "text" if "text" in kinds else "table"

    @property
    def outputs(self) -> int:
        """How many numbers a model gives for each sample."""
        return len(self.classes) or 1

    @property
    def recommends(self) -> bool:
        """Whether there are users and items, and the user is no feature."""
        is_feature = self.user in [column.name for column in self.columns]
        return _has_items(self.columns, self.user) and not is_feature

    @property
    def id_buckets(self) -> list[int]:
        return [column.buckets for column in self.columns if column.kind == "id"]

    def features(self, data: Dataset) -> Array:
        if difference := self.difference(data):
            raise InputError(f"{data.source} {difference}")
        data = decoded(data, self.shape, keep_depth=self.keeps_depth)
        if not self.limit and not self.columns and _needs_integers(data.x):
            return filled(data.x.shape, np.int64, lambda chunk: np.asarray(data.x[chunk]))
        size = self.shape[0] if self.columns else len(self.mean)
        mean, scale = np.resize(self.mean, size), np.resize(self.scale, size)

        def standardised(x: NDArray[Any], part: slice, *, is_limited: bool = True) -> NDArray[Any]:
            # Large offsets, such as timestamps, must be removed before rounding to float32.
            x = x - mean[part].astype(np.result_type(x, np.float32))
            x /= scale[part].astype(x.dtype)
            if self.limit and is_limited:
                np.clip(x, -self.limit, self.limit, out=x)
            return np.asarray(x)

        def scaled(chunk: slice) -> NDArray[Any]:
            if not self.columns:
                return standardised(_finite(data[chunk]), slice(None))
            rows, end = data[chunk], 0
            x = np.empty((len(rows), *self.shape), np.float32)
            for column in self.columns:
                part = slice(end, end := end + column.width)
                values = column.encode(rows, self._spell_id)
                if column.kind != "text":  # its many flags are never scaled
                    values = standardised(values, part, is_limited=column.kind != "id")
                    values[np.isnan(values)] = 0  # a missing number becomes the mean
                x[:, part] = values
            return x

        shape = len(data), *self.shape
        if self.columns and self.shape[0] > _SPARSE_WIDTH * len(self.columns):
            return sparse(shape, scaled)
        return filled(shape, np.float32, scaled)

    def encode(self, data: Dataset) -> Samples:
        x, y = self.features(data), self._targets(data)
        if self.is_opaque:
            y = y.astype(np.int64)
        elif not self.classes:
            y = ((y - self.target[0]) / self.target[1]).astype(np.float32)
        return Samples.of(x, y, self.users(data), data.records)

    def no_samples(self) -> Samples:
        x, none = np.zeros((0, *self.shape), np.float32), np.zeros(0, np.int64)
        return Samples(x, none, none, none if self.user else None)

    def difference(self, data: Dataset) -> str | None:
        """How the data's layout differs from this schema, in words that quote no sample."""
        if missing := [column.name for column in self.columns if column.name not in data.columns]:
            return f"lacks the columns {_listed(missing)}"
        if self.columns:
            return None
        if data.media and data.x.shape[1:] == (0,):
            fits = data.media == self.media or (data.media, self.kind) == ("image", "image")
            return None if fits else f"holds {data.media} files, which this model does not take"
        if data.columns or data.x.shape[1:] != self.shape:
            found = "is a table" if data.columns else f"has samples of shape {data.x.shape[1:]}"
            return f"{found}, but arrays of shape {self.shape} are expected"
        return None

    @property
    def _spell_id(self) -> Callable[[str], str]:
        return exact_id if self.exact_ids else canonical

    def _standardisation(self, data: Dataset, shared: bool) -> tuple[list[float], list[float]]:
        """A table is taken a column at a time, so that its features are never all in memory."""
        if not self.columns:
            return standardisation(_finite(data), (), shared=shared)
        mean, scale = list[float](), list[float]()
        for column in self.columns:
            found = [0.0] * column.width, [1.0] * column.width
            if any(column.scaled):
                x = column.encode(data, self._spell_id)
                found = standardisation(x, column.scaled, shared=shared)
            mean, scale = mean + found[0], scale + found[1]
        return mean, scale

    def _with_knots(self, data: Dataset) -> Self:
        if not (ordered := [c for c in self.columns if c.kind in ("number", "date")]):
            return self
        data = data[:: math.ceil(len(data) / _MAX_ROWS_FOR_KNOTS)]
        numbers = np.column_stack([c.encode(data, self._spell_id)[:, 0] for c in ordered])
        found = {
            column.name: {
                "knots": knots_of(values[~far_values(values)]),
                "is_discrete": is_discrete(values),
            }
            for column, values in zip(
                ordered, one_row_each(data, self.user, numbers).T, strict=True
            )
        }
        columns = [c.model_copy(update=found.get(c.name)) for c in self.columns]
        return self.model_copy(update={"columns": columns})

    def _targets(self, data: Dataset) -> NDArray[Any]:
        labels, place = (
            Cells.of(data.require_labels().tolist()),
            {c: i for i, c in enumerate(self.classes)},
        )
        for index, label in enumerate(labels.values):
            if not (label in place if place else amount_of(label)):
                wanted = f"one of the classes {_listed(self.classes)}" if place else "a number"
                raise InputError(
                    f"{data.place(labels.first(index))}: the label {label!r} is not {wanted}"
                )
        if place:
            return labels.spread([place[label] for label in labels.values])
        return labels.spread([found.value for found in map(amount_of, labels.values) if found])

    def users(self, data: Dataset) -> Ids | None:
        if not self.user:
            return None
        if self.user not in data.columns:
            raise InputError(f"{data.source} lacks the user column {self.user!r}")
        cells = data.column(self.user)
        for index in np.flatnonzero(list(map(is_missing, cells.values)))[:1]:
            raise InputError(f"{data.place(cells.first(index))}: no {self.user}")
        return cells.spread(hashes(self._spell_id(name).encode() for name in cells.values))


def _has_items(columns: Sequence[Column], user: str | None) -> bool:
    return bool(user) and any(column.kind == "id" and column.name != user for column in columns)


def _columns(
    data: Dataset, settings: SchemaSettings, shared: bool
) -> tuple[list[Column], str | None]:
    """Those that give features, and the one that names the user."""
    kinds = {canonical(name): kind for name, kind in settings.columns.items()}
    user = settings.user and canonical(settings.user)
    for name in {*kinds, *filter(None, [user])}.difference(data.columns):
        raise InputError(f"{data.source} has no column {name!r}, which the settings name")

    def found(name: str) -> ColumnKind | None:
        kind = kind_of(name, data, takes_ids=settings.model in ("auto", "factors"))
        if kind == "number" and shared and settings.standardise:
            kind = kind_of_numbers(name, data)
        if not kind:
            log.info("The column %r only tells the rows apart, so it is not a feature", name)
        return kind

    # A model from elsewhere takes them in the file's order.
    names = sorted(data.columns, key=naturally) if settings.standardise else data.columns
    chosen = {name: kinds.get(name) or found(name) for name in names if name != user}
    columns = [Column.fit(name, data, kind) for name, kind in chosen.items() if kind]
    ids = [column.name for column in columns if column.kind == "id"]
    # Beside other ids, as in recommendation, the user's is a feature. Alone, it only leaks.
    if user and (user in kinds or ids):
        columns.append(Column.fit(user, data, kinds.get(user, "id")))
    return columns, user or next((name for name in ids if name in _USER_NAMES), None)


def _check_columns(data: Dataset, columns: Sequence[Column]) -> None:
    if data.columns and not columns:
        raise InputError(f"{data.source} has no feature columns")
    for column in columns:
        if len(column.categories) > MAX_CATEGORIES:
            raise InputError(
                f"{data.source}: column {column.name!r} has {len(column.categories)} categories, "
                f"over the limit of {MAX_CATEGORIES}. List it in the setting `ignore`, or give it "
                "another kind in [columns]."
            )


def _finite(data: Dataset) -> NDArray[Any]:
    x = np.asarray(data.x)
    for sample in np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(axis=1))[:1]:
        raise InputError(f"{data.place(sample)} holds NaN or infinity")
    return x


def _needs_integers(x: Array) -> bool:
    """Such as a text model's tokens. Narrower ones go as floats, where those hold them exactly."""
    wide = x.dtype.kind in "iu" and x.dtype.itemsize > 2
    return x.dtype == np.int64 or (wide and np.abs(x).max() > 2**24)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (", …" if len(names) > 20 else "")

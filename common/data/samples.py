"""Encoded samples, ready for a model."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsieve.common.data.records import Records, joined_records, pack_records, unpack_records
from fedsieve.common.data.rows import Array, Rows, chunks, joined
from fedsieve.common.storage.files import Arrays

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Units:
    """What membership is about: a user's records, or else a sample with its copies."""

    first: NDArray[np.intp]
    """The position of each unit's first sample, in order."""
    index: NDArray[np.intp]
    """Each sample's unit."""

    @classmethod
    def of(cls, keys: Ids) -> Self:
        """Numbered by first appearance, so that no random choice depends on the hashes."""
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return cls(np.sort(first), np.argsort(np.argsort(first))[inverse])

    def __len__(self) -> int:
        return len(self.first)

    def mean(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return np.bincount(self.index, values) / np.bincount(self.index)


@dataclass(frozen=True)
class Samples:
    """Features `x` and labels `y`, with an identity for each. Index it as you would an array.

    For a `Task` of your own, `x` only stands for the `records`, and `y` is their stratum.

    >>> samples = Samples.of([[0.5], [2.0], [0.5]], [1, 0, 1])
    >>> len(samples[1:]), bool(samples.ids[0] == samples.ids[2])
    (2, True)
    """

    x: Array
    y: NDArray[Any]
    ids: Ids
    """A hash of each sample's content, so that copies share an identity."""
    users: Ids | None = None
    """A hash of each sample's user, where membership is per user."""
    records: Records | None = None

    @classmethod
    def of(
        cls,
        x: ArrayLike | Rows,
        y: ArrayLike,
        users: Ids | None = None,
        records: Records | None = None,
    ) -> Self:
        x, y = x if isinstance(x, Rows) else np.ascontiguousarray(x), np.ascontiguousarray(y)
        ids = hashes(
            features.tobytes() + label.tobytes()
            for chunk in chunks(len(y), 4 * math.prod(x.shape[1:]))
            for features, label in zip(np.asarray(x[chunk]), y[chunk], strict=True)
        )
        # Two users may well have a record in common.
        return cls(x, y, ids if users is None else ids ^ users, users, records)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(
            arrays["x"], arrays["y"], arrays["ids"], arrays.get("users"), unpack_records(arrays)
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, chosen: NDArray[Any] | slice) -> Self:
        users = None if self.users is None else self.users[chosen]
        records = None if self.records is None else self.records[chosen]
        return type(self)(self.x[chosen], self.y[chosen], self.ids[chosen], users, records)

    def __add__(self, other: Self) -> Self:
        if not other:
            return self
        users = None if self.users is None else np.append(self.users, other.keys)
        y, ids = np.concatenate([self.y, other.y]), np.append(self.ids, other.ids)
        records = joined_records(self.records, other.records, (len(self), len(other)))
        return type(self)(joined(self.x, other.x), y, ids, users, records)

    def arrays(self) -> Arrays:
        users = {} if self.users is None else {"users": self.users}
        return (
            {"x": np.asarray(self.x), "y": self.y, "ids": self.ids}
            | users
            | pack_records(self.records)
        )

    @property
    def keys(self) -> Ids:
        """Samples that share one are planted, scored and withdrawn together."""
        return self.ids if self.users is None else self.users

    @property
    def contents(self) -> Ids:
        """A hash of each sample's features and label, which says nothing of its user."""
        return self.ids if self.users is None else self.ids ^ self.users

    def aliased(self, secret: int) -> Self:
        """With hashes of the users that confirm no guess at a name, without the secret."""
        if self.users is None:
            return self
        distinct, index = np.unique(self.users, return_inverse=True)
        users = hashes(f"{secret} {user}".encode() for user in distinct.tolist())[index]
        return replace(self, ids=self.contents ^ users, users=users)

    @cached_property
    def units(self) -> Units:
        return Units.of(self.keys)

    def first_copies(self) -> NDArray[np.intp]:
        """The position of each distinct sample, in order."""
        return Units.of(self.ids).first


def hashes(contents: Iterable[bytes]) -> Ids:
    digests = b"".join(hashlib.sha256(content).digest()[:8] for content in contents)
    return np.frombuffer(digests, dtype="<i8").copy()

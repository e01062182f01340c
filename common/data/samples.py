"""Encoded samples, ready for a model."""

import hashlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsieve.common.files import Arrays

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Samples:
    x: NDArray[Any]
    y: NDArray[Any]
    ids: Ids
    """A hash of each sample's content, so that copies share an identity."""

    @classmethod
    def of(cls, x: ArrayLike, y: ArrayLike) -> Self:
        x, y = np.ascontiguousarray(x), np.ascontiguousarray(y)
        hashes = b"".join(
            hashlib.sha256(features.tobytes() + label.tobytes()).digest()[:8]
            for features, label in zip(x, y, strict=True)
        )
        return cls(x, y, np.frombuffer(hashes, dtype="<i8").copy())

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, chosen: NDArray[Any] | slice) -> Self:
        return type(self)(self.x[chosen], self.y[chosen], self.ids[chosen])

    def __add__(self, other: Self) -> Self:
        mine, theirs = self.arrays(), other.arrays()
        return type(self)(**{name: np.concatenate([mine[name], theirs[name]]) for name in mine})

    def arrays(self) -> Arrays:
        return {"x": self.x, "y": self.y, "ids": self.ids}

    def first_copies(self) -> NDArray[np.intp]:
        """The position of each distinct sample, in order."""
        return np.sort(np.unique(self.ids, return_index=True)[1])

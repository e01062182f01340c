"""Samples as a user's Dataset gives them, which may be augmented anew at every reading."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedsieve.common.data.trees import decode_tree, encode_tree
from fedsieve.common.storage.files import Arrays

# A Dataset's code cannot travel, so a sample that is sent takes some of its augmentations along.
_VIEWS_SENT = 8
_PROBED = 16

Records = NDArray[np.object_]
"""A `LiveRecord` or `StoredRecord` for each sample, or None for one that its arrays describe."""


@dataclass(frozen=True, slots=True)
class LiveRecord:
    dataset: Any
    index: int
    varies: bool

    def view(self, number: int = 0) -> Any:
        """The same number always gives the same view. The first is what the sample is known by."""
        if not self.varies:
            return self.dataset[self.index]
        with _all_seeded(number):
            return self.dataset[self.index]

    def drawn(self) -> Any:
        """A new view. It follows torch's generator, so that a resumed run repeats it."""
        return self.view(int(torch.randint(2**31, ())) if self.varies else 0)

    def encoded(self) -> bytes:
        return encode_tree([self.view(n) for n in range(_VIEWS_SENT if self.varies else 1)])


@dataclass(frozen=True, slots=True)
class StoredRecord:
    content: bytes

    def view(self) -> Any:
        return decode_tree(self.content)[0]

    def drawn(self) -> Any:
        views = decode_tree(self.content)
        return views[int(torch.randint(len(views), ())) if len(views) > 1 else 0]

    def encoded(self) -> bytes:
        return self.content


def records_of(dataset: Any, rows: Iterable[int] | None = None) -> Records:
    """Nothing is read yet, but for a few samples that show whether reading is random."""
    if not hasattr(dataset, "__getitem__") or isinstance(dataset, torch.utils.data.IterableDataset):
        dataset = list(dataset)
    if not (count := len(dataset)):
        raise ValueError("it holds no samples")
    with _all_seeded(0):
        untouched = _next_random()
    with _all_seeded(0):
        for index in range(0, count, max(1, count // _PROBED)):
            dataset[index]
        varies = _next_random() != untouched
    rows = range(count) if rows is None else rows
    return np.fromiter((LiveRecord(dataset, int(row), varies) for row in rows), object)


def joined_records(
    first: Records | None, second: Records | None, sizes: Iterable[int]
) -> Records | None:
    if first is None and second is None:
        return None
    pairs = zip((first, second), sizes, strict=True)
    return np.concatenate([np.full(size, None) if part is None else part for part, size in pairs])


def pack_records(records: Records | None) -> Arrays:
    if records is None:
        return {}
    contents = [record.encoded() if record else b"" for record in records]
    return {
        "fedsieve_records": np.frombuffer(b"".join(contents), np.uint8),
        "fedsieve_sizes": np.array(list(map(len, contents)), dtype=np.int64),
    }


def unpack_records(arrays: Any) -> Records | None:
    if "fedsieve_records" not in arrays:
        return None
    parts = np.split(arrays["fedsieve_records"], np.cumsum(arrays["fedsieve_sizes"]))[:-1]
    return np.fromiter((StoredRecord(p.tobytes()) if len(p) else None for p in parts), object)


@contextmanager
def _all_seeded(seed: int) -> Iterator[None]:
    """Transforms draw on the global generators of Python, NumPy and torch alike."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _next_random() -> tuple[float, float, float]:
    return random.random(), np.random.random(), float(torch.rand(()))

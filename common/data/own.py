"""Samples that come from a user's own code: arrays, or a torch Dataset."""

import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data import rows
from fedsieve.common.data.arrays import from_arrays
from fedsieve.common.data.dataset import Dataset
from fedsieve.common.data.records import Records, records_of
from fedsieve.common.data.samples import hashes
from fedsieve.common.data.trees import encode_tree
from fedsieve.common.errors import InputError

_USE_A_TASK = "For such data, write a Task: docs/tasks.md"


def from_pairs(path: Path, found: Any, only: Sequence[int] | None = None) -> Dataset:
    """From a tuple of features and labels, or a torch Dataset of such pairs."""
    if isinstance(found, tuple):
        x, y = (None if part is None else np.asarray(part) for part in found)
        return from_arrays(path, {"x": x} | ({} if y is None else {"y": y}))
    records = records_of(found, only)
    labels, sample = np.empty(len(records), dtype=object), records[0].view()
    if not isinstance(sample, tuple | list) or len(sample) != 2 or np.asarray(sample[1]).size != 1:
        raise InputError(f"{path}: a sample is not a pair of features and one label. {_USE_A_TASK}")
    check_repeatable(path, records, lambda pair: np.asarray(pair[0]))
    first = np.asarray(sample[0])

    def read(chunk: slice) -> NDArray[Any]:
        x, y = zip(*(record.view() for record in records[chunk]), strict=True)
        if any(np.shape(features) != first.shape for features in x):
            raise InputError(f"{path}: the samples differ in shape. {_USE_A_TASK}")
        labels[chunk] = [np.asarray(label).item() for label in y]
        return np.stack(x)

    features = rows.filled((len(records), *first.shape), first.dtype, read)
    lines = np.array([record.index for record in records])
    data = from_arrays(path, {"x": features, "y": np.array(labels.tolist()), "lines": lines})
    return replace(data, records=records) if records[0].varies else data


def from_task(path: Path, task: Any, found: Any, only: Sequence[int] | None = None) -> Dataset:
    """From a `Task`'s Dataset. `x` hashes each sample's identity, and the label is its stratum."""
    records, identities, strata = records_of(found, only), [], []
    check_repeatable(path, records, task.identity)
    for sample in (record.view() for record in records):
        identities.append(hashlib.sha256(encode_tree(task.identity(sample))).digest())
        strata.append(operator.index(task.stratum(sample)))
    lines = np.array([record.index for record in records])
    data = from_arrays(path, {"x": hashes(identities), "y": np.array(strata), "lines": lines})
    return replace(data, records=records)


def check_repeatable(path: Path, records: Records, identity: Callable[[Any], Any]) -> None:
    """Or a withdrawn sample would come back as a new one."""
    for record in records[:: max(1, len(records) // 16)]:
        if encode_tree(identity(record.view())) != encode_tree(identity(record.view())):
            raise InputError(
                f"{path}: sample {record.index} differs each time that it is read. Draw "
                "augmentation from the global generators of torch, NumPy or Python."
            )

"""A client's holdout and folds. A keyed hash picks them, so that nobody else can tell which."""

import hashlib
import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsieve.common.data import Samples
from fedsieve.common.data.samples import Ids
from fedsieve.common.scores import Floats, Mask
from fedsieve.common.settings import ClientSettings
from fedsieve.common.storage.files import encode_stored, read_stored, write_atomically

_KEY_FILE = "holdout-key.safetensors"
_MAX_ROWS_COMPARED = 20_000
# Columns are taken as independent, which can understate a row's chance many times over.
_CHANCE_SHARE = 0.01


class _Key(BaseModel):
    key: str


def holdout_key(settings: ClientSettings) -> str:
    """It outlives the run, so that later runs hold the same samples out."""
    if settings.holdout_key:
        return settings.holdout_key
    if not (path := settings.state / _KEY_FILE).exists():
        write_atomically(path, encode_stored(_Key(key=secrets.token_hex(16)), {}), mode=0o600)
    return read_stored(path, _Key)[0].key


def holdout_draws(units: Ids, key: str) -> Floats:
    """Even between 0 and 1. A holdout has the lowest, so a smaller one lies within a larger."""
    return np.asarray(_digests(units, key)[:, :4].copy().view("<u4")[:, 0] / 2**32)


def seen_by_folds(units: Ids, key: str, models: Sequence[int], fold_count: int) -> Mask:
    """Which units each of these fold models trains on, (models, units)."""
    repeat, fold = np.divmod(models, fold_count)
    return np.asarray(_digests(units, key)[:, 4 + repeat] % fold_count != fold).T


def units_and_repeats(samples: Samples) -> tuple[Ids, Mask]:
    """Each sample's unit, and whether it only repeats an earlier sample.

    In a table with few possible rows, equal rows are different people. Each is then a unit.
    """
    order = np.argsort(samples.ids, kind="stable")
    _, starts, counts = np.unique(samples.ids[order], return_index=True, return_counts=True)
    place = np.empty(len(samples), dtype=np.int64)
    place[order] = np.arange(len(samples)) - np.repeat(starts, counts)
    by_chance = np.zeros(len(samples), dtype=bool)
    is_table = samples.x.ndim == 2 and samples.records is None
    if is_table and place.any():
        repeated = order[starts[counts > 1]]
        is_likely = _expected_count(samples, repeated) > _CHANCE_SHARE * counts[counts > 1]
        by_chance = np.isin(samples.ids, samples.ids[repeated[is_likely]])
    units = samples.keys if samples.users is not None else samples.ids ^ (place * by_chance)
    return units, (place > 0) & ~by_chance


def _expected_count(samples: Samples, rows: NDArray[np.intp]) -> Floats:
    """How often each of these rows would occur, if its columns were independent."""
    some, chosen = samples[:: 1 + len(samples) // _MAX_ROWS_COMPARED], samples[rows]
    columns, values = (np.column_stack([np.asarray(part.x), part.y]).T for part in (some, chosen))
    expected = np.full(len(rows), float(len(samples)))
    for column, value in zip(np.sort(columns), values, strict=True):
        expected *= (column.searchsorted(value, "right") - column.searchsorted(value)) / len(some)
    return expected


def _digests(units: Ids, key: str) -> NDArray[np.uint8]:
    secret = hashlib.sha256(key.encode()).digest()
    distinct, index = np.unique(units, return_inverse=True)
    content = b"".join(
        hashlib.blake2b(b"%d" % unit, key=secret, digest_size=12).digest()
        for unit in distinct.tolist()
    )
    return np.frombuffer(content, np.uint8).reshape(-1, 12)[index]

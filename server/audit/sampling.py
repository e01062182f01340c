"""Which of the shadow set's units each reference model trains on: a row of flags for each."""

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.errors import InputError
from fedsieve.common.scores import Mask
from fedsieve.common.settings import AuditSettings
from fedsieve.server.audit.shadow import Shadow

_SHARED_FOLDS, _SHARED_REPEATS = 4, 2


def sample_shadow(shadow: Shadow, settings: AuditSettings, rng: np.random.Generator) -> Mask:
    """For the references that the verdict uses."""
    if settings.sampling == "list":
        units = shadow.samples.units
        seen = np.stack([units.mean(np.isin(shadow.rows, r)) > 0 for r in settings.reference_rows])
        for empty in np.flatnonzero(~seen.any(axis=1))[:1]:
            raise InputError(f"audit.reference_rows: list {empty + 1} names no shadow sample")
        return seen
    labels = shadow.labels
    if settings.sampling == "halves":
        return np.concatenate([folds(labels, 2, rng) for _ in range(settings.references // 2)])
    groups = labels if settings.sampling == "stratified" else np.zeros_like(labels)
    return np.stack([folds(groups, 2, rng)[0] for _ in range(settings.references)])


def sample_shareable(shadow: Shadow, settings: AuditSettings, rng: np.random.Generator) -> Mask:
    """For the references that clients are sent, which must hold nothing of any client's.

    They are not the verdict's, whose chance errors withdrawal would otherwise learn to hide in.
    """
    if settings.membership == "planted":
        parts = (folds(shadow.labels, _SHARED_FOLDS, rng) for _ in range(_SHARED_REPEATS))
        return ~np.concatenate(list(parts))
    # The clients hold some of this shadow set. Only what is known to be nobody's may be used.
    nobodys = np.zeros_like(shadow.sealed) if shadow.member is None else ~shadow.member
    return np.tile(nobodys & ~shadow.sealed, (_SHARED_REPEATS, 1))


def folds(groups: NDArray[np.int64], count: int, rng: np.random.Generator) -> Mask:
    """Parts that together hold everything once, each with an equal share of every group."""
    place = np.argsort(np.lexsort((rng.random(len(groups)), groups)))
    return np.asarray(place % count == np.arange(count)[:, None])

"""Figures over all clients that a few liars cannot take far."""

from collections.abc import Sequence

import numpy as np

from fedsieve.common.scores import Floats

MAX_SIZE_RATIO = 4
_LEAST_SIZE_RATIO = 1.5


def certain_size(sizes: Sequence[float] | Floats, faulty: int) -> float:
    """The largest that an honest client surely reaches."""
    return float(np.sort(sizes)[max(0, len(sizes) - 1 - faulty)])


def capped_sizes(sizes: Sequence[float] | Floats, faulty: int) -> Floats:
    """The `faulty` largest may exceed the next by about as much as that exceeds the median."""
    certain = certain_size(sizes := np.maximum(sizes, 1), faulty)
    ratio = np.clip(certain / np.median(sizes), _LEAST_SIZE_RATIO, MAX_SIZE_RATIO)
    return np.asarray(np.minimum(sizes, ratio * certain), dtype=float)


def robust_total(sizes: Sequence[float] | Floats, faulty: int) -> int:
    return int(capped_sizes(sizes, faulty).sum())


def robust_mean(values: Floats, weights: Floats, faulty: int) -> Floats:
    """Over the first axis. The `faulty` highest and lowest of each are pulled in to the next."""
    ordered = np.sort(values, axis=0)
    weights = np.minimum(weights, np.sort(weights, axis=0)[-1 - faulty]) + 1e-12
    pulled_in = np.clip(values, ordered[faulty], ordered[-1 - faulty])
    return np.asarray(np.average(pulled_in, axis=0, weights=weights))

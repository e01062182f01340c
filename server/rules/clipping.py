"""Bounds on gradients' lengths, and distances from their clipped mean."""

import numpy as np

from fedsieve.common.robust import capped_sizes
from fedsieve.common.scores import Floats, Mask


def norm_limit(norms: Floats, faulty: int) -> float:
    """The next norm after the ⌊2f(n − f)/n⌋ longest. They are at least f, as n > 2f."""
    count = len(norms)
    return float(np.sort(norms)[count - 1 - 2 * faulty * (count - faulty) // count])


def shrinking(norms: Floats, limits: Floats | float) -> Floats:
    """The factors that bring norms within their limits."""
    return np.asarray(np.divide(limits, norms, out=np.ones(len(norms)), where=norms > limits))


def deviations_of(products: Floats, scales: Floats, trust: Mask | Floats) -> Floats:
    """Each gradient's distance, as it was sent, from the mean of the clipped trusted ones."""
    weights = trust * scales / trust.sum()
    with_mean = products @ weights
    squares: Floats = products.diagonal() - 2 * with_mean + weights @ with_mean
    return np.sqrt(np.maximum(squares, 0))


def size_weights(sizes: Floats, norms: Floats, trust: Floats, faulty: int, alike: float) -> Floats:
    """Weights that average 1, and follow the claimed sizes unless those lie within `alike` times.

    No claim lets `faulty` clients pull harder than all the others together.
    """
    weights = capped_sizes(sizes, faulty)
    if weights.max() <= alike * weights.min():
        return np.ones(len(sizes))
    if faulty:
        limit = np.sort(pulls := weights * norms)[:-faulty].sum() / faulty
        floor = np.minimum(weights, np.median(weights))
        weights = np.maximum(floor, weights * shrinking(pulls, limit))
    return np.asarray(weights * trust.sum() / (trust @ weights))

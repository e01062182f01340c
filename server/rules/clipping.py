"""Bounds on gradients' lengths, and distances from their clipped mean."""

import numpy as np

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

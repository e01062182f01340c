"""A mean of clients' figures that a few liars cannot take far."""

import numpy as np

from fedsieve.common.scores import Floats


def robust_mean(values: Floats, weights: Floats, faulty: int) -> Floats:
    """Over the first axis. The `faulty` highest and lowest of each are pulled in to the next."""
    ordered = np.sort(values, axis=0)
    weights = np.minimum(weights, np.sort(weights, axis=0)[-1 - faulty]) + 1e-12
    pulled_in = np.clip(values, ordered[faulty], ordered[-1 - faulty])
    return np.asarray(np.average(pulled_in, axis=0, weights=weights))

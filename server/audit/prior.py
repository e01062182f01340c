"""Estimates the prior of a shadow set whose membership is unknown."""

import math
from dataclasses import dataclass

import numpy as np

from fedsieve.common.scores import Floats

_TAIL = 0.1
_MAX_STANDARD_ERROR = 0.08
_MAX_DRIFT = 0.08


@dataclass(frozen=True)
class Estimate:
    prior: float
    standard_error: float


def estimate_prior(shadow_errors: Floats, outsider_errors: Floats) -> Estimate | None:
    """None if α cannot be identified.

    A model that leaks makes no large errors on its members. So the shadow set has 1 − α times as
    many large errors as data that is known to be outside the training set.
    """

    def from_tail(tail: float) -> Estimate:
        cut = np.quantile(outsider_errors, 1 - tail)
        inside, outside = (max(1, int((e > cut).sum())) for e in (shadow_errors, outsider_errors))
        ratio = inside / len(shadow_errors) / (outside / len(outsider_errors))
        return Estimate(1 - ratio, ratio * math.sqrt((1 - tail) * (1 / inside + 1 / outside)))

    estimate = from_tail(_TAIL)
    # If members reach into the tail, a smaller tail gives a larger estimate, and both are too low.
    drift = from_tail(_TAIL / 2).prior - estimate.prior
    precise = estimate.standard_error < min(_MAX_STANDARD_ERROR, estimate.prior / 3)
    return estimate if precise and drift < _MAX_DRIFT else None

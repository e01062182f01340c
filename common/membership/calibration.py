"""Turns scores into posteriors that agree with known membership."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from fedsieve.common.scores import Floats, Mask

_FOLDS = 10
_MAX_BINS = 50
_SAMPLES_PER_BIN = 25


@dataclass(frozen=True)
class Bins:
    """Score intervals of about equal population. Equal scores always share one."""

    edges: Floats

    @classmethod
    def of(cls, scores: Floats) -> Self:
        count = int(np.clip(len(scores) // _SAMPLES_PER_BIN, 2, _MAX_BINS))
        return cls(np.unique(np.quantile(scores, np.arange(1, count) / count, method="lower")))

    def index(self, scores: Floats) -> NDArray[np.intp]:
        return np.searchsorted(self.edges, scores)

    def counts(self, scores: Floats, weights: Floats | None = None) -> NDArray[Any]:
        return np.bincount(self.index(scores), weights, minlength=len(self.edges) + 1)


def calibrate(members: NDArray[Any], others: NDArray[Any], prior: float) -> tuple[Floats, Floats]:
    """From counts per bin: each bin's posterior, which never falls as the score rises, and mass.

    The counts are reweighted to `prior`, so leaving out some members does not move the posteriors.
    """
    joint = prior * members / members.sum()
    mass = joint + (1 - prior) * others / others.sum()
    filled = mass > 0
    fitted = isotonic_regression(joint[filled] / mass[filled], weights=mass[filled]).x
    return np.interp(np.arange(len(mass)), np.flatnonzero(filled), fitted), mass


def posteriors(targets: Floats, scores: Floats, member: Mask, prior: float) -> Floats:
    """The posterior of each target's score, calibrated on `scores` of known membership."""
    if member.all() or not member.any():
        return np.full(len(targets), prior)
    bins = Bins.of(scores)
    per_bin, _ = calibrate(bins.counts(scores[member]), bins.counts(scores[~member]), prior)
    return per_bin[bins.index(targets)]


def out_of_fold_posteriors(
    scores: Floats, member: Mask, prior: float, rng: np.random.Generator
) -> Floats:
    """No sample's own membership has a say in its posterior."""
    folds, result = rng.permutation(len(scores)) % _FOLDS, np.empty(len(scores))
    for fold in range(_FOLDS):
        held = folds == fold
        result[held] = posteriors(scores[held], scores[~held], member[~held], prior)
    return result

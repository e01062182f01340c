"""Leakage, |P − α|, summarised over targets, with its chance level and confidence bounds."""

import math
from collections.abc import Callable, Iterable
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from fedsieve.common.membership.calibration import calibrate
from fedsieve.common.scores import Floats
from fedsieve.common.settings import Statistic

Counts = NDArray[Any]
"""Samples per score bin."""

_RESAMPLES = 2000


def summarise(leakage: Floats, statistic: Statistic, weights: Floats | None = None) -> float:
    if statistic == "mean":
        return float(np.average(leakage, weights=weights))
    weights = np.ones(len(leakage)) if weights is None else weights
    if statistic == "median":
        return float(np.quantile(leakage, 0.5, weights=weights, method="inverted_cdf"))
    return float((np.max if statistic == "max" else np.min)(leakage[weights > 0]))


def all_statistics(leakage: Floats) -> dict[str, float]:
    return {statistic: summarise(leakage, statistic) for statistic in get_args(Statistic)}


def advantage(members: Counts, others: Counts) -> float:
    """The true-positive rate less the false-positive rate, at the best cut."""
    return max(0, float(np.cumsum(others / others.sum() - members / members.sum()).max()))


def chance_advantage(members: Counts, others: Counts) -> float:
    """The median of that when nothing leaks, by the one-sided Kolmogorov-Smirnov law."""
    return math.sqrt(math.log(2) / 2 * (1 / members.sum() + 1 / others.sum()))


class Gauge:
    """Measures one statistic of leakage from the binned scores of members and non-members.

    Resampling counts rather than samples makes a bound cost the same for any shadow set.
    """

    def __init__(self, prior: float, statistic: Statistic, rng: np.random.Generator) -> None:
        self._prior = prior
        self._statistic = statistic
        self._rng = rng

    def measure(self, members: Counts, others: Counts) -> float:
        if self._statistic == "mean":
            return 2 * self._prior * (1 - self._prior) * advantage(members, others)
        posterior, mass = calibrate(members, others, self._prior)
        return summarise(np.abs(posterior - self._prior), self._statistic, mass)

    def chance(self, members: Counts, others: Counts, confidence: float) -> float:
        """What is measured, at this confidence, when membership is shuffled."""
        pooled = members + others
        shuffled = self._rng.multivariate_hypergeometric(pooled, members.sum(), _RESAMPLES)
        return _quantile(self.measure, zip(shuffled, pooled - shuffled, strict=True), confidence)

    def upper(self, members: Counts, others: Counts, confidence: float) -> float:
        """Fitting noise only raises leakage, so each form of the bound errs high."""
        if self._statistic == "max":
            # Whatever the bins show, a few of the samples in one may be given away for certain.
            return max(self._prior, 1 - self._prior)
        if self._statistic == "mean":
            # It is the advantage at the best cut, rescaled: a difference of two proportions.
            error = math.sqrt(1 / members.sum() + 1 / others.sum()) / 2
            best = min(1, advantage(members, others) + float(ndtri(confidence)) * error)
            return 2 * self._prior * (1 - self._prior) * best
        if self._statistic == "min":
            # Noise only lowers the least of many bins, so resampling cannot bound it. This can.
            return Gauge(self._prior, "median", self._rng).upper(members, others, confidence)
        bound = _quantile(self.measure, self._resampled(members, others), confidence)
        # With a handful of samples the bootstrap has nothing to vary, but chance is still large.
        return max(bound, self.measure(members, others), self.chance(members, others, 0.5))

    def lower(self, members: Counts, others: Counts, confidence: float) -> float:
        """What remains after taking off all that chance could have added."""
        found, luck = self.measure(members, others), self.chance(members, others, confidence)
        if (
            self._statistic != "mean"
        ):  # these vary more where there is a leak than where there is none
            high = _quantile(self.measure, self._resampled(members, others), confidence)
            luck = max(luck, high - found)
        return max(0, found - luck)

    def _resampled(self, members: Counts, others: Counts) -> Iterable[tuple[Counts, Counts]]:
        inside, outside = (
            self._rng.multinomial(counts.sum(), counts / counts.sum(), _RESAMPLES)
            for counts in (members, others)
        )
        return zip(inside, outside, strict=True)


def _quantile(
    measure: Callable[[Counts, Counts], float],
    resamples: Iterable[tuple[Counts, Counts]],
    confidence: float,
) -> float:
    return float(np.quantile([measure(*counts) for counts in resamples], confidence))


def without_holders(by_holder: Counts, others: Counts, kept: slice) -> Counts:
    """The members' counts at the holders who are `kept`, in order from the least leaky.

    `by_holder` has a row of counts per holder. Holders are ranked at every cut between bins, and
    the cut that then tells members from others best decides.
    """
    above = np.cumsum(by_holder[:, ::-1], axis=1)
    sizes = by_holder.sum(axis=1)
    rows = np.argsort(above / sizes[:, None], axis=0, kind="stable")[kept]
    true_positives = np.take_along_axis(above, rows, axis=0).sum(axis=0) / sizes[rows].sum(axis=0)
    best_cut = np.argmax(true_positives - np.cumsum(others[::-1]) / others.sum())
    return np.asarray(by_holder[rows[:, best_cut]].sum(axis=0))

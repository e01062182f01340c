"""A shadow set whose membership is unknown: its prior, and its members' part in any figure."""

import math
from dataclasses import dataclass

import numpy as np

from fedsieve.common.scores import Floats, Mask
from fedsieve.server.audit.figures import Figures
from fedsieve.server.audit.rates import TAIL, Interval
from fedsieve.server.audit.verdict import Bounds

_TAILS = (0.2, 0.1, 0.05)
_MAX_IMPURITY = 0.08
_MAX_STANDARD_ERROR = 0.04
_MAX_DRIFT = 0.05


@dataclass(frozen=True)
class Estimate:
    prior: float
    standard_error: float


def estimate_prior(
    shadow: Floats, outsiders: Floats, known: Floats, member: Mask
) -> Estimate | None:
    """From scores. None if α cannot be identified.

    A model that leaks gives its members none of the lowest scores. So the shadow set has 1 − α
    times as many of those as data that is known to be outside the training set. `known` and
    `member`, from held-out references, show how low a score must be for that to hold.
    """

    def ratio(mixed: Floats, outside: Floats, tail: float) -> tuple[float, float]:
        cut = np.quantile(outside, tail)
        counts = [max(1, int((scores < cut).sum())) for scores in (mixed, outside)]
        value = counts[0] / len(mixed) / (counts[1] / len(outside))
        return value, value * math.sqrt((1 - tail) * (1 / counts[0] + 1 / counts[1]))

    for tail in _TAILS:
        impurity, _ = ratio(known[member], known[~member], tail)
        if impurity <= _MAX_IMPURITY:
            share, error = ratio(shadow, outsiders, tail)
            prior = min((1 - share) / (1 - impurity), 0.99)
            # The model may leak less than references do. A smaller tail then gives a larger prior.
            drift = 1 - ratio(shadow, outsiders, tail / 2)[0] - prior
            if error < min(_MAX_STANDARD_ERROR, prior / 3) and drift < _MAX_DRIFT:
                return Estimate(prior, error)
    return None


def unmixed(apart: Bounds, estimate: Estimate) -> Bounds:
    """The members' bounds, from those of the whole shadow set against the outsiders.

    At a prior of ½, `apart` is half the distance D of the mixture from the outsiders. The members'
    own distance is D / α, which makes the leakage 2 (1 − α) D.
    """
    scale, doubt = 4 * (1 - estimate.prior), 8 * estimate.standard_error
    return Bounds(
        leakage=scale * apart.leakage,
        lower=max(0, scale - doubt) * apart.lower,
        upper=(scale + doubt) * apart.upper,
        chance=scale * apart.chance,
        tail=_of_members(apart.tail, TAIL, estimate),
        exposed=min(1, apart.exposed / estimate.prior),
    )


def unmixed_figures(mixture: Figures, estimate: Estimate) -> Figures:
    assert mixture.auc
    return Figures(
        auc=_of_members(mixture.auc, 0.5, estimate),
        true_positives={
            rate: _of_members(found, float(rate), estimate)
            for rate, found in mixture.true_positives.items()
        },
        roc=[(rate, _rate(found, rate, estimate.prior)) for rate, found in mixture.roc],
    )


def _of_members(mixture: Interval, chance: float, estimate: Estimate) -> Interval:
    priors = [estimate.prior + errors * estimate.standard_error for errors in (-2, 2)]
    return Interval(
        value=_rate(mixture.value, chance, estimate.prior),
        lower=min(_rate(mixture.lower, chance, prior) for prior in priors),
        upper=max(_rate(mixture.upper, chance, prior) for prior in priors),
    )


def _rate(mixture: float, chance: float, prior: float) -> float:
    """The mixture's non-members only ever reach chance, so all that it has over is the members'."""
    return float(np.clip(chance + (mixture - chance) / prior, 0, 1))

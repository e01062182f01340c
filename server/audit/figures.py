"""What an audit reports beside its verdict."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsieve.common.scores import Floats, Mask
from fedsieve.server.audit.rates import TAIL, Interval, auc, cut_at, ranked, true_positives

_RATES = (TAIL, 0.001)
_MIN_FALSE_POSITIVES = 2
_CURVE_POINTS, _HISTOGRAM_BINS, _CALIBRATION_BINS = 40, 20, 10


class ClassFigures(BaseModel):
    members: int
    others: int
    leakage: float
    auc: Interval
    true_positives: float
    """At the cut that gives 1% false positives over all classes."""
    false_positives: float | None = None
    """This class's own, at that cut. A hard class has many of both, without leaking more."""


class Figures(BaseModel):
    auc: Interval | None = None
    true_positives: dict[str, Interval] = {}
    """By false-positive rate, for those that the non-members are enough to measure."""
    roc: list[tuple[float, float]] = []
    calibration_error: float | None = None
    histograms: dict[str, list[int]] = {}
    """Of the members' posteriors and the others', in equal bins from 0 to 1."""
    classes: dict[str, ClassFigures] = {}


def attack_figures(
    members: Floats, others: Floats, confidence: float, rng: np.random.Generator
) -> Figures:
    """The intervals are two-sided."""
    area = auc(members, others, confidence)
    members, others = ranked(members, others, rng)
    return Figures(
        auc=area,
        true_positives={
            f"{rate:g}": true_positives(members, others, rate, (1 + confidence) / 2, rng)
            for rate in _RATES
            if rate * len(others) >= _MIN_FALSE_POSITIVES
        },
        roc=[
            (rate, float((members > cut_at(others, rate)).mean()))
            for rate in np.geomspace(1 / len(others), 1, _CURVE_POINTS + 1)[:-1].tolist()
        ],
    )


def calibration_error(posteriors: Floats, member: Mask, prior: float) -> float:
    """The expected gap between a posterior and the share of members among those that get it."""
    weights = np.where(member, prior / member.sum(), (1 - prior) / (~member).sum())
    bins = np.minimum(posteriors * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, weights * (posteriors - member))).sum())


def histogram(posteriors: Floats) -> list[int]:
    return [int(count) for count in np.histogram(posteriors, _HISTOGRAM_BINS, (0, 1))[0]]


def by_class(
    scores: Floats,
    leakage: Floats,
    member: Mask,
    labels: NDArray[np.int64],
    names: Sequence[str],
    confidence: float,
) -> dict[str, ClassFigures]:
    """For each class that has both members and others."""
    caught, found = scores > cut_at(scores[~member], TAIL), {}
    for label, name in enumerate(names):
        inside, outside = (labels == label) & member, (labels == label) & ~member
        if inside.any() and outside.any():
            found[name] = ClassFigures(
                members=inside.sum(),
                others=outside.sum(),
                leakage=leakage[inside | outside].mean(),
                auc=auc(scores[inside], scores[outside], confidence),
                true_positives=caught[inside].mean(),
                false_positives=caught[outside].mean(),
            )
    return found

"""How well scores tell members from others: AUC, and true positives at few false positives."""

import math

import numpy as np
from pydantic import BaseModel
from scipy.special import ndtri

from fedsieve.common.scores import Floats, share_below
from fedsieve.server.audit.evidence import Evidence, pools

TAIL = 0.01
"""The false-positive rate at which the verdict judges the true-positive rate."""

_DRAWS = 4000


class Interval(BaseModel):
    value: float
    lower: float
    upper: float


def ranked(members: Floats, others: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Ranks in place of scores, with ties broken at random: a tie is then worth a coin toss."""
    scores = np.concatenate([members, others])
    ranks = np.argsort(np.lexsort((rng.random(len(scores)), scores))).astype(np.float64)
    return ranks[: len(members)], ranks[len(members) :]


def auc(members: Floats, others: Floats, confidence: float) -> Interval:
    """With DeLong's standard error."""
    wins, losses = share_below(members, others), share_below(others, members)
    value = float(wins.mean())
    error = math.sqrt(wins.var() / len(wins) + losses.var() / len(losses))
    margin = float(ndtri((1 + confidence) / 2)) * error
    return Interval(value=value, lower=max(0, value - margin), upper=min(1, value + margin))


def cut_at(others: Floats, rate: float) -> float:
    """The lowest score that at most this share of the others exceed."""
    return float(np.sort(others)[-1 - math.floor(rate * len(others))])


def true_positives(
    members: Floats, others: Floats, rate: float, confidence: float, rng: np.random.Generator
) -> Interval:
    """At the false-positive rate `rate`. Each bound holds at `confidence`. Scores must not tie.

    The true cut is uncertain too: the number of others above it is binomial. Given that number,
    the cut lies between two of their scores, and the members above each give a Clopper-Pearson
    bound. A bootstrap would be too sure of itself with the few samples that are in the tail.
    """
    cuts = np.concatenate([[np.inf], np.sort(others)[::-1], [-np.inf]])
    above = len(members) - np.searchsorted(np.sort(members), cuts)
    drawn = rng.binomial(len(others), rate, _DRAWS)
    fewest, most = above[drawn], above[drawn + 1]
    lows = rng.beta(fewest + 1e-9, len(members) - fewest + 1)
    highs = rng.beta(most + 1, len(members) - most + 1e-9)
    value = float((members > cut_at(others, rate)).mean())
    return Interval(
        value=value,
        lower=min(value, np.quantile(lows, 1 - confidence)),
        upper=max(value, np.quantile(highs, confidence)),
    )


def tail_without_holders(
    evidence: Evidence,
    *,
    faulty: int,
    confidence: float,
    rng: np.random.Generator,
) -> Interval:
    """Bounds on the true-positive rate at `TAIL` that no `faulty` holders can move their way."""
    members, others = ranked(evidence.members, evidence.others, rng)
    _, holder = np.unique(evidence.holders, return_inverse=True)
    caught = members > cut_at(others, TAIL)
    order = np.argsort(np.bincount(holder, caught) / np.bincount(holder), kind="stable")
    lowest, highest = pools(len(order), faulty)
    best, *worst = (
        true_positives(members[np.isin(holder, order[kept])], others, TAIL, confidence, rng)
        for kept in (lowest, *highest)
    )
    upper = min(bounds.upper for bounds in worst)
    value = min(float(caught.mean()), upper)
    return Interval(value=value, lower=min(value, best.lower), upper=upper)

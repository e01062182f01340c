"""What the clients' counts show: of all of their data together, and of each one's own."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal

import numpy as np
from pydantic import BaseModel
from scipy.special import betaincinv

from fedsieve.common.membership.ranks import EDGES, RankCounts, scaled
from fedsieve.common.scores import Floats
from fedsieve.common.settings import AuditSettings
from fedsieve.server.audit import figures
from fedsieve.server.audit.evidence import Evidence, pools
from fedsieve.server.audit.leakage import Counts, advantage
from fedsieve.server.audit.rates import TAIL, Interval
from fedsieve.server.audit.verdict import (
    AuditReport,
    Bounds,
    bound_leakage,
    judge,
    needed,
    undecided,
)

PRIOR = 0.5
"""Members and others are weighed alike, so that a limit means the same for any holdout."""

_MAX_POOLED = 200_000
_TAIL_BINS = np.searchsorted(EDGES, [0.98, 0.95, 0.9, 0.8]) + 1


class ClientLeakage(BaseModel):
    """One client's own. The lower bounds hold for all clients and all cycles together."""

    members: int
    others: int
    leakage: float
    lower: float
    found: float
    """The share of its members that the attack finds at 1% false positives."""
    found_lower: float
    standing: Literal["clear", "at risk", "over"]


def judge_client(counts: RankCounts, clients: int, settings: AuditSettings) -> ClientLeakage:
    """Few samples cannot prove a rate over its limit. So a client is at risk once its figure is
    over the limit and surely over half of it, and is over once that figure is twice the limit.
    """
    members, others = np.array(counts.members, float), np.array(counts.others, float)
    found = float(np.interp(TAIL, _shares_from_top(others), _shares_from_top(members)))
    values = np.array([2 * PRIOR * (1 - PRIOR) * advantage(members, others), found])
    limits, risk = (
        np.array([settings.threshold, settings.tail]),
        (1 - settings.confidence) / clients,
    )
    likely, sure = (
        np.minimum(values, _lower_bounds(members, others, risk / looks))
        for looks in (2, 2 * settings.cycles)
    )
    is_over = (sure > limits) | ((sure > limits / 2) & (values > 2 * limits))
    is_at_risk = (likely > np.maximum(limits / 2, [0, TAIL])) & (values > limits)
    return ClientLeakage(
        members=members.sum(),
        others=others.sum(),
        leakage=values[0],
        lower=sure[0],
        found=found,
        found_lower=sure[1],
        standing="over" if is_over.any() else "at risk" if is_at_risk.any() else "clear",
    )


def _lower_bounds(members: Floats, others: Floats, risk: float) -> tuple[float, float]:
    """On leakage, by the Kolmogorov-Smirnov law, and on the share found.

    Among a cut's top ranks, the odds of being a member bound the ratio of true to false positives.
    That ratio only grows towards the top.
    """
    inside, outside = members.sum(), others.sum()
    luck = math.sqrt(-math.log(risk) / 2 * (1 / inside + 1 / outside))
    above, wrongly = (np.cumsum(side[::-1])[::-1][_TAIL_BINS] for side in (members, others))
    each = risk / (2 * len(_TAIL_BINS))
    share = betaincinv(above + 1e-9, wrongly + 1, each)
    by_ratio = TAIL * share / (1 - share) * outside / inside
    found = np.minimum(by_ratio, betaincinv(above + 1e-9, inside - above + 1, each))
    return 2 * PRIOR * (1 - PRIOR) * max(0, advantage(members, others) - luck), float(found.max())


def judge_together(
    reports: Sequence[RankCounts], faulty: int, settings: AuditSettings, rng: np.random.Generator
) -> AuditReport:
    """With bounds that no `faulty` clients can move their way, in either direction."""
    too_few = undecided(
        f"too few of the clients' own samples could be measured: passing takes about "
        f"{needed(PRIOR, settings)}, at more than {faulty} of the clients",
        settings,
    ).model_copy(update={"needed": needed(PRIOR, settings)})
    if len(reports) <= faulty:
        return too_few
    members, others = (
        _capped(np.array([getattr(report, side) for report in reports], float), faulty)
        for side in ("members", "others")
    )

    def evidence(kept: Sequence[int]) -> Evidence:
        bins = np.arange(len(EDGES) + 1.0)
        sides = (np.repeat(bins, side[list(kept)].sum(axis=0)) for side in (members, others))
        return Evidence.of_one_holder(*sides)

    @cache
    def bounds(kept: tuple[int, ...]) -> Bounds | None:
        return bound_leakage(evidence(kept), faulty=0, prior=PRIOR, settings=settings, rng=rng)

    def extremes(order: list[int], upper: Callable[[Bounds], float]) -> tuple[Bounds, ...]:
        lowest, highest = pools(len(order), faulty)
        best, *worst = (bounds(tuple(sorted(order[kept]))) for kept in (lowest, *highest))
        measured = list(filter(None, worst))
        return (best, min(measured, key=upper)) if best and measured else ()

    gaps = np.array(
        [
            np.subtract(_shares_from_top(a), _shares_from_top(b))
            for a, b in zip(members, others, strict=True)
        ]
    )
    by_mean = np.argsort(gaps[:, len(EDGES) + 1 - _TAIL_BINS[-1] :].sum(axis=1), kind="stable")
    by_tail = np.argsort(gaps[:, : len(EDGES) + 2 - _TAIL_BINS[1]].sum(axis=1), kind="stable")
    mean = extremes(by_mean.tolist(), lambda found: found.upper)
    tail = extremes(by_tail.tolist(), lambda found: found.tail.upper)
    if not mean or not tail:
        return too_few
    value, upper = tail[1].tail.value, tail[1].tail.upper
    joined = mean[1].model_copy(
        update={
            "lower": min(mean[0].lower, mean[1].leakage),
            "exposed": mean[0].exposed,
            "tail": Interval(value=value, lower=min(tail[0].tail.lower, value), upper=upper),
        }
    )
    everyone = evidence(range(len(reports)))
    rates = figures.attack_figures(everyone.members, everyone.others, settings.confidence, rng)
    size = len(everyone.members) + len(everyone.others)
    return judge(joined, size, PRIOR, settings).model_copy(update=dict(rates))


def _capped(counts: Floats, faulty: int) -> Counts:
    """No false count can outweigh an honest client's."""
    sizes = counts.sum(axis=1)
    most = min(np.sort(sizes)[-1 - faulty], _MAX_POOLED / len(sizes))
    return np.array([scaled(row, min(size, most)) for row, size in zip(counts, sizes, strict=True)])


def _shares_from_top(counts: Counts) -> Floats:
    return np.append(0, np.cumsum(counts[::-1]) / counts.sum())

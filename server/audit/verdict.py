"""From the sealed samples' scores to a verdict."""

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel
from scipy.special import ndtri

from fedsieve.common.settings import AuditSettings, Statistic
from fedsieve.server.audit.evidence import Evidence, pools
from fedsieve.server.audit.figures import Figures
from fedsieve.server.audit.leakage import Gauge, advantage, chance_advantage, without_holders
from fedsieve.server.audit.rates import TAIL, Interval, tail_without_holders

Verdict = Literal["passed", "leaking", "inconclusive"]

MIN_PER_SIDE = 20
# In standard errors: what chance adds to the estimate for a model that does not leak, at most.
_LUCK = 2


class Bounds(BaseModel):
    leakage: float
    lower: float
    upper: float
    chance: float
    tail: Interval
    exposed: float


class AuditReport(Figures, BaseModel):
    verdict: Verdict
    reason: str
    statistic: Statistic
    threshold: float
    tail_limit: float | None = None
    prior: float | None = None
    prior_source: Literal["counted", "estimated"] = "counted"
    leakage: float | None = None
    lower: float | None = None
    upper: float | None = None
    chance: float | None = None
    tail: Interval | None = None
    """The true-positive rate at 1% false positives, with the bounds that the verdict uses."""
    exposed: float | None = None
    """The share of members given away: the advantage over chance, less f holders' part in it."""
    sealed: int = 0
    """How many samples, or users, the verdict rests on."""
    needed: int | None = None
    """About how many it would take, where they are too few."""
    statistics: dict[str, float] = {}
    """Of |P − α| over the sealed samples, each with its out-of-fold posterior."""
    remaining_leakage: float | None = None
    """Of members that were not withdrawn, against samples that never were members."""
    holders_left_out: list[str] = []
    target_statistics: dict[str, float] = {}

    @property
    def shows_a_leak(self) -> bool:
        """Beyond chance, and beyond what f holders could feign. It may be within the limits."""
        return bool(self.lower) or (self.tail is not None and self.tail.lower > TAIL)

    @property
    def calls_for_retraining(self) -> bool:
        tail = self.tail is not None and self.tail.lower > TAIL
        return self.verdict != "passed" and (tail or (self.leakage or 0) > (self.chance or 0))


def per_audit_confidence(settings: AuditSettings) -> float:
    """Each cycle is another chance to pass by luck, so the risk is shared out among them."""
    return 1 - (1 - settings.confidence) / settings.cycles


def bound_leakage(
    evidence: Evidence,
    *,
    faulty: int,
    prior: float,
    settings: AuditSettings,
    rng: np.random.Generator,
) -> Bounds | None:
    """Bounds that no `faulty` holders can move in their favour. None if the samples are too few."""
    if evidence.fewest(faulty) < MIN_PER_SIDE:
        return None
    by_holder, outside = evidence.counts()
    gauge, confidence = Gauge(prior, settings.statistic, rng), per_audit_confidence(settings)
    inside = by_holder.sum(axis=0)
    lowest, highest = pools(len(by_holder), faulty)
    best, *worst = (without_holders(by_holder, outside, kept) for kept in (lowest, *highest))
    upper = min(gauge.upper(counts, outside, confidence) for counts in worst)
    leakage = min(gauge.measure(inside, outside), upper)
    return Bounds(
        leakage=leakage,
        lower=min(leakage, gauge.lower(best, outside, confidence)),
        upper=upper,
        chance=gauge.chance(inside, outside, settings.confidence),
        tail=tail_without_holders(evidence, faulty=faulty, confidence=confidence, rng=rng),
        exposed=max(0, advantage(best, outside) - chance_advantage(best, outside)),
    )


def judge(bounds: Bounds, sealed: int, prior: float, settings: AuditSettings) -> AuditReport:
    checks = {
        "leakage": (bounds.lower, bounds.upper, settings.threshold),
        "the true-positive rate": (bounds.tail.lower, bounds.tail.upper, settings.tail),
    }
    over = " and ".join(name for name, (lower, _, limit) in checks.items() if lower > limit)
    unsure = " and ".join(name for name, (_, upper, limit) in checks.items() if upper > limit)
    verdict: Verdict
    if over:
        verdict, reason = "leaking", f"the lower bound on {over} is over the limit"
    elif unsure:
        verdict, reason = "inconclusive", f"the limit on {unsure} lies between the bounds"
    else:
        verdict, reason = "passed", "both upper bounds are under their limits"
    report = undecided(reason, settings).model_copy(
        update=dict(bounds) | {"verdict": verdict, "sealed": sealed, "prior": prior}
    )
    if (
        verdict == "inconclusive"
        and settings.statistic == "max"
        and bounds.upper > settings.threshold
    ):
        report.reason = (
            "samples can show the largest leakage to be over its limit, but never under it: to "
            "release a model, judge the mean, and let audit.tail limit the most exposed"
        )
    elif verdict == "inconclusive" and not report.calls_for_retraining:
        # The bounds are then all noise, which falls with the square root of the sample size.
        excess = max(
            bounds.upper / settings.threshold, (bounds.tail.upper - TAIL) / (settings.tail - TAIL)
        )
        report.needed = max(
            needed(prior, settings), _rounded_up(1.2 * sealed * min(excess, 2) ** 2)
        )
        report.reason = (
            f"leakage is within chance, but showing it to be under the limits takes about "
            f"{report.needed} samples, not {sealed}"
        )
    return report


def needed(prior: float, settings: AuditSettings) -> int:
    """About how many sealed samples let a model that does not leak pass."""
    balance = max(prior * (1 - prior), 0.01)
    errors = float(ndtri(per_audit_confidence(settings))) + _LUCK
    for_mean = balance * (errors / settings.threshold) ** 2
    for_tail = 2 * TAIL / balance * (errors / (settings.tail - TAIL)) ** 2
    return _rounded_up(max(for_mean, for_tail, MIN_PER_SIDE / balance))


def undecided(reason: str, settings: AuditSettings) -> AuditReport:
    return AuditReport(
        verdict="inconclusive",
        reason=reason,
        statistic=settings.statistic,
        threshold=settings.threshold,
        tail_limit=settings.tail,
    )


def _rounded_up(count: float) -> int:
    return 100 * math.ceil(count / 100)

"""From the sealed samples' scores to a verdict."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsieve.common.scores import Floats
from fedsieve.common.settings import AuditSettings, Statistic
from fedsieve.server.audit.calibration import Bins
from fedsieve.server.audit.leakage import Gauge, without_holders

Verdict = Literal["passed", "leaking", "inconclusive"]

MIN_PER_SIDE = 20


class Bounds(BaseModel):
    leakage: float
    lower: float
    upper: float
    chance: float


class AuditReport(BaseModel):
    verdict: Verdict
    reason: str
    statistic: Statistic
    threshold: float
    prior: float | None = None
    prior_source: Literal["counted", "estimated"] = "counted"
    leakage: float | None = None
    lower: float | None = None
    upper: float | None = None
    chance: float | None = None
    sealed: int = 0
    """How many samples the verdict rests on."""
    statistics: dict[str, float] = {}
    """Of |P − α| over the sealed samples, each with its out-of-fold posterior."""
    remaining_leakage: float | None = None
    """Of members that were not withdrawn, against samples that never were members."""
    holders_left_out: list[str] = []
    target_statistics: dict[str, float] = {}

    @property
    def calls_for_retraining(self) -> bool:
        return self.verdict != "passed" and (self.leakage or 0) > (self.chance or 0)


def per_audit_confidence(settings: AuditSettings) -> float:
    """Each cycle is another chance to pass by luck, so the risk is shared out among them."""
    return 1 - (1 - settings.confidence) / settings.cycles


def bound_leakage(
    members: Floats,
    holders: NDArray[np.int64],
    others: Floats,
    *,
    faulty: int,
    prior: float,
    settings: AuditSettings,
    rng: np.random.Generator,
) -> Bounds | None:
    """Bounds that no `faulty` holders can move in their favour. None if the samples are too few."""
    groups = [members[holders == holder] for holder in np.unique(holders)]
    fewest = sum(sorted(map(len, groups))[: max(0, len(groups) - faulty)])
    if min(fewest, len(others)) < MIN_PER_SIDE:
        return None
    bins = Bins.of(np.concatenate([members, others]))
    by_holder, outside = np.stack([bins.counts(group) for group in groups]), bins.counts(others)
    gauge, confidence = Gauge(prior, settings.statistic, rng), per_audit_confidence(settings)
    inside = by_holder.sum(axis=0)
    leakage = gauge.measure(inside, outside)
    worst = without_holders(by_holder, outside, faulty, leakiest=False)
    best = without_holders(by_holder, outside, faulty, leakiest=True)
    return Bounds(
        leakage=leakage,
        lower=min(leakage, gauge.lower(best, outside, confidence)),
        upper=max(leakage, gauge.upper(worst, outside, confidence)),
        chance=gauge.chance(inside, outside, settings.confidence),
    )


def judge(bounds: Bounds, sealed: int, settings: AuditSettings) -> AuditReport:
    verdict: Verdict
    if bounds.upper < settings.threshold:
        verdict, reason = "passed", "the upper bound on leakage is under the threshold"
    elif bounds.lower > settings.threshold:
        verdict, reason = "leaking", "the lower bound on leakage is over the threshold"
    else:
        verdict, reason = "inconclusive", "the threshold lies between the bounds on leakage"
        if bounds.leakage <= bounds.chance:
            # The bound is then all noise, which falls with the square root of the sample size.
            needed = math.ceil(1.5 * sealed * (bounds.upper / settings.threshold) ** 2 / 100) * 100
            reason = (
                f"leakage is within chance, but showing it to be under the threshold takes "
                f"about {needed} sealed samples, not {sealed}"
            )
    return AuditReport(
        verdict=verdict,
        reason=reason,
        statistic=settings.statistic,
        threshold=settings.threshold,
        sealed=sealed,
        **bounds.model_dump(),
    )


def undecided(reason: str, settings: AuditSettings) -> AuditReport:
    return AuditReport(
        verdict="inconclusive",
        reason=reason,
        statistic=settings.statistic,
        threshold=settings.threshold,
    )

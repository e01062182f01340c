"""Chooses how the clients' own data is measured: by holdouts, or by folds where it is little."""

from collections.abc import Sequence

import numpy as np

from fedsieve.common.protocol.notes import ClientCounts, Origin, Plan
from fedsieve.common.robust import certain_size, robust_total
from fedsieve.common.settings import ServerSettings
from fedsieve.server.audit import Shadow
from fedsieve.server.audit.clients import PRIOR
from fedsieve.server.audit.verdict import needed
from fedsieve.server.run.records import Progress, Remedy

_FOLDS, _REPEATS = 4, 2
# A holdout's score rests on the references that did not see it, and halves leave more of those.
_REFERENCE_FOLDS, _REFERENCE_REPEATS = 2, 4
# Setting f clients aside needs each one's figures to mean something.
_USUAL_HOLDOUT = 100


def make_plan(
    settings: ServerSettings, counts: Sequence[ClientCounts], shadow: Shadow, origin: Origin | None
) -> Plan:
    audit, units = settings.audit, [told.units or told.samples for told in counts]
    # Where the shadow set overlaps the clients' data, a holdout would take members out of it.
    plan = Plan(
        is_audited=audit.enabled,
        holdout=audit.holdout if audit.membership == "planted" else 0,
        origin=origin,
    )
    suffice, enough = holdouts_suffice(settings, units, plan), needed(PRIOR, audit)
    if not audit.enabled:
        return plan if suffice else plan.model_copy(update={"holdout": plan.holdout / 2})
    if not audit.folds or 2 * sum(told.joins_folds for told in counts) <= len(counts):
        return plan
    if not suffice and not origin:  # fold models from its weights would have seen every fold
        repeats = _REPEATS * (2 if _surely(units, settings.faulty) < enough else 1)
        return plan.model_copy(
            update={"folds": _FOLDS, "repeats": repeats, "cross_validates": True}
        )
    if len(shadow.sealed) < enough:
        return plan.model_copy(update={"folds": _REFERENCE_FOLDS, "repeats": _REFERENCE_REPEATS})
    return plan


def note_sizes(settings: ServerSettings, progress: Progress, shadow: Shadow) -> None:
    """As they will be once each client has put its holdout aside, and has its planted samples."""
    plan, told = progress.plan or Plan(), [progress.counts[name] for name in progress.holders]
    if settings.audit.membership == "planted" and shadow.member is not None:
        progress.planted_each = shadow.count_of(shadow.member) // len(told)
    units = [c.units or c.samples for c in told]
    kept = [1 - plan.share_held_out(count) * (not plan.cross_validates) for count in units]
    sizes = np.multiply(kept, [c.samples for c in told]) + progress.planted_each
    progress.units = robust_total(units, settings.faulty)
    progress.samples = robust_total(sizes, settings.faulty)
    progress.usual_size = round(certain_size(sizes, settings.faulty))


def for_remedy(plan: Plan, remedy: Remedy) -> Plan:
    """More repeats narrow the bounds, so that less noise passes. Linear ones cost little."""
    if remedy.is_linear and plan.cross_validates and plan.repeats > _REPEATS:
        return plan.model_copy(update={"repeats": 2 * plan.repeats})
    return plan


def holdouts_suffice(settings: ServerSettings, units: Sequence[int], plan: Plan) -> bool:
    holdouts = [count * plan.share_held_out(count) for count in units]
    is_enough = _surely(holdouts, settings.faulty) >= needed(PRIOR, settings.audit) / 2
    return is_enough and bool(np.median(holdouts) >= _USUAL_HOLDOUT)


def _surely(counts: Sequence[float], faulty: int) -> float:
    """The sum without the largest, which may be false."""
    return sum(sorted(counts)[: max(1, len(counts) - faulty)])

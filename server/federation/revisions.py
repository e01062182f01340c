"""Changes of membership: what the server asks of the clients before a cycle."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import RecordDict
from numpy.typing import NDArray

from fedsieve.common.protocol.messages import Revision, pack
from fedsieve.common.scores import Floats, Mask
from fedsieve.common.settings import AuditSettings
from fedsieve.common.storage.files import Arrays, prefixed
from fedsieve.server.audit.shadow import NOBODY, Shadow
from fedsieve.server.audit.verdict import AuditReport

_MIN_SHARE = 0.03


@dataclass(frozen=True)
class Change:
    """One revision for all clients. Its arrays are what a run stores of it."""

    note: Revision
    arrays: Arrays

    @classmethod
    def planting(cls, run: str, shadow: Shadow) -> "Change":
        nothing = np.zeros_like(shadow.sealed)
        return cls(Revision(run=run, number=0), {"holder": shadow.holder, "withdraw": nothing})

    @classmethod
    def after_audit(
        cls, note: Revision, *, admit: Mask, withdraw: Mask, holders: Sequence[int], scoring: Arrays
    ) -> "Change":
        holder = np.full(len(admit), NOBODY)
        holder[admit] = np.resize(holders, admit.sum())
        return cls(note, {"holder": holder, "withdraw": withdraw} | scoring)

    @property
    def admitted(self) -> Mask:
        return np.asarray(self.arrays["holder"] != NOBODY)

    @property
    def withdrawn(self) -> Mask:
        return self.arrays["withdraw"]

    def content_for(
        self, holder: int | None, held_by: NDArray[np.int64], shadow: Shadow
    ) -> RecordDict:
        """A client is sent only the shadow samples that it is to hold, and hears only of those."""
        admit = shadow.samples_of(self.admitted & (self.arrays["holder"] == holder))
        arrays = {name: array for name, array in self.arrays.items() if "/" in name}
        held = held_by == holder
        arrays |= prefixed("admit", admit.arrays())
        arrays["withdraw"] = shadow.keys[self.withdrawn & held]
        # Where members were not planted, any client may hold them. Only one who knows a whole
        # record can recognise its hash.
        arrays["withdraw-records"] = shadow.samples_of(
            self.withdrawn & (held_by == NOBODY)
        ).contents
        if "seen" in self.arrays:
            arrays |= {"seen/keys": shadow.keys[held], "seen/by": self.arrays["seen"][:, held]}
        return pack(self.note, arrays)


def share_to_withdraw(report: AuditReport, settings: AuditSettings) -> float:
    """By default, as many members as the attack gives away: fewer could not hide them all."""
    if settings.withdraw == "exposed":
        return max(report.exposed or 0, _MIN_SHARE)
    return settings.withdraw


def revise_open_samples(
    shadow: Shadow,
    posteriors: Floats,
    report: AuditReport,
    earlier: Sequence[Change],
    settings: AuditSettings,
) -> tuple[Mask, Mask]:
    """Which offending shadow samples to admit and to withdraw. Sealed ones are never touched.

    A sample changes sides once at most, and no more are admitted than withdrawn.
    """
    prior = report.prior
    assert prior is not None
    leakage = np.abs(posteriors - prior)
    offending = ~shadow.sealed & (leakage > settings.threshold)
    for change in earlier:
        if change.note.number:
            offending &= ~(change.admitted | change.withdrawn)
    member = posteriors > prior if shadow.member is None else shadow.member

    def worst(candidates: Mask, count: int) -> Mask:
        chosen = np.zeros(len(leakage), dtype=bool)
        chosen[np.argsort(np.where(candidates, -leakage, 1), kind="stable")[:count]] = True
        return chosen & candidates

    # An offender is a sample whose posterior gives its true membership away.
    quota = int(np.ceil(share_to_withdraw(report, settings) * (member & ~shadow.sealed).sum()))
    withdraw = worst(offending & member & (posteriors > prior), quota)
    admit = worst(offending & ~member & (posteriors < prior), settings.admit * int(withdraw.sum()))
    return admit, withdraw

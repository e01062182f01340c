"""Changes of membership: what the server asks of the clients before a cycle."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import RecordDict
from torch import nn

from fedsieve.common.files import Arrays, prefixed
from fedsieve.common.messages import Revision, pack
from fedsieve.common.scores import Floats, Mask
from fedsieve.common.settings import AuditSettings
from fedsieve.common.weights import FlatModel
from fedsieve.server.audit.shadow import NOBODY, Shadow


@dataclass(frozen=True)
class Change:
    """One revision for all clients. Its arrays are what a run stores of it."""

    note: Revision
    arrays: Arrays

    @classmethod
    def planting(cls, run: str, shadow: Shadow) -> "Change":
        nothing = np.zeros(len(shadow.samples), dtype=bool)
        return cls(Revision(run=run, number=0), {"holder": shadow.holder, "withdraw": nothing})

    @classmethod
    def after_audit(
        cls,
        note: Revision,
        *,
        admit: Mask,
        withdraw: Mask,
        holders: Sequence[int],
        trained: nn.Module,
        references: Sequence[nn.Module],
    ) -> "Change":
        holder = np.full(len(admit), NOBODY)
        holder[admit] = np.resize(holders, admit.sum())
        arrays = {"holder": holder, "withdraw": withdraw}
        arrays |= prefixed("trained", FlatModel(trained).export())
        for index, model in enumerate(references):
            arrays |= prefixed(f"reference-{index}", FlatModel(model).export())
        return cls(note, arrays)

    @property
    def admitted(self) -> Mask:
        return np.asarray(self.arrays["holder"] != NOBODY)

    @property
    def withdrawn(self) -> Mask:
        return self.arrays["withdraw"]

    def content_for(self, holder: int | None, shadow: Shadow) -> RecordDict:
        """A client is sent only the shadow samples that it is to hold."""
        admit = shadow.samples[self.admitted & (self.arrays["holder"] == holder)]
        weights = {name: array for name, array in self.arrays.items() if "/" in name}
        withdraw = {"withdraw": shadow.samples.ids[self.withdrawn]}
        return pack(self.note, prefixed("admit", admit.arrays()) | withdraw | weights)


def revise_open_samples(
    shadow: Shadow,
    posteriors: Floats,
    prior: float,
    earlier: Sequence[Change],
    settings: AuditSettings,
) -> tuple[Mask, Mask]:
    """Which offending shadow samples to admit and to withdraw. Sealed ones are never touched.

    A sample changes sides once at most, and no more are admitted than withdrawn.
    """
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
    quota = int(np.ceil(settings.withdraw * (member & ~shadow.sealed).sum()))
    withdraw = worst(offending & member & (posteriors > prior), quota)
    admit = worst(offending & ~member & (posteriors < prior), settings.admit * int(withdraw.sum()))
    return admit, withdraw

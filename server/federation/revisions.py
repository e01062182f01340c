"""Changes of membership: what the server asks of the clients before a cycle."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import RecordDict
from numpy.typing import NDArray

from fedsieve.common.protocol.messages import pack
from fedsieve.common.protocol.notes import Revision
from fedsieve.common.scores import Floats, Mask
from fedsieve.common.settings import AuditSettings, Treatment
from fedsieve.common.storage.files import (
    Arrays,
    encode_stored,
    prefixed,
    read_stored,
    write_atomically,
)
from fedsieve.server.audit.shadow import NOBODY, Shadow
from fedsieve.server.audit.verdict import AuditReport

_MIN_SHARE = 0.03


class _Note(Revision):
    """As it is stored: for every client but those who get their own."""

    share_at: list[str] = []
    """Who is to withdraw. By default, everyone."""
    treatments: dict[str, Treatment] = {}


@dataclass(frozen=True)
class Change:
    """One revision for all clients. Its arrays are what a run stores of it."""

    note: _Note
    arrays: Arrays

    @property
    def admitted(self) -> Mask:
        return np.asarray(self.arrays["holder"] != NOBODY)

    @property
    def withdrawn(self) -> Mask:
        return self.arrays["withdraw"]


class Membership:
    """The planting and every revision since, and what each client is told of them."""

    def __init__(self, shadow: Shadow, holders: list[str], folder: Path) -> None:
        self.shadow = shadow
        self.changes: list[Change] = []
        self._holders = holders
        self._folder = folder

    def plant(self, note: Revision, later: int) -> None:
        """And read back the `later` revisions that the run has stored."""
        arrays: Arrays = {
            "holder": self.shadow.holder,
            "withdraw": np.zeros_like(self.shadow.sealed),
        }
        self.changes = [Change(_Note(**dict(note)), arrays)]
        self.changes += [Change(*read_stored(self._path(n + 1), _Note)) for n in range(later)]

    def revise(
        self,
        note: Revision,
        scoring: Arrays,
        *,
        share_at: list[str],
        treatments: dict[str, Treatment],
        moves: tuple[Mask, Mask] | None,
        unheard: Collection[str],
    ) -> Change:
        """`moves` are the shadow samples to admit and to withdraw."""
        admit, withdraw = moves or (np.zeros_like(self.shadow.sealed),) * 2
        heard = [index for index, name in enumerate(self._holders) if name not in unheard]
        holder = np.full(len(admit), NOBODY)
        holder[admit] = np.resize(heard, admit.sum())
        stored = _Note(**dict(note), share_at=share_at, treatments=treatments)
        change = Change(stored, {"holder": holder, "withdraw": withdraw} | scoring)
        write_atomically(self._path(note.number), encode_stored(stored, change.arrays), mode=0o600)
        self.changes.append(change)
        return change

    def content_for(self, number: int, name: str) -> RecordDict:
        """A client is sent only the shadow samples that it is to hold, and only its own orders."""
        change, shadow = self.changes[number], self.shadow
        note, held_by = change.note, self._held_by()
        own = {"treatment": note.treatments.get(name, note.treatment)}
        told = Revision(**{key: getattr(note, key) for key in Revision.model_fields} | own)
        if note.share_at and name not in note.share_at:
            told.share = told.references = 0
        if (origin := note.plan.origin) and origin.clients:
            origin = origin.model_copy(update={"clients": [name] if name in origin.clients else []})
            told.plan = note.plan.model_copy(update={"origin": origin})
        arrays = self.scoring_for(change.arrays, name) if told.references else {}
        admit = shadow.samples_of(change.admitted & (change.arrays["holder"] == self._place(name)))
        arrays |= prefixed("admit", admit.arrays())
        arrays["withdraw"] = shadow.keys[change.withdrawn & (held_by == self._place(name))]
        # Where members were not planted, any client may hold them. Only one who knows a whole
        # record can recognise its hash.
        arrays["withdraw-records"] = shadow.samples_of(
            change.withdrawn & (held_by == NOBODY)
        ).contents
        return pack(told, arrays)

    def scoring_for(self, scoring: Arrays, name: str) -> Arrays:
        """The models, and which of them saw the samples that are planted at this client."""
        arrays = {key: array for key, array in scoring.items() if "/" in key}
        if "seen" in scoring:
            held = self._held_by() == self._place(name)
            arrays |= {"seen/keys": self.shadow.keys[held], "seen/by": scoring["seen"][:, held]}
        return arrays

    def _held_by(self) -> NDArray[np.int64]:
        return np.asarray(np.max([change.arrays["holder"] for change in self.changes], axis=0))

    def _place(self, name: str) -> int | None:
        return self._holders.index(name) if name in self._holders else None

    def _path(self, number: int) -> Path:
        return self._folder / f"revision-{number}.safetensors"


def share_to_withdraw(report: AuditReport, settings: AuditSettings) -> float:
    """By default, as many members as the attack gives away: fewer could not hide them all."""
    if settings.withdraw != "exposed":
        return settings.withdraw
    if report.tail and (report.upper or 0) <= settings.threshold:  # only a few stand out
        return max(report.tail.value, _MIN_SHARE)
    return max(report.exposed or 0, _MIN_SHARE)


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

"""Which samples a client trains on. Once withdrawn from a run, a sample never returns to it."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedsieve.client.split import units_and_repeats
from fedsieve.common.data import Samples
from fedsieve.common.data.samples import Ids
from fedsieve.common.errors import InputError
from fedsieve.common.protocol.notes import ClientCounts, Origin, Plan, Revision
from fedsieve.common.scores import Mask
from fedsieve.common.settings import Treatment
from fedsieve.common.storage.files import (
    Arrays,
    encode_stored,
    prefixed,
    read_stored,
    under,
    write_atomically,
)


class _History(BaseModel):
    withdrawn: list[int] = []
    """How many of the client's own samples each revision withdrew."""
    plan: Plan = Plan()
    treatment: Treatment = Treatment()
    is_linear: bool = False


class Ledger:
    """`own` are the client's samples, less any that are new since its first withdrawal.

    A withdrawn row that is saved again, with a decimal fewer say, would come back as a new one.
    """

    def __init__(self, path: Path, in_file: Samples) -> None:
        self.planted = in_file[:0]
        self.withdrawn: Ids = np.empty(0, dtype=np.int64)
        self.holdout: Ids = np.empty(0, dtype=np.int64)
        """The units that it never trains on."""
        self._known: Ids | None = None
        self._path = path
        self._history = _History()
        self._stamp = self._stamp_on_disk()
        if path.exists():
            self._take(*read_stored(path, _History))
            if self._known is None and any(self._history.withdrawn):
                self._adopt(in_file)
        self.is_known = np.isin(in_file.ids, in_file.ids if self._known is None else self._known)
        """For each sample in the file."""
        self.own = in_file if self.is_known.all() else in_file[self.is_known]
        self.units, self._is_repeat = units_and_repeats(self.own)

    @property
    def revisions(self) -> int:
        return len(self._history.withdrawn)

    @property
    def treatment(self) -> Treatment:
        return self._history.treatment

    @property
    def is_linear(self) -> bool:
        return self._history.is_linear

    @property
    def origin(self) -> Origin | None:
        return self._history.plan.origin

    @property
    def is_held_out(self) -> Mask:
        return np.isin(self.units, self.holdout)

    @property
    def is_spared(self) -> Mask:
        """Under an audit, a repeated sample is trained on once: models memorise repeats."""
        return self.is_held_out | (self._is_repeat & self._history.plan.is_audited)

    def members(self) -> Samples:
        """Its own samples that the run began to train on."""
        return self.own[~self.is_spared]

    def held(self) -> Samples:
        return self.own + self.planted

    def held_units(self) -> Ids:
        return np.append(self.units, self.planted.keys)

    def is_trained(self) -> Mask:
        """For each sample that is held."""
        is_withdrawn = np.isin(np.append(self.own.keys, self.planted.keys), self.withdrawn)
        return ~is_withdrawn & ~np.pad(self.is_spared, (0, len(self.planted)))

    def training_set(self) -> Samples:
        return self.held()[self.is_trained()]

    def record(
        self,
        admit: Samples,
        withdraw: Ids,
        note: Revision | None = None,
        holdout: Ids | None = None,
    ) -> None:
        """Apply the next revision. It is on disk before it takes effect."""
        count = int(np.isin(self.own.keys, withdraw).sum())
        history = _History(
            withdrawn=[*self._history.withdrawn, count],
            plan=note.plan if note and not self.revisions else self._history.plan,
            treatment=note.treatment if note else self.treatment,
            is_linear=note.is_linear if note else self.is_linear,
        )
        arrays = prefixed("planted", (self.planted + admit).arrays())
        arrays["withdrawn"] = np.union1d(self.withdrawn, withdraw)
        arrays["holdout"] = self.holdout if holdout is None else holdout
        if count or self._known is not None:
            arrays["known"] = self.own.ids if self._known is None else self._known
        self._store(history, arrays)

    def _adopt(self, in_file: Samples) -> None:
        """Formats 1 and 2 kept no list of known rows. The file serves, if it shows no change."""
        found = int(np.isin(in_file.keys, self.withdrawn).sum())
        if found < (count := sum(self._history.withdrawn)):
            raise InputError(
                f"the data has changed: {self._path} withdrew {count} samples, but can find only "
                f"{found} of them. Restore the file that this run began with."
            )
        self._store(self._history, read_stored(self._path, _History)[1] | {"known": in_file.ids})

    def _store(self, history: _History, arrays: Arrays) -> None:
        write_atomically(self._path, encode_stored(history, arrays), mode=0o600)
        self._take(history, arrays)
        self._stamp = self._stamp_on_disk()

    def _take(self, history: _History, arrays: Arrays) -> None:
        self._history, self._known = history, arrays.get("known")
        self.planted = Samples.from_arrays(under("planted", arrays))
        self.withdrawn, self.holdout = arrays["withdrawn"], arrays.get("holdout", self.holdout)

    def is_current(self) -> bool:
        """False if another process has revised it: a simulation moves nodes between workers."""
        return self._stamp == self._stamp_on_disk()

    def _stamp_on_disk(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_mtime_ns, status.st_size

    def counts(self) -> ClientCounts:
        return ClientCounts(
            samples=len(self.is_known),
            unknown=len(self.is_known) - len(self.own),
            units=len(np.unique(self.units)),
            spared=int(self.is_spared.sum()),
            withdrawn=self._history.withdrawn,
            withdrawn_shadow=np.intersect1d(self.planted.keys, self.withdrawn).tolist(),
        )

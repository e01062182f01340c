"""Which samples a client trains on. Once withdrawn from a run, a sample never returns to it."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedsieve.common.data import Samples
from fedsieve.common.data.samples import Ids
from fedsieve.common.errors import InputError
from fedsieve.common.protocol.messages import ClientCounts
from fedsieve.common.storage.files import (
    encode_stored,
    prefixed,
    read_stored,
    under,
    write_atomically,
)


class _History(BaseModel):
    withdrawn: list[int] = []
    """How many of the client's own samples each revision withdrew."""


class Ledger:
    """`own` are the client's samples, less any that are new since its first withdrawal.

    A withdrawn row that is saved again, with a decimal fewer say, would come back as a new one.
    """

    def __init__(self, path: Path, in_file: Samples) -> None:
        self.planted = in_file[:0]
        self.withdrawn: Ids = np.empty(0, dtype=np.int64)
        self._known: Ids | None = None
        self._path = path
        self._history = _History()
        self._stamp = self._stamp_on_disk()
        if path.exists():
            self._history, arrays = read_stored(path, _History)
            self.planted, self.withdrawn = (
                Samples.from_arrays(under("planted", arrays)),
                arrays["withdrawn"],
            )
            self._known = arrays.get("known")
            if self._known is None and any(self._history.withdrawn):
                self._adopt(in_file)
        self.is_known = np.isin(in_file.ids, in_file.ids if self._known is None else self._known)
        """For each sample in the file."""
        self.own = in_file if self.is_known.all() else in_file[self.is_known]

    @property
    def revisions(self) -> int:
        return len(self._history.withdrawn)

    def held(self) -> Samples:
        return self.own + self.planted

    def training_set(self) -> Samples:
        held = self.held()
        return held[~np.isin(held.keys, self.withdrawn)]

    def record(self, admit: Samples, withdraw: Ids) -> None:
        """Apply the next revision. It is on disk before it takes effect."""
        planted, withdrawn = self.planted + admit, np.union1d(self.withdrawn, withdraw)
        count = int(np.isin(self.own.keys, withdraw).sum())
        history = _History(withdrawn=[*self._history.withdrawn, count])
        known = self.own.ids if self._known is None and count else self._known
        self._store(history, planted, withdrawn, known)

    def _adopt(self, in_file: Samples) -> None:
        """Formats 1 and 2 kept no list of known rows. The file serves, if it shows no change."""
        found = int(np.isin(in_file.keys, self.withdrawn).sum())
        if found < (count := sum(self._history.withdrawn)):
            raise InputError(
                f"the data has changed: {self._path} withdrew {count} samples, but can find only "
                f"{found} of them. Restore the file that this run began with."
            )
        self._store(self._history, self.planted, self.withdrawn, in_file.ids)

    def _store(
        self, history: _History, planted: Samples, withdrawn: Ids, known: Ids | None
    ) -> None:
        arrays = prefixed("planted", planted.arrays()) | {"withdrawn": withdrawn}
        arrays |= {} if known is None else {"known": known}
        write_atomically(self._path, encode_stored(history, arrays), mode=0o600)
        self.planted, self.withdrawn, self._history, self._known = (
            planted,
            withdrawn,
            history,
            known,
        )
        self._stamp = self._stamp_on_disk()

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
            withdrawn=self._history.withdrawn,
            withdrawn_shadow=np.intersect1d(self.planted.keys, self.withdrawn).tolist(),
        )

"""Which samples a client trains on. Once withdrawn from a run, a sample never returns to it."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedsieve.common.data import Samples
from fedsieve.common.data.samples import Ids
from fedsieve.common.files import encode_stored, prefixed, read_stored, under, write_atomically
from fedsieve.common.messages import Standing


class _History(BaseModel):
    withdrawn: list[int] = []
    """How many of the client's own samples each revision withdrew."""


class Ledger:
    def __init__(self, path: Path, own: Samples) -> None:
        self.own = own
        self.planted = own[:0]
        self.withdrawn: Ids = np.empty(0, dtype=np.int64)
        self._path = path
        self._history = _History()
        self._stamp = self._stamp_on_disk()
        if path.exists():
            self._history, arrays = read_stored(path, _History)
            self.planted, self.withdrawn = Samples(**under("planted", arrays)), arrays["withdrawn"]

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
        arrays = prefixed("planted", planted.arrays()) | {"withdrawn": withdrawn}
        write_atomically(self._path, encode_stored(history, arrays), mode=0o600)
        self.planted, self.withdrawn, self._history = planted, withdrawn, history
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

    def standing(self) -> Standing:
        return Standing(
            samples=len(self.own),
            withdrawn=self._history.withdrawn,
            withdrawn_shadow=np.intersect1d(self.planted.keys, self.withdrawn).tolist(),
        )

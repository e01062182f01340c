"""What a client keeps of each cycle's model, and the table of samples that it writes from that."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from fedsieve.client.ledger import Ledger
from fedsieve.common.data import Dataset
from fedsieve.common.data.samples import Ids
from fedsieve.common.scores import Floats
from fedsieve.common.storage.files import encode_stored, read_stored, write_atomically
from fedsieve.common.storage.spreadsheet import write_csv
from fedsieve.common.task.quality import Quality

TABLE = "samples.csv"


class _Note(BaseModel):
    quality: Quality | None
    cross_validated: bool


@dataclass(frozen=True)
class Findings:
    quality: Quality | None
    """On samples that the model did not see."""
    cross_validated: bool
    ids: Ids
    posteriors: Floats

    @classmethod
    def read(cls, folder: Path, cycle: int) -> Self | None:
        if not (path := _path(folder, cycle)).exists():
            return None
        note, arrays = read_stored(path, _Note)
        return cls(note.quality, note.cross_validated, arrays["ids"], arrays["posteriors"])

    def write(self, folder: Path, cycle: int) -> None:
        note = _Note(quality=self.quality, cross_validated=self.cross_validated)
        content = encode_stored(note, {"ids": self.ids, "posteriors": self.posteriors})
        write_atomically(_path(folder, cycle), content, mode=0o600)

    def write_table(self, folder: Path, ledger: Ledger, places: list[list[object]]) -> None:
        """`places` is a header, and then what tells the owner which sample each row is."""
        status = np.select(
            [np.isin(ledger.own.keys, ledger.withdrawn), ledger.is_held_out],
            ["withdrawn", "holdout"],
            "member",
        )
        posterior = dict(zip(self.ids.tolist(), self.posteriors.tolist(), strict=True))
        scored = zip((posterior.get(i, "") for i in ledger.own.ids.tolist()), status, strict=True)
        found = [("posterior", "status")]
        found += [next(scored) if known else ("", "unknown") for known in ledger.is_known]
        rows = ([*place, *cells] for place, cells in zip(places, found, strict=True))
        write_csv(folder / TABLE, rows, mode=0o600)


def places_of(data: Dataset, user: str | None) -> list[list[object]]:
    head, places = data.places()
    columns = [[head, *places], *([[user, *data.column(user).texts()]] if user else [])]
    return [list(row) for row in zip(*columns, strict=True)]


def _path(folder: Path, cycle: int) -> Path:
    return folder / f"cycle-{cycle}.safetensors"

"""How much a model gives away of this client's samples. Only one share leaves the machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fedsieve.client.ledger import Ledger
from fedsieve.common.data import Dataset
from fedsieve.common.learner import Learner
from fedsieve.common.protocol.messages import CLIENT_SCORES, Revision
from fedsieve.common.scores import Floats, Mask, unseen
from fedsieve.common.storage.files import Arrays, under
from fedsieve.common.storage.spreadsheet import write_csv
from fedsieve.common.task.evaluation import errors_of

# A share of fewer would say too much of each.
_MIN_UNITS_TO_REPORT = 20


@dataclass(frozen=True)
class Exposure:
    """The arrays have an entry for each sample held. A user's records share theirs."""

    scores: Floats
    posteriors: Floats | None = None
    caught: Mask | None = None
    """By an attacker who allows 1% false positives."""

    @classmethod
    def measure(cls, ledger: Ledger, learner: Learner, note: Revision, arrays: Arrays) -> Self:
        held = ledger.held()
        if not note.references:
            return cls(np.zeros(len(held)))

        def errors(name: str) -> Floats:
            learner.flat.load(under(name, arrays))
            return errors_of(learner.task, learner.flat.model, held)

        trained = errors("trained")[None]
        references = np.stack([errors(f"reference-{i}") for i in range(note.references)])

        def scores(seen: Mask) -> Floats:
            found = CLIENT_SCORES[note.score](trained, references, unseen(seen))
            return held.units.mean(found)[held.units.index]

        # The references have seen some of the planted samples, and none of the client's own.
        seen, by = np.zeros(references.shape, dtype=bool), arrays.get("seen/by", np.zeros((0, 0)))
        for row, flags in zip(seen, by, strict=False):
            row[:] = np.isin(held.keys, arrays["seen/keys"][flags])
        if not (calibration := under("calibration", arrays)):
            return cls(scores(seen))
        # The calibration is for scores from as few references as a planted sample has.
        alike = np.where(seen.any(axis=0), seen, by[:, held.keys % len(by.T)]) if by.size else seen
        calibrated = scores(alike)
        posteriors = calibration["posteriors"][np.searchsorted(calibration["edges"], calibrated)]
        return cls(scores(seen), posteriors, calibrated > calibration["cut"])

    def found(self, ledger: Ledger) -> float | None:
        """The share of the client's own that are caught."""
        own = ledger.own.units.first
        if self.caught is None or len(own) < _MIN_UNITS_TO_REPORT:
            return None
        return round(float(self.caught[own].mean()), 3)

    def write_table(self, path: Path, ledger: Ledger, places: list[list[object]]) -> None:
        """`places` is a header, and then what tells the owner which sample each row is."""
        if self.posteriors is not None:
            status = np.where(np.isin(ledger.own.keys, ledger.withdrawn), "withdrawn", "member")
            scored = zip(self.posteriors.tolist(), status, strict=False)
            found = [("posterior", "status")]
            found += [next(scored) if known else ("", "unknown") for known in ledger.is_known]
            write_csv(path, ([*a, *b] for a, b in zip(places, found, strict=True)), mode=0o600)


def places_of(data: Dataset, user: str | None) -> list[list[object]]:
    head, places = data.places()
    columns = [[head, *places], *([[user, *data.column(user).texts()]] if user else [])]
    return [list(row) for row in zip(*columns, strict=True)]

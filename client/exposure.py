"""How much a model gives away of this client's samples. Only counts of ranks leave the machine."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import nn

from fedsieve.client.ledger import Ledger
from fedsieve.client.split import seen_by_folds
from fedsieve.common.data.samples import Units
from fedsieve.common.learner import Learner
from fedsieve.common.membership.calibration import posteriors
from fedsieve.common.membership.ranks import RankCounts
from fedsieve.common.protocol.notes import CLIENT_SCORES, Scoring
from fedsieve.common.scores import Floats, Mask, share_below, unseen
from fedsieve.common.seeds import generator
from fedsieve.common.storage.files import Arrays, under
from fedsieve.common.task.evaluation import errors_of

# Two standard errors of an AUC, with a single non-member.
_CLEARLY_BETTER = 0.6


def models_in(learner: Learner, note: Scoring, arrays: Arrays) -> Iterator[nn.Module]:
    """The trained model and then each reference, loaded in turn into the learner's own."""
    for name in ("trained", *(f"reference-{index}" for index in range(note.references))):
        learner.flat.load(under(name, arrays))
        yield learner.flat.model


def seen_by_references(ledger: Ledger, note: Scoring, arrays: Arrays, key: str) -> Mask:
    """For each reference and each sample held. A holdout is dealt to the folds like the rest."""
    units = ledger.held_units()
    if note.plan.folds:
        return seen_by_folds(units, key, range(note.references), note.plan.folds)
    # The server's references have seen some of the planted samples, and none of the client's own.
    seen = np.zeros((note.references, len(units)), dtype=bool)
    for row, flags in zip(seen, arrays.get("seen/by", ()), strict=False):
        row[:] = np.isin(units, arrays["seen/keys"][flags])
    return seen


@dataclass(frozen=True)
class Exposure:
    """Each model's errors on the samples that are held."""

    ledger: Ledger
    note: Scoring
    trained: Floats
    references: Floats
    seen: Mask

    @classmethod
    def measure(
        cls, ledger: Ledger, learner: Learner, note: Scoring, arrays: Arrays, seen: Mask
    ) -> Self:
        held = ledger.held()
        models = models_in(learner, note, arrays)
        errors = np.stack([errors_of(learner.task, model, held) for model in models])
        return cls(ledger, note, errors[:1], errors[1:], seen)

    def scores(self) -> Floats:
        """The trained model's, for each sample held. A user's records share theirs."""
        units = Units.of(self.ledger.held_units())
        return units.mean(self._against_unseen())[units.index]

    def evidence(self, *, cross_validated: bool) -> tuple[RankCounts | None, Floats]:
        """What the server is told, and for the owner, each own sample's posterior."""
        ledger = self.ledger
        units, own = Units.of(ledger.units), slice(len(ledger.own))

        def by_unit(rows: Floats) -> Floats:
            return np.stack([units.mean(row[own]) for row in np.atleast_2d(rows)])

        if cross_validated:
            member = self.seen[:, own][:, units.first]
            scores, plain = by_unit(self._of_fold_models()), by_unit(-self.references)
            targets = by_unit(self._score(self.trained, self.references))[0]
        else:
            member = ~ledger.is_held_out[units.first][None]
            scores, plain = by_unit(self._against_unseen()), by_unit(-self.trained)
            targets = scores[0]
        found = posteriors(targets, scores.ravel(), member.ravel(), 0.5)[units.index]
        if member.all() or not member.any():
            return None, found
        # References that are unlike the model can drown what its plain errors show.
        margin = _CLEARLY_BETTER / math.sqrt((~member).any(axis=0).sum())
        if _auc(plain, member) > max(_auc(scores, member), 0.5) + margin:
            scores = plain
        return RankCounts.of(scores, member, generator("ties")), found

    def _against_unseen(self) -> Floats:
        if not self.note.references:
            return np.asarray(-self.trained[0])
        return self._score(self.trained, self.references, unseen(self.seen))

    def _of_fold_models(self) -> Floats:
        """Each is scored against the other repeats, which know nothing of its own folds."""
        repeat = np.arange(self.note.references) // self.note.plan.folds
        return np.stack(
            [
                self._score(errors[None], self.references[repeat != own])
                for errors, own in zip(self.references, repeat, strict=True)
            ]
        )

    def _score(self, trained: Floats, references: Floats, use: Mask | bool = True) -> Floats:
        return CLIENT_SCORES[self.note.score](trained, references, use)


def _auc(scores: Floats, member: Mask) -> float:
    return float(share_below(scores[member], scores[~member]).mean())

"""A client's evidence: how many of its members, and of its other units, rank in each bin."""

from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, model_validator

from fedsieve.common.scores import Floats, Mask

EDGES = np.concatenate(
    [
        np.arange(0.05, 0.79, 0.05),
        np.arange(0.8, 0.939, 0.02),
        np.arange(0.94, 0.979, 0.005),
        np.arange(0.98, 0.999, 0.0025),
    ]
).round(4)
"""Between the bins, as shares of a client's scores. They are finest where members stand out."""

FEWEST_UNITS = 10
"""On each side. Figures about fewer would say too much of each, and stay with the client."""

# Where scores are compared with themselves, to see how much a unit's repeats add.
_CHECKED_LEVELS = (0.5, 0.8, 0.95)

_Counts = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**32)]],
    Field(min_length=len(EDGES) + 1, max_length=len(EDGES) + 1),
]


class RankCounts(BaseModel):
    """Ranks, unlike scores, mean the same at every client, and tell nothing of any sample."""

    members: _Counts
    others: _Counts

    @model_validator(mode="after")
    def _has_enough(self) -> Self:
        if min(sum(self.members), sum(self.others)) < FEWEST_UNITS:
            raise ValueError(f"it takes {FEWEST_UNITS} members and as many others")
        return self

    @classmethod
    def of(cls, scores: Floats, member: Mask, rng: np.random.Generator) -> Self | None:
        """Both have a row for each model, and a column for each unit. None if units are too few."""
        if min(member.any(axis=0).sum(), (~member).any(axis=0).sum()) < FEWEST_UNITS:
            return None
        order = np.lexsort((rng.random(scores.size), scores.ravel()))
        ranks = ((np.argsort(order) + rng.random(scores.size)) / scores.size).reshape(scores.shape)
        members, others = (_counts(ranks, side) for side in (member, ~member))
        return cls(members=members, others=others)


def scaled(counts: Floats, total: float) -> list[int]:
    """Whole numbers in the same proportions, which add up to `total`."""
    running = np.round(np.cumsum(counts) * total / counts.sum()).astype(int)
    return [int(count) for count in np.diff(running, prepend=0)]


def _counts(ranks: Floats, side: Mask) -> list[int]:
    """A unit that several models score counts only for as much as its scores are independent.

    That is the effective sample size of survey statistics, at its least over a few cuts.
    """
    repeats = side.sum(axis=0)
    total, worth = repeats.sum(), float(repeats.sum())
    for cut in np.quantile(ranks[side], _CHECKED_LEVELS) if repeats.max() > 1 else ():
        above = ((ranks > cut) & side).sum(axis=0)
        share = above.sum() / total
        variance = np.square(above - share * repeats).sum() / total**2
        worth = min(worth, share * (1 - share) / max(variance, 1e-12))
    counts = np.bincount(np.searchsorted(EDGES, ranks[side]), minlength=len(EDGES) + 1)
    return scaled(counts.astype(float), max(worth, float(np.count_nonzero(repeats))))

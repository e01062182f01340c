"""The shadow set, and who holds which part of it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data import Samples, Schema
from fedsieve.common.scores import Mask
from fedsieve.common.seeds import generator
from fedsieve.common.settings import AuditSettings

NOBODY = -1


@dataclass(frozen=True)
class Shadow:
    """`sealed`, `member` and `holder` have an entry for each unit: a sample, or a user."""

    samples: Samples
    rows: NDArray[np.int64]
    """Where each sample stands in the file that it came from."""
    sealed: Mask
    """Those whose membership the server's own scores never change."""
    member: Mask | None
    """Membership at the start, or None if it is unknown."""
    holder: NDArray[np.int64]
    """The number of the client at which it is planted, or NOBODY."""

    @classmethod
    def arrange(
        cls,
        samples: Samples,
        rows: NDArray[np.int64],
        given: Mask | None,
        settings: AuditSettings,
        seed: int,
    ) -> Self:
        rng, count = generator(seed, "shadow"), len(samples.units)
        sealed = _random_share(rng, count, settings.sealed)
        member = None if given is None else samples.units.mean(given) > 0
        if settings.membership == "planted":
            member = np.zeros(count, dtype=bool)
            for part in (sealed, ~sealed):
                member[part] = _random_share(rng, int(part.sum()), settings.plant)
        return cls(samples, rows, sealed, member, np.full(count, NOBODY))

    @classmethod
    def empty(cls, schema: Schema) -> Self:
        none = np.zeros(0, dtype=np.int64)
        return cls(schema.no_samples(), none, none > 0, none > 0, none)

    @property
    def keys(self) -> NDArray[np.int64]:
        return self.samples.keys[self.samples.units.first]

    @property
    def labels(self) -> NDArray[np.int64]:
        """A unit's class. A user's records may have several, so users all count as one."""
        if self.samples.users is not None or self.samples.y.dtype.kind == "f":
            return np.zeros(len(self.sealed), dtype=np.int64)
        return self.samples.y[self.samples.units.first]

    def samples_of(self, units: Mask) -> Samples:
        return self.samples[units[self.samples.units.index]]

    def count_of(self, units: Mask) -> int:
        """How many samples they have."""
        return int(units[self.samples.units.index].sum())

    def planted_at(self, holders: int, seed: int) -> Self:
        """Deal the members out, so that each holder gets as many sealed ones as the others."""
        assert self.member is not None
        members = generator(seed, "holders").permutation(np.flatnonzero(self.member))
        holder = self.holder.copy()
        dealt = members[np.argsort(self.sealed[members], kind="stable")]
        holder[dealt] = np.arange(len(dealt)) % holders
        return replace(self, holder=holder)


def _random_share(rng: np.random.Generator, count: int, share: float) -> Mask:
    return rng.permutation(count) < round(share * count)

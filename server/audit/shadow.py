"""The shadow set, and who holds which part of it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data import Samples
from fedsieve.common.scores import Mask
from fedsieve.common.seeds import generator
from fedsieve.common.settings import AuditSettings

NOBODY = -1


@dataclass(frozen=True)
class Shadow:
    samples: Samples
    rows: NDArray[np.int64]
    """Where each sample stands in the file that it came from."""
    sealed: Mask
    """Samples whose membership the server's own scores never change."""
    member: Mask | None
    """Membership at the start, or None if it is unknown."""
    holder: NDArray[np.int64]
    """The number of the client at which a sample is planted, or NOBODY."""

    @classmethod
    def arrange(
        cls,
        samples: Samples,
        rows: NDArray[np.int64],
        given: Mask | None,
        settings: AuditSettings,
        seed: int,
    ) -> Self:
        rng = generator(seed, "shadow")
        sealed = _random_share(rng, len(samples), settings.sealed)
        member = given
        if settings.membership == "planted":
            member = np.zeros(len(samples), dtype=bool)
            for part in (sealed, ~sealed):
                member[part] = _random_share(rng, int(part.sum()), settings.plant)
        return cls(samples, rows, sealed, member, np.full(len(samples), NOBODY))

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

"""What a verdict rests on, whatever its source."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.membership.calibration import Bins
from fedsieve.common.scores import Floats


@dataclass(frozen=True)
class Evidence:
    """Membership scores of units that were trained on, and of units that were not."""

    members: Floats
    others: Floats
    holders: NDArray[np.int64]
    """Who trained on each member. A hostile holder can sway only its own."""

    @classmethod
    def of_one_holder(cls, members: Floats, others: Floats) -> Self:
        return cls(members, others, np.zeros(len(members), dtype=np.int64))

    def fewest(self, faulty: int) -> int:
        """How many units the smaller side has, without the `faulty` largest holders."""
        sizes = np.sort(np.unique(self.holders, return_counts=True)[1])
        return min(int(sizes[: max(0, len(sizes) - faulty)].sum()), len(self.others))

    def counts(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """In shared score bins: a row of the members' for each holder, and the others'."""
        bins = Bins.of(np.concatenate([self.members, self.others]))
        held = (self.members[self.holders == holder] for holder in np.unique(self.holders))
        return np.stack(list(map(bins.counts, held))), bins.counts(self.others)


def pools(holders: int, faulty: int) -> tuple[slice, list[slice]]:
    """Whom a lower bound rests on, and whom an upper bound may, in order from the least leaky.

    Liars may hide a leak, so every upper bound is without the least leaky. They may also feign
    one, so it is enough that it holds without the leakiest too.
    """
    middle = [slice(faulty, holders - faulty)] if 0 < 2 * faulty < holders else []
    return slice(holders - faulty), [slice(faulty, None), *middle]

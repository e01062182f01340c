"""What a rule takes and returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedsieve.common.protocol.weights import blank
from fedsieve.common.scores import Floats, Mask

OUTLIER = "outlier"
BY_RANK = "left out by rank"
NOT_FINITE = "not finite"

# A suspect is called an outlier at this many times the trusted gradients' median deviation.
_OUTLIER_FACTOR = 2.5


@dataclass(frozen=True)
class History:
    """What a rule carries between rounds. The Strategy keeps it, so that the rule stays pure.

    A rule that has an attribute `history_columns` is passed one as `history`, and returns the next.

    >>> from fedsieve.server import Sieve
    >>> history = History(np.zeros((3, Sieve.history_columns)))
    >>> for _ in range(2):
    ...     history = Sieve()(torch.ones(3, 5), history=history).history
    """

    clients: Floats
    """A row for each gradient, all zeros for a client that is new."""
    shared: Tensor | None = None


@dataclass(frozen=True)
class Selection:
    """What a rule makes of one round's n gradients.

    >>> from fedsieve.server import Rank
    >>> selection = Rank(keep=2)(torch.tensor([[0.0], [1], [80]]))
    >>> selection.mean, selection.reasons
    (tensor([0.5000]), {2: 'left out by rank'})
    """

    mean: Tensor
    """The second mean, (d,). Zero if no gradient is trusted."""
    trusted: Tensor
    """Booleans, (n,)."""
    deviations: Tensor
    """Each gradient's distance from the mean that the rule measures by, (n,)."""
    reasons: dict[int, str] = field(default_factory=dict)
    """Why each suspect row was left out."""
    trust: dict[int, float] = field(default_factory=dict)
    """The weight of each trusted row that counts for less than 1."""
    history: History | None = None
    """For the next round."""
    scales: Floats | float = 1.0
    """The factor by which each row was shortened, and weighted for its size."""


class Rule(ABC):
    """A pure function from a round's gradients to a `Selection`, and what the Strategy asks of it.

    A plain function serves as a rule too, with these defaults or attributes of the same names.

    >>> class Everyone(Rule):
    ...     def __call__(self, gradients, *, anchor=None):
    ...         trusted = torch.ones(len(gradients), dtype=torch.bool)
    ...         return Selection(gradients.mean(dim=0), trusted, gradients.norm(dim=1))
    >>> Everyone()(torch.eye(2)).mean
    tensor([0.5000, 0.5000])
    """

    history_columns: int | None = None
    """With a number, it is passed a `History` as `history`, with so many for each client."""
    uses_classes = False
    """Whether it is passed the anchor's gradient for each class, as `classes`, and no `anchor`."""
    uses_sizes = False
    """Whether it is passed `sizes`, the clients' claimed sample counts, where a run has them."""

    @abstractmethod
    def __call__(self, gradients: Tensor, *, anchor: Tensor | None = None) -> Selection:
        """`gradients` is (n, d), and `anchor` the server's own, (d,)."""

    def tolerated(self, clients: int) -> int:
        """f, in a federation of this size. A round then needs 2f + 1 replies."""
        return 0

    def for_round(self, valid: int, asked: int, clients: int) -> Self:
        """The rule for `valid` gradients, where a full round has `asked` of the `clients`."""
        return self


class FunctionRule(Rule):
    def __init__(self, function: Callable[..., Selection]) -> None:
        self._function = function
        self.history_columns = getattr(function, "history_columns", None)
        self.uses_classes = getattr(function, "uses_classes", False)
        self.uses_sizes = getattr(function, "uses_sizes", False)

    def __call__(self, gradients: Tensor, **given: Any) -> Selection:
        return self._function(gradients, **given)

    def __repr__(self) -> str:
        return repr(self._function)


def check_input(gradients: Tensor, anchor: Tensor | None) -> None:
    if gradients.ndim != 2 or not gradients.numel() or not gradients.is_floating_point():
        raise ValueError(
            f"expected an (n, d) floating-point tensor, got {gradients.dtype} "
            f"{tuple(gradients.shape)}"
        )
    if anchor is not None and anchor.shape != gradients.shape[1:]:
        raise ValueError(
            f"the anchor has shape {tuple(anchor.shape)}, expected ({gradients.shape[1]},)"
        )


@dataclass(frozen=True)
class Judgement:
    """A rule's verdict on each row. It holds no gradient, so it can be reached without one."""

    trust: Mask | Floats
    deviations: Floats
    scales: Floats | float = 1.0
    reasons: Mapping[int, str] | None = None
    """By default, a suspect is an outlier or is left out by rank."""
    history: History | None = None

    def applied_to(self, gradients: Tensor) -> Selection:
        """Take the second mean of the trusted rows, each times its scale and weighted by trust."""
        trust, deviations, trusted = self.trust, self.deviations, self.trust > 0
        weights = torch.from_numpy(trust * self.scales / max(1, trust.sum())).to(gradients)
        chosen = torch.from_numpy(trusted).to(gradients.device)
        if np.isfinite(deviations).all():
            room = blank(gradients.shape[1:], weights.dtype, weights.device)
            mean = torch.mv(gradients.detach().T, weights, out=room)
        else:  # zero times NaN is NaN
            mean = weights[chosen] @ gradients[chosen]
        far = _OUTLIER_FACTOR * np.median(deviations[trusted]) if trusted.any() else 0

        def reason(row: int) -> str:
            if not np.isfinite(deviations[row]):
                return NOT_FINITE
            return (
                self.reasons[row] if self.reasons else OUTLIER if deviations[row] > far else BY_RANK
            )

        partly = np.flatnonzero(trusted & (trust < 1)).tolist()
        return Selection(
            mean=mean,
            trusted=chosen,
            deviations=torch.from_numpy(deviations).to(gradients.device),
            reasons={row: reason(row) for row in np.flatnonzero(~trusted).tolist()},
            trust={row: float(trust[row]) for row in partly},
            history=self.history,
            scales=self.scales,
        )

"""What a rule takes and returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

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
    """

    clients: Floats
    """A row for each gradient, all zeros for a client that is new."""
    shared: Tensor | None = None


@dataclass(frozen=True)
class Selection:
    mean: Tensor
    """The second mean, (d,). Zero if no gradient is trusted."""
    trusted: Tensor
    deviations: Tensor
    reasons: dict[int, str] = field(default_factory=dict)
    """Why each suspect row was left out."""
    trust: dict[int, float] = field(default_factory=dict)
    """The weight of each trusted row that counts for less than 1."""
    history: History | None = None


class Rule(Protocol):
    def __call__(self, gradients: Tensor, *, anchor: Tensor | None = None) -> Selection: ...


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


def select(
    gradients: Tensor,
    trust: Mask | Floats,
    deviations: Floats,
    *,
    scales: Floats | float = 1.0,
    reasons: Sequence[str] | None = None,
) -> Selection:
    """Take the second mean of the trusted rows, each times its scale and weighted by its trust."""
    trusted = trust > 0
    weights = torch.from_numpy(trust * scales / max(1, trust.sum())).to(gradients)
    chosen = torch.from_numpy(trusted).to(gradients.device)
    if np.isfinite(deviations).all():
        mean = torch.mv(
            gradients.detach().T,
            weights,
            out=blank(gradients.shape[1:], weights.dtype, weights.device),
        )
    else:  # zero times NaN is NaN
        mean = weights[chosen] @ gradients[chosen]
    far = _OUTLIER_FACTOR * np.median(deviations[trusted]) if trusted.any() else 0

    def reason(row: int) -> str:
        if not np.isfinite(deviations[row]):
            return NOT_FINITE
        return reasons[row] if reasons else OUTLIER if deviations[row] > far else BY_RANK

    return Selection(
        mean=mean,
        trusted=chosen,
        deviations=torch.from_numpy(deviations).to(gradients.device),
        reasons={row: reason(row) for row in np.flatnonzero(~trusted).tolist()},
        trust={row: float(trust[row]) for row in np.flatnonzero(trusted & (trust < 1)).tolist()},
    )

"""What a rule takes and returns."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedsieve.common.scores import Floats, Mask

OUTLIER = "outlier"
BY_RANK = "left out by rank"
NOT_FINITE = "not finite"

# A suspect is called an outlier at this many times the trusted gradients' median deviation.
_OUTLIER_FACTOR = 2.5


@dataclass(frozen=True)
class Selection:
    mean: Tensor
    """The second mean, (d,). Zero if no gradient is trusted."""
    trusted: Tensor
    deviations: Tensor
    reasons: dict[int, str] = field(default_factory=dict)
    """Why each suspect row was left out."""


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
    trusted: Mask,
    deviations: Floats,
    *,
    scales: Floats | float = 1.0,
    reason: str | None = None,
) -> Selection:
    """Take the second mean of the trusted rows, each times its scale."""
    weights = torch.from_numpy(trusted * scales / max(1, trusted.sum())).to(gradients)
    chosen = torch.from_numpy(trusted).to(gradients.device)
    if np.isfinite(deviations).all():
        mean = weights @ gradients
    else:  # zero times NaN is NaN
        mean = weights[chosen] @ gradients[chosen]
    far = _OUTLIER_FACTOR * np.median(deviations[trusted]) if trusted.any() else 0
    reasons = {
        int(row): NOT_FINITE
        if not np.isfinite(deviations[row])
        else reason or (OUTLIER if deviations[row] > far else BY_RANK)
        for row in np.flatnonzero(~trusted)
    }
    return Selection(mean, chosen, torch.from_numpy(deviations).to(gradients.device), reasons)

"""The method's steps with nothing added. Two colluders can break them: see docs/selection.md."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from fedsieve.common.scores import Floats
from fedsieve.server.rules.selection import Selection, check_input, select

Distance = Callable[[Tensor, Tensor], Tensor]
"""From one gradient and the first mean, both (d,), to a scalar."""


def euclidean(gradient: Tensor, mean: Tensor) -> Tensor:
    return torch.dist(gradient, mean)


@dataclass(frozen=True)
class Threshold:
    """Trusts the gradients whose deviation is under `max_deviation`."""

    max_deviation: float
    _: KW_ONLY
    distance: Distance = euclidean

    def __post_init__(self) -> None:
        if not self.max_deviation > 0:
            raise ValueError(f"max_deviation must be positive, got {self.max_deviation}")

    def __call__(self, gradients: Tensor, *, anchor: Tensor | None = None) -> Selection:
        check_input(gradients, anchor)
        deviations = _deviations(gradients, self.distance)
        trusted = deviations < self.max_deviation
        return select(gradients, trusted, deviations, reasons=["over the threshold"] * len(trusted))


@dataclass(frozen=True)
class Rank:
    """Trusts the `keep` gradients of smallest deviation. The earlier row wins a tie.

    Where few are given, it trusts fewer, so that at least `max_faulty` are left out.
    """

    keep: int
    _: KW_ONLY
    distance: Distance = euclidean
    max_faulty: int = 0

    def __post_init__(self) -> None:
        if self.keep < 1:
            raise ValueError(f"keep must be at least 1, got {self.keep}")

    def __call__(self, gradients: Tensor, *, anchor: Tensor | None = None) -> Selection:
        check_input(gradients, anchor)
        deviations = _deviations(gradients, self.distance)
        trusted = np.zeros(len(gradients), dtype=bool)
        keep = max(1, min(self.keep, len(gradients) - self.max_faulty))
        trusted[np.argsort(deviations, kind="stable")[:keep]] = True
        return select(gradients, trusted & np.isfinite(deviations), deviations)


def _deviations(gradients: Tensor, distance: Distance) -> Floats:
    """Distances from the first mean, in float64 so that values near 1e38 cannot overflow."""
    finite = {i: row for i, row in enumerate(gradients.detach()) if row.isfinite().all()}
    mean = gradients.new_zeros(gradients.shape[1], dtype=torch.float64)
    for row in finite.values():
        mean += row
    mean /= max(1, len(finite))
    deviations = np.full(len(gradients), np.inf)
    for index, row in finite.items():
        deviations[index] = float(distance(row.double(), mean))
    return deviations

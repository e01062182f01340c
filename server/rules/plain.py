"""The method's steps with nothing added. Two colluders can break them: see docs/selection.md."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedsieve.common.scores import Floats
from fedsieve.server.rules.selection import Judgement, Rule, Selection, check_input

Distance = Callable[[Tensor, Tensor], Tensor]
"""From one gradient and the first mean, both (d,), to a scalar."""


def euclidean(gradient: Tensor, mean: Tensor) -> Tensor:
    return torch.dist(gradient, mean)


@dataclass(frozen=True)
class Threshold(Rule):
    """Trusts the gradients whose deviation from the first mean is under a preset value.

    Args:
        max_deviation: That value.
        distance: Gives the deviation, from one gradient and the first mean.

    >>> Threshold(max_deviation=4)(torch.tensor([[0.0], [1], [8]])).mean
    tensor([0.5000])
    """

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
        reasons = dict.fromkeys(range(len(trusted)), "over the threshold")
        return Judgement(trusted, deviations, reasons=reasons).applied_to(gradients)


@dataclass(frozen=True)
class Rank(Rule):
    """Trusts the gradients of smallest deviation from the first mean. The earlier row wins a tie.

    Args:
        keep: How many.
        distance: Gives the deviation, from one gradient and the first mean.
        max_faulty: Where few gradients are given, it keeps fewer, so as to leave out this many.

    >>> Rank(keep=2)(torch.tensor([[0.0], [1], [8]])).trusted
    tensor([ True,  True, False])
    """

    keep: int
    _: KW_ONLY
    distance: Distance = euclidean
    max_faulty: int = 0

    def __post_init__(self) -> None:
        if self.keep < 1:
            raise ValueError(f"keep must be at least 1, got {self.keep}")

    def for_round(self, valid: int, asked: int, clients: int) -> Self:
        """An absent client may be an honest one, so as many as in a full round are left out."""
        spare = min(asked - self.keep, (asked - 1) // 2)
        return replace(self, max_faulty=max(self.max_faulty, spare))

    def __call__(self, gradients: Tensor, *, anchor: Tensor | None = None) -> Selection:
        check_input(gradients, anchor)
        deviations = _deviations(gradients, self.distance)
        trusted = np.zeros(len(gradients), dtype=bool)
        keep = max(1, min(self.keep, len(gradients) - self.max_faulty))
        trusted[np.argsort(deviations, kind="stable")[:keep]] = True
        return Judgement(trusted & np.isfinite(deviations), deviations).applied_to(gradients)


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

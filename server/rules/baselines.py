"""Published robust aggregators behind the rule interface, to compare with.

Most do not select, so they call every gradient trusted, and take deviations from their result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedsieve.server.rules.clipping import norm_limit, shrinking
from fedsieve.server.rules.selection import BY_RANK, History, Rule, Selection, check_input


@dataclass(frozen=True)
class _Round:
    rows: Tensor
    faulty: int
    anchor: Tensor | None
    previous: Tensor | None


_Result = tuple[Tensor, Tensor | None]
"""The aggregate, and which rows took part if not all did."""


def _mean(given: _Round) -> _Result:
    return given.rows.mean(dim=0), None


def _trim(rows: Tensor, count: int) -> Tensor:
    ordered = np.sort(rows.numpy(force=True), axis=0)  # several times faster than torch's
    return torch.from_numpy(ordered[count : len(rows) - count]).mean(dim=0).to(rows.device)


def _median(given: _Round) -> _Result:
    return _trim(given.rows, (len(given.rows) - 1) // 2), None


def _trimmed_mean(given: _Round) -> _Result:
    return _trim(given.rows, given.faulty), None


def _geometric_median(given: _Round) -> _Result:
    """Three smoothed Weiszfeld steps from zero."""
    centre = torch.zeros_like(given.rows[0])
    for _ in range(3):
        weights = 1 / _distances(given.rows, centre).clamp(min=0.1)
        centre = weights @ given.rows / weights.sum()
    return centre, None


def _multi_krum(given: _Round) -> _Result:
    keep = len(given.rows) - given.faulty
    scores = _squared_distances(given.rows).sort(dim=1).values[:, :keep].sum(dim=1)
    chosen = scores.argsort(stable=True).argsort() < keep
    return given.rows[chosen].mean(dim=0), chosen


def _centred_clipping(given: _Round) -> _Result:
    """One step from the previous result, with a radius of 100."""
    centre = torch.zeros_like(given.rows[0]) if given.previous is None else given.previous
    factors = (100 / _distances(given.rows, centre)).clamp(max=1)
    return centre + factors @ (given.rows - centre) / len(factors), None


def _fltrust(given: _Round) -> _Result:
    """Weighs each gradient by its cosine with the anchor, and gives it the anchor's length."""
    if given.anchor is None:
        raise ValueError("fltrust needs an anchor")
    directions = torch.nn.functional.normalize(given.rows, dim=1)
    trust = (directions @ given.anchor).relu()
    total = trust.sum().clamp(min=torch.finfo(trust.dtype).tiny)
    return given.anchor.norm() * (trust / total) @ directions, trust > 0


def _arc(rows: Tensor, faulty: int) -> Tensor:
    norms = rows.norm(dim=1).double().numpy(force=True)
    return rows * torch.from_numpy(shrinking(norms, norm_limit(norms, faulty))).to(rows)[:, None]


def _nnm(rows: Tensor, faulty: int) -> Tensor:
    """Replaces each gradient by the mean of its n − f nearest."""
    nearest = _squared_distances(rows).argsort(dim=1, stable=True)[:, : len(rows) - faulty]
    return rows.new_zeros(len(rows), len(rows)).scatter(1, nearest, 1 / nearest.shape[1]) @ rows


def _distances(rows: Tensor, point: Tensor) -> Tensor:
    return torch.linalg.norm(rows - point, dim=1)  # type: ignore[no-any-return]


def _squared_distances(rows: Tensor) -> Tensor:
    gram = rows @ rows.T
    return gram.diagonal()[:, None] + gram.diagonal() - 2 * gram


AGGREGATORS: dict[str, Callable[[_Round], _Result]] = {
    "mean": _mean,
    "median": _median,
    "trimmed-mean": _trimmed_mean,
    "geometric-median": _geometric_median,
    "multi-krum": _multi_krum,
    "centred-clipping": _centred_clipping,
    "fltrust": _fltrust,
}
STAGES = {"arc": _arc, "nnm": _nnm}


@dataclass(frozen=True)
class Baseline(Rule):
    """A published robust aggregator.

    Args:
        recipe: Names the aggregator, after any stages: `arc+nnm+trimmed-mean`.
        max_faulty: f.

    >>> Baseline("median", max_faulty=1)(torch.tensor([[0.0], [1], [8]])).mean
    tensor([1.])
    """

    recipe: str
    max_faulty: int
    history_columns = 0

    def __post_init__(self) -> None:
        *stages, aggregator = self.recipe.split("+")
        if aggregator not in AGGREGATORS or not set(stages) <= set(STAGES):
            raise ValueError(
                f"a baseline is one of {', '.join(AGGREGATORS)}, after any of arc+ and nnm+"
            )

    def tolerated(self, clients: int) -> int:
        return self.max_faulty

    def for_round(self, valid: int, asked: int, clients: int) -> Self:
        return replace(self, max_faulty=min(self.max_faulty, (valid - 1) // 2))

    def __call__(
        self, gradients: Tensor, *, anchor: Tensor | None = None, history: History | None = None
    ) -> Selection:
        check_input(gradients, anchor)
        *stages, aggregator = self.recipe.split("+")
        rows = gradients
        for stage in stages:
            rows = STAGES[stage](rows, self.max_faulty)
        last = history.shared if history else None
        given = _Round(rows, self.max_faulty, anchor, None if last is None else last.to(rows))
        mean, chosen = AGGREGATORS[aggregator](given)
        trusted = gradients.new_ones(len(rows), dtype=torch.bool) if chosen is None else chosen
        reason = "opposes the anchor" if aggregator == "fltrust" else BY_RANK
        return Selection(
            mean=mean,
            trusted=trusted,
            deviations=_distances(gradients, mean),
            reasons=dict.fromkeys((~trusted).nonzero().flatten().tolist(), reason),
            history=History(history.clients, mean.clone()) if history else None,
        )

"""The default rule. docs/selection.md explains each step."""

import warnings
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedsieve.common.scores import Floats, Mask
from fedsieve.common.settings import default_max_faulty
from fedsieve.server.rules.gram import gram_matrix
from fedsieve.server.rules.selection import Selection, check_input, select


@dataclass(frozen=True)
class Sieve:
    """Bounds every gradient's norm, then leaves out `max_faulty` of them.

    With an anchor, it trusts the subset whose mean lies closest to the anchor. Without one, it
    removes the farthest gradient and takes the mean again, `max_faulty` times.
    """

    max_faulty: int | None = None
    """f. By default max(1, n // 5), or 0 under three gradients."""

    def __post_init__(self) -> None:
        if self.max_faulty is not None and self.max_faulty < 0:
            raise ValueError(f"max_faulty cannot be negative, got {self.max_faulty}")

    def __call__(self, gradients: Tensor, *, anchor: Tensor | None = None) -> Selection:
        check_input(gradients, anchor)
        count = len(gradients)
        faulty = self._faulty_among(count)
        gram = gram_matrix(gradients, anchor)
        usable = gram.diagonal() < 1e300  # excludes NaN, and leaves room for sums
        if not usable[count:].all():
            raise ValueError("the anchor is not finite")
        gram, finite = gram[np.ix_(usable, usable)], usable[:count]

        trusted, scales = np.zeros(count, dtype=bool), np.zeros(count)
        deviations = np.full(count, np.inf)
        if finite.any():
            # A row that is not finite is certainly one of the faulty.
            left = max(0, faulty - int((~finite).sum()))
            trusted[finite], scales[finite], deviations[finite] = _sieve(gram, finite.sum(), left)
        return select(gradients, trusted, deviations, scales=scales)

    def _faulty_among(self, count: int) -> int:
        if self.max_faulty is None:
            if count < 3:
                warnings.warn("under three gradients, none can be outvoted", stacklevel=3)
            return default_max_faulty(count)
        if count <= 2 * self.max_faulty:
            raise ValueError(
                f"max_faulty = {self.max_faulty} needs a quorum of {2 * self.max_faulty + 1} "
                f"gradients, got {count}"
            )
        return self.max_faulty


def _sieve(gram: Floats, count: int, faulty: int) -> tuple[Mask, Floats, Floats]:
    """Which rows are trusted, the factor that clips each, and their deviations."""
    products = gram[:count, :count]
    scales = _clipping(np.sqrt(products.diagonal()), faulty)
    if len(gram) > count:
        trusted = _closest_subset(_anchor_costs(gram, scales), faulty)
    else:
        trusted = np.ones(count, dtype=bool)
        for _ in range(faulty):
            distances = _deviations(products, scales, trusted)
            trusted[np.argmax(np.where(trusted, distances, -1))] = False
    return trusted, scales, _deviations(products, scales, trusted)


def _clipping(norms: Floats, faulty: int) -> Floats:
    """Shorten the longest gradients to the next norm: at least f of them, as n > 2f."""
    count = len(norms)
    limit = np.sort(norms)[count - 1 - 2 * faulty * (count - faulty) // count]
    return np.asarray(np.divide(limit, norms, out=np.ones(count), where=norms > limit))


def _deviations(products: Floats, scales: Floats, trusted: Mask) -> Floats:
    """Each gradient's distance, as it was sent, from the mean of the clipped trusted ones."""
    weights = trusted * scales / trusted.sum()
    with_mean = products @ weights
    squares: Floats = products.diagonal() - 2 * with_mean + weights @ with_mean
    return np.sqrt(np.maximum(squares, 0))


def _anchor_costs(gram: Floats, scales: Floats) -> Floats:
    """A matrix whose sum over a subset grows with that subset's distance from the anchor."""
    products, with_anchor, anchor_square = gram[:-1, :-1], gram[:-1, -1], gram[-1, -1]
    clipped = scales * with_anchor
    costs = scales[:, None] * products * scales - clipped[:, None] - clipped + anchor_square
    # Clipping would hide a huge gradient, so each is also charged for its unclipped distance.
    charges = np.maximum(products.diagonal() - 2 * with_anchor + anchor_square, 0)
    # The cap keeps one huge charge from rounding all other costs away.
    cap = 1e6 * max(np.median(charges), costs.diagonal().max()) or np.inf
    return np.asarray(costs + np.diag(np.minimum(charges, cap)))


def _closest_subset(costs: Floats, faulty: int) -> Mask:
    """Remove `faulty` rows greedily, then swap a trusted and a suspect row while that helps."""
    trusted, own = np.ones(len(costs), dtype=bool), costs.diagonal()
    for _ in range(faulty):
        gains = 2 * costs @ trusted - own
        trusted[np.argmax(np.where(trusted, gains, -np.inf))] = False
    for _ in range(len(costs)):
        shared = 2 * costs @ trusted
        gains = (shared - own)[:, None] - (shared + own) + 2 * costs
        gains[~np.outer(trusted, ~trusted)] = 0
        leaving, entering = np.unravel_index(np.argmax(gains), gains.shape)
        if gains[leaving, entering] <= 1e-9 * np.median(own):
            break
        trusted[leaving], trusted[entering] = False, True
    return trusted

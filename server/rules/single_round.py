"""Picks the trusted gradients of a round that stands alone, by leaving out exactly f."""

import numpy as np

from fedsieve.common.scores import Floats, Mask
from fedsieve.server.rules.clipping import deviations_of


def best_subset(gram: Floats, scales: Floats, faulty: int) -> Mask:
    """`gram` ends with the anchor, if there is one."""
    if len(gram) > len(scales):
        return _closest_subset(_anchor_costs(gram, scales), faulty)
    trusted = np.ones(len(scales), dtype=bool)
    for _ in range(faulty):
        distances = deviations_of(gram, scales, trusted)
        trusted[np.argmax(np.where(trusted, distances, -1))] = False
    return trusted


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

"""The default rule. docs/selection.md explains each step."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from fedsieve.common.scores import Floats, Mask
from fedsieve.common.settings import default_max_faulty
from fedsieve.server.rules.evidence import COLUMNS, shrinking, weigh
from fedsieve.server.rules.gram import gram_matrix
from fedsieve.server.rules.selection import History, Selection, check_input, select

_pools = cache(ThreadpoolController)


@dataclass(frozen=True)
class Sieve:
    """Bounds every gradient's norm, then leaves out up to `max_faulty` of them.

    With a history, which the Strategy supplies, it leaves out only those against whom evidence has
    built up. A single round gives no such evidence, so without a history it leaves out exactly
    `max_faulty`: it trusts the subset whose mean lies closest to the anchor, or else removes the
    farthest gradient and takes the mean again.
    """

    max_faulty: int | None = None
    """f. By default max(1, n // 5), or 0 under three gradients."""
    history_columns = COLUMNS
    uses_classes = True

    def __post_init__(self) -> None:
        if self.max_faulty is not None and self.max_faulty < 0:
            raise ValueError(f"max_faulty cannot be negative, got {self.max_faulty}")

    def __call__(
        self,
        gradients: Tensor,
        *,
        anchor: Tensor | None = None,
        history: History | None = None,
        classes: Tensor | Iterable[Tensor] | None = None,
    ) -> Selection:
        """With a history, the anchor is used class by class: `classes` is (k, d), or in parts."""
        check_input(gradients, anchor)
        count = len(gradients)
        faulty = self._faulty_among(count)
        if history and anchor is not None:
            raise ValueError(
                "with a history, Sieve takes the anchor as `classes`: a gradient for each class"
            )
        if not history and classes is not None:
            raise ValueError("`classes` needs a history: in a single round, pass `anchor`")
        if classes is None:
            classes = () if anchor is None else anchor[None]
        gram = gram_matrix(gradients, [classes] if isinstance(classes, Tensor) else classes)
        usable = gram.diagonal() < 1e300  # excludes NaN, and leaves room for sums
        if not usable[count:].all():
            raise ValueError("the anchor is not finite")
        rows = np.flatnonzero(usable[:count])
        gram, products = gram[np.ix_(usable, usable)], gram[np.ix_(rows, rows)]
        faulty = max(0, faulty - (count - len(rows)))  # a row that is not finite is one of them

        trust, scales, deviations = np.zeros(count), np.zeros(count), np.full(count, np.inf)
        if not len(rows):
            return replace(select(gradients, trust, deviations), history=history)
        norms, reasons = np.sqrt(products.diagonal()), None
        limit = norm_limit(norms, faulty)
        if history is None:
            scales[rows] = shrinking(norms, limit)
            trust[rows] = _best_subset(gram, scales[rows], faulty)
        else:
            class_leads = 0.0 if history.shared is None else history.shared.numpy()
            # The matrices are small, and NumPy's threads would fight torch's for the cores.
            with _pools().limit(limits=1, user_api="blas"):
                weighing = weigh(gram, limit, faulty, history.clients[rows], class_leads)
            history = History(history.clients.copy(), torch.from_numpy(weighing.class_leads))
            reasons = np.full(count, "", dtype=object)
            trust[rows], scales[rows] = weighing.trust, weighing.scales
            history.clients[rows], reasons[rows] = weighing.history, weighing.reasons
        deviations[rows] = _deviations(products, scales[rows], trust[rows])
        named = None if reasons is None else reasons.tolist()
        selection = select(gradients, trust, deviations, scales=scales, reasons=named)
        return replace(selection, history=history)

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


def norm_limit(norms: Floats, faulty: int) -> float:
    """The next norm after the ⌊2f(n − f)/n⌋ longest. They are at least f, as n > 2f."""
    count = len(norms)
    return float(np.sort(norms)[count - 1 - 2 * faulty * (count - faulty) // count])


def _best_subset(gram: Floats, scales: Floats, faulty: int) -> Mask:
    if len(gram) > len(scales):
        return _closest_subset(_anchor_costs(gram, scales), faulty)
    trusted = np.ones(len(scales), dtype=bool)
    for _ in range(faulty):
        distances = _deviations(gram, scales, trusted)
        trusted[np.argmax(np.where(trusted, distances, -1))] = False
    return trusted


def _deviations(products: Floats, scales: Floats, trust: Mask | Floats) -> Floats:
    """Each gradient's distance, as it was sent, from the mean of the clipped trusted ones."""
    weights = trust * scales / trust.sum()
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

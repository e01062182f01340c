"""Finds the clients who cancel what all the others agree on.

Under skewed data, honest gradients differ hugely, but only along a few directions: one per class.
Across the rest they agree, and that is where the learning lies. The **consensus** of a set of
clients is the shortest direction along which each gains exactly 1, so it has no part along those
few. A client that is left out of the set gains about 1 too, if it is honest. Attackers who cancel
the learning must lose as much as all the honest clients gain, whatever else they add.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.scores import Floats
from fedsieve.server.rules.constants import SieveConstants


def dissent(
    products: Floats,
    with_classes: Floats,
    shares: Floats,
    faulty: int,
    suspicion: Floats,
    constants: SieveConstants,
) -> Floats:
    """How far each client falls below what honest data could give, in units of the others' spread.

    `products` is (n, n). `with_classes` is (k, n), as is `shares`: the most of each class that a
    client may hold. Colluders hide one another unless all are left out, so this searches for the
    `faulty` clients whose absence gives the strongest evidence.
    """
    count, typical = len(products), np.median(products.diagonal())
    strongest, found = 0.0, np.zeros(count)
    if not faulty or typical <= 0:
        return found
    products, with_classes = products / typical, with_classes / typical
    inverse = np.asarray(np.linalg.inv(products + constants.ridge * np.eye(count)), np.float64)
    ranking = np.vstack([_likeness(products, constants), suspicion])
    for _ in range(constants.search_refinements):
        absent = np.argsort(-ranking, axis=1, kind="stable")[:, :faulty]
        gains, of_classes = _held_out_gains(inverse, with_classes, absent)
        floors = (shares * of_classes).min(axis=1, initial=0)
        usual = middle(gains)
        spread = (
            2 * middle(np.abs(gains - usual))
            + constants.min_consensus_spread
            - constants.class_margin * floors
        )
        ranking = ((1 + constants.class_margin) * floors - gains) / spread
        # Near an optimum, every client opposes the others, and there is no consensus to cancel.
        scores = np.maximum(ranking, 0) * (usual > constants.min_agreement)
        evidence = np.sort(np.minimum(scores, constants.max_search_score))[:, -faulty:].sum(axis=1)
        if evidence.max() > strongest:
            strongest, found = evidence.max(), scores[evidence.argmax()]
    # The more attackers share the cancelling, the less each has to lose.
    return found * max(1, 3 * faulty / (count - faulty))


def _likeness(products: Floats, constants: SieveConstants) -> Floats:
    """For some clients, how like them each other is, once the large differences are evened out."""
    centred = products - products.mean(axis=0) - products.mean(axis=1)[:, None] + products.mean()
    variances, axes = np.linalg.eigh(centred)
    variances = np.maximum(variances, 0)
    evened = variances / (variances + np.median(variances) + constants.ridge)
    # Drawn from the gradients themselves, so that the rule is pure but has no schedule to learn.
    rng = np.random.default_rng(zlib.crc32(products.tobytes()))
    return np.asarray(
        (axes[rng.permutation(len(axes))[: constants.search_starts]] * evened) @ axes.T
    )


def _held_out_gains(
    inverse: Floats, with_classes: Floats, absent: NDArray[np.intp]
) -> tuple[Floats, Floats]:
    """For each set in `absent` and each client, the consensus of all but the set and that client.

    Gives the client's gain along it, (sets, n), and each class's, (sets, k, n). Leaving rows out
    is a low-rank change to the one `inverse`.
    """
    sets = np.arange(len(absent))[:, None]
    rows = inverse[absent]
    inner = np.linalg.inv(inverse[absent[:, :, None], absent[:, None, :]])
    change = inner @ rows
    shortfall = change.sum(axis=2)
    weights = inverse.sum(axis=1) - (shortfall[:, None] @ rows)[:, 0]
    pivots = inverse.diagonal() - (change * rows).sum(axis=1)
    pivots[sets, absent] = np.inf
    shortfalls = weights / pivots
    responses = with_classes @ inverse - (with_classes @ rows.mT) @ change
    of_classes = (weights @ with_classes.T)[:, :, None] - responses * shortfalls[:, None]
    shortfalls[sets, absent] = shortfall
    return 1 - shortfalls, of_classes


def middle(values: Floats) -> Floats:
    """The upper median along the last axis, which is kept. It is far quicker than NumPy's."""
    return np.sort(values)[..., values.shape[-1] // 2, None]

"""Weighs each client by what its gradients have done over the rounds.

Under skewed data, one round cannot tell an attacker from an honest client with unusual classes. But
⟨gradient, direction⟩ is how much a move in that direction lowers a client's loss: its **gain**. An
honest client's data is a mix of classes, so its gain lies between those of the anchor's classes,
along any direction. Two are watched: the steps taken, and the clients' consensus.
"""

from dataclasses import dataclass

import numpy as np

from fedsieve.common.scores import Floats
from fedsieve.server.rules.consensus import dissent, middle
from fedsieve.server.rules.selection import OUTLIER

_REASONS = (
    "works against the others",
    "pulls the model its own way",
    "cancels what the others agree on",
)
COLUMNS = 3 + len(_REASONS)

# The share of each running sum that is kept from one round to the next.
_GAIN_MEMORY, _SUSPICION_MEMORY = 0.9, 0.99
_MAX_PER_ROUND, _EXCLUDED_AT = 4, 1.5
_MIN_TRUST = 0.1
_MIN_GAIN_SPREAD = 0.1
_CLIENTS_FOR_A_SPREAD = 7
_OUTLIER_NORM = 2.5
# The anchor has few samples of a class, so a holder's gradient only partly lies along the class's.
_CLASS_ROOM, _SHARE_ROOM, _SHARE_RANGE = 1.4, 4, (0.6, 2)
# What each reason counts for. Without every class in the anchor, an oddity may be a rare class.
_WEIGHTS, _WEIGHTS_IN_DOUBT = np.array([2, 2, 1.4]), np.array([1, 1, 0.4])
_BENEFIT_OF_DOUBT = np.array([0.7, 0, 0.7])


@dataclass(frozen=True)
class Weighing:
    trust: Floats
    """From 0 (suspect) to 1."""
    scales: Floats
    reasons: list[str]
    history: Floats
    class_leads: Floats


def weigh(
    gram: Floats, limit: float, faulty: int, history: Floats, class_leads: Floats | float
) -> Weighing:
    """`gram` ends with the anchor's classes, if any. `limit` is the bound on a gradient's norm."""
    count = len(history)
    leads, steps, rounds, *_ = history.T
    suspicion = history[:, -len(_REASONS) :]
    norms, class_norms = np.split(np.sqrt(gram.diagonal()), [count])
    held = class_norms > 0

    # The only holder of a class has a long gradient. It may be as long as that class's, as far as
    # it points the same way.
    along = gram[count:, :count][held] / class_norms[held, None]
    limits = np.minimum(class_norms[held, None], _CLASS_ROOM * along).max(axis=0, initial=limit)
    scales = shrinking(norms, limits)
    excess = np.divide(norms, _OUTLIER_NORM * limits, out=np.zeros(count), where=limits > 0)
    products = scales[:, None] * gram[:count, :count] * scales
    with_classes = gram[count:, :count] * scales
    # A short gradient cannot be made mostly of a class whose gradient is long.
    shares = np.clip(_SHARE_ROOM * along, *np.outer(_SHARE_RANGE, norms))
    shares = np.minimum(1, shares * scales / class_norms[held, None])

    def trust_from(suspicion: Floats, rounds: Floats) -> Floats:
        typical = np.sqrt(suspicion.sum(axis=1) / np.maximum(rounds, 1))
        return _trust(np.maximum(typical, excess), faulty)

    # Judge this round by the step that the earlier trust would take, so that there is no lag.
    trust = trust_from(suspicion, rounds)
    weights = trust / trust.sum()
    gains = products @ weights
    leads = _GAIN_MEMORY * leads + gains - middle(gains)
    class_leads = _GAIN_MEMORY * class_leads + with_classes @ weights - middle(gains)
    steps = _GAIN_MEMORY * steps + weights @ gains
    spread = 2 * middle(np.abs(leads - middle(leads))) + _MIN_GAIN_SPREAD * steps
    spread *= max(1, _CLIENTS_FOR_A_SPREAD / count)  # that of a few may be small by luck
    possible = shares * class_leads[held, None]
    beyond = [possible.min(axis=0, initial=0) - leads, leads - possible.max(axis=0, initial=0)]
    signs = np.column_stack(
        [
            *np.divide(beyond, spread, out=np.zeros((2, count)), where=spread > 0),
            dissent(products, with_classes[held], shares, faulty, suspicion.sum(axis=1)),
        ]
    )
    if held.any() and held.all():
        signs = np.clip(_WEIGHTS * signs, 0, _MAX_PER_ROUND)
    else:
        # An honest client that is left out falls behind, and must not be kept out for that.
        signs = np.clip(_WEIGHTS_IN_DOUBT * signs, 0, _MAX_PER_ROUND)
        signs *= 1 - _BENEFIT_OF_DOUBT * (1 - trust[:, None])

    worst = np.arange(len(_REASONS)) == signs.argmax(axis=1)[:, None]
    suspicion = _SUSPICION_MEMORY * suspicion + worst * signs**2
    rounds = _SUSPICION_MEMORY * rounds + 1
    return Weighing(
        trust=trust_from(suspicion, rounds),
        scales=scales,
        reasons=[
            OUTLIER if far >= _EXCLUDED_AT else _REASONS[main]
            for far, main in zip(excess, suspicion.argmax(axis=1), strict=True)
        ],
        history=np.column_stack([leads, steps, rounds, suspicion]),
        class_leads=class_leads,
    )


def shrinking(norms: Floats, limits: Floats | float) -> Floats:
    """The factors that bring norms within their limits."""
    return np.asarray(np.divide(limits, norms, out=np.ones(len(norms)), where=norms > limits))


def _trust(levels: Floats, faulty: int) -> Floats:
    """Trust falls from 1 at level 1 to 0 at `_EXCLUDED_AT`, for at most `faulty` clients."""
    trust = np.clip((_EXCLUDED_AT - levels) / (_EXCLUDED_AT - 1), 0, 1)
    trust[trust < _MIN_TRUST] = 0  # too little to let its effect on the step show
    trust[np.argsort(levels, kind="stable")[: len(levels) - faulty]] = 1
    return trust

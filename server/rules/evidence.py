"""Weighs each client by what its gradients have done over the rounds.

Under skewed data, one round cannot tell an attacker from an honest client with unusual classes. But
⟨gradient, step⟩ is how much a step lowers that client's loss, and over a few rounds it is much the
same for all honest clients, whatever their classes. To bend or stall the steps, an attacker must
gain far more from them, or far less, than the others do.
"""

from dataclasses import dataclass

import numpy as np

from fedsieve.common.scores import Floats
from fedsieve.server.rules.selection import OUTLIER

COLUMNS = 8
_REASONS = ("works against the others", "pulls the model its own way", "opposes the anchor")

# The share of each running sum that is kept from one round to the next.
_GAIN_MEMORY, _AGREEMENT_MEMORY, _SUSPICION_MEMORY, _BALANCE_MEMORY = 0.9, 0.95, 0.99, 0.995
# The most that one round can count for each reason. An anchor may be unrepresentative, so its
# word alone lowers a client's trust but cannot exclude it.
_CAPS = np.array([4, 4, 1.25])
_EXCLUDED_AT = 1.5
_MIN_GAIN_SPREAD = 0.1
_VOUCHED_FROM, _MAX_STRETCH = 0.5, 8
_OUTLIER_NORM = 2.5
_BENEFIT_OF_DOUBT = 0.7


@dataclass(frozen=True)
class Weighing:
    trust: Floats
    """From 0 (suspect) to 1."""
    scales: Floats
    reasons: list[str]
    history: Floats


def weigh(gram: Floats, limit: float, faulty: int, history: Floats) -> Weighing:
    """`gram` ends with the anchor, if there is one. `limit` is the bound on a gradient's norm."""
    count = len(history)
    products, norms = gram[:count, :count], np.sqrt(gram.diagonal()[:count])
    gains, steps, balance, agreement, rounds, *_ = history.T
    suspicion = history[:, -len(_REASONS) :]
    scales = shrinking(norms, limit)

    if len(gram) > count:
        agreement = _AGREEMENT_MEMORY * agreement + _centred(scales * gram[:count, count])
    with_anchor = _standardised(agreement)
    # A client that alone holds a class has a long gradient that the others work against. If the
    # anchor agrees with it unusually well, it is given more room.
    vouched = np.maximum(with_anchor - _VOUCHED_FROM, 0)
    limits = limit * np.minimum(1 + 2 * vouched, _MAX_STRETCH)
    stretched = shrinking(norms, limits)
    excess = np.divide(norms, _OUTLIER_NORM * limits, out=np.zeros(count), where=limits > 0)

    def levels(suspicion: Floats, rounds: Floats) -> Floats:
        typical = np.sqrt(suspicion.sum(axis=1) / np.maximum(rounds, 1))
        return np.asarray(np.maximum(typical, excess))

    # Judge this round by the step that the earlier trust would take, so that there is no lag.
    trust = _trust(levels(suspicion, rounds), faulty)
    weights = trust * stretched / trust.sum()
    gain = products @ weights
    lead = _centred(scales * gain)
    gains = _GAIN_MEMORY * gains + lead
    steps = _GAIN_MEMORY * steps + weights @ gain
    ahead = _standardised(gains, _MIN_GAIN_SPREAD * steps)
    signs = np.clip(np.stack([-ahead, ahead, -with_anchor], axis=1), 0, _CAPS)

    # An honest client that is left out falls behind, and must not be kept out for that. The anchor
    # can tell that its data is missed; without one, leaving it out is itself the excuse.
    excuse = 2 * with_anchor if len(gram) > count else _BENEFIT_OF_DOUBT * (1 - trust)
    signs[:, 0] *= np.clip(1 - excuse, 0, 1)
    # Nor is it suspect for catching up afterwards, or for giving back a lead.
    balance = _BALANCE_MEMORY * balance + lead
    signs[:, 0] *= _centred(balance) < 0
    signs[:, 1] *= _centred(balance) > 0

    worst = np.arange(len(_REASONS)) == signs.argmax(axis=1)[:, None]
    suspicion = _SUSPICION_MEMORY * suspicion + worst * signs**2
    rounds = _SUSPICION_MEMORY * rounds + 1
    return Weighing(
        trust=_trust(levels(suspicion, rounds), faulty),
        scales=stretched,
        reasons=[
            OUTLIER if far >= _EXCLUDED_AT else _REASONS[main]
            for far, main in zip(excess, suspicion.argmax(axis=1), strict=True)
        ],
        history=np.column_stack([gains, steps, balance, agreement, rounds, suspicion]),
    )


def shrinking(norms: Floats, limits: Floats | float) -> Floats:
    """The factors that bring norms within their limits."""
    return np.asarray(np.divide(limits, norms, out=np.ones(len(norms)), where=norms > limits))


def _trust(levels: Floats, faulty: int) -> Floats:
    """Trust falls from 1 at level 1 to 0 at `_EXCLUDED_AT`, for at most `faulty` clients."""
    trust = np.clip((_EXCLUDED_AT - levels) / (_EXCLUDED_AT - 1), 0, 1)
    trust[np.argsort(levels, kind="stable")[: len(levels) - faulty]] = 1
    return trust


def _centred(values: Floats) -> Floats:
    return values - _middle(values)


def _standardised(values: Floats, floor: Floats | float = 0) -> Floats:
    """In units of twice the median distance from the median, which f clients cannot inflate."""
    centred = _centred(values)
    spread = 2 * _middle(np.abs(centred)) + floor + np.zeros(len(values))
    return np.asarray(np.divide(centred, spread, out=np.zeros(len(values)), where=spread > 0))


def _middle(values: Floats) -> float:
    return float(np.sort(values)[len(values) // 2])

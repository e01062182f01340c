"""Weighs each client by what its gradients have done over the rounds.

Under skewed data, one round cannot tell an attacker from an honest client with unusual classes. But
⟨gradient, direction⟩ is how much a move in that direction lowers a client's loss: its **gain**. An
honest client's data is a mix of classes, so its gain lies between those of the anchor's classes,
along any direction. Two are watched: the steps taken, and the clients' consensus.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedsieve.common.scores import Floats, Mask
from fedsieve.server.rules.clipping import shrinking
from fedsieve.server.rules.consensus import dissent, middle
from fedsieve.server.rules.constants import SieveConstants
from fedsieve.server.rules.selection import OUTLIER

_REASONS = (
    "works against the others",
    "pulls the model its own way",
    "cancels what the others agree on",
)
COLUMNS = 3 + len(_REASONS)


@dataclass(frozen=True)
class Memory:
    """Running sums over the rounds. All but the last have an entry for each client."""

    leads: Floats
    """By how much more than the middle client it has gained along the steps."""
    steps: Floats
    """The steps' own squared lengths."""
    rounds: Floats
    suspicion: Floats
    """Its squared signs, with a column for each reason."""
    class_leads: Floats | float

    @classmethod
    def of(cls, rows: Floats, class_leads: Floats | float) -> Self:
        return cls(rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3:], class_leads)

    def rows(self) -> Floats:
        return np.column_stack([self.leads, self.steps, self.rounds, self.suspicion])

    def levels(self) -> Floats:
        return np.asarray(np.sqrt(self.suspicion.sum(axis=1) / np.maximum(self.rounds, 1)))


@dataclass(frozen=True)
class Weighing:
    trust: Floats
    """From 0 (suspect) to 1."""
    scales: Floats
    reasons: list[str]
    memory: Memory


@dataclass(frozen=True)
class _Clipped:
    """This round's gradients once each is within its bound, as inner products."""

    scales: Floats
    excess: Floats
    """The level that each one's length alone would give it."""
    products: Floats
    with_classes: Floats
    held: Mask
    """Which classes the anchor has."""
    shares: Floats
    """The most of each of those that each client may hold."""


def weigh(
    gram: Floats, limit: float, faulty: int, before: Memory, constants: SieveConstants
) -> Weighing:
    """`gram` ends with the anchor's classes, if any. `limit` is the bound on a gradient's norm."""
    now = _clip(gram, len(before.leads), limit, constants)
    # Judge this round by the step that the earlier trust would take, so that there is no lag.
    trust = _trust(np.maximum(before.levels(), now.excess), faulty, constants)
    leads, class_leads, steps = _gains(now, trust / trust.sum(), before, constants)
    cancelling = dissent(
        now.products,
        now.with_classes[now.held],
        now.shares,
        faulty,
        before.suspicion.sum(axis=1),
        constants,
    )
    signs = np.column_stack([*_beyond(now, leads, class_leads, steps, constants), cancelling])
    signs = _counted(signs, now.held, trust, constants)

    worst = np.arange(len(_REASONS)) == signs.argmax(axis=1)[:, None]
    kept = constants.suspicion_memory
    suspicion = kept * before.suspicion + worst * signs**2
    after = Memory(leads, steps, kept * before.rounds + 1, suspicion, class_leads)
    reasons = [
        OUTLIER if far >= constants.excluded_at else _REASONS[main]
        for far, main in zip(now.excess, suspicion.argmax(axis=1), strict=True)
    ]
    trust = _trust(np.maximum(after.levels(), now.excess), faulty, constants)
    return Weighing(trust, now.scales, reasons, after)


def _clip(gram: Floats, count: int, limit: float, constants: SieveConstants) -> _Clipped:
    norms, class_norms = np.split(np.sqrt(gram.diagonal()), [count])
    held = class_norms > 0
    # The only holder of a class has a long gradient. It may be as long as that class's, as far as
    # it points the same way.
    along = gram[count:, :count][held] / class_norms[held, None]
    allowed = np.minimum(class_norms[held, None], constants.class_room * along)
    limits = allowed.max(axis=0, initial=limit)
    scales = shrinking(norms, limits)
    far = constants.outlier_norm * limits
    # A short gradient cannot be made mostly of a class whose gradient is long.
    shares = np.clip(constants.share_room * along, *np.outer(constants.share_range, norms))
    return _Clipped(
        scales=scales,
        excess=np.divide(norms, far, out=np.zeros(count), where=limits > 0),
        products=scales[:, None] * gram[:count, :count] * scales,
        with_classes=gram[count:, :count] * scales,
        held=held,
        shares=np.minimum(1, shares * scales / class_norms[held, None]),
    )


def _gains(
    now: _Clipped, weights: Floats, before: Memory, constants: SieveConstants
) -> tuple[Floats, Floats, Floats]:
    """The clients' leads, the classes' leads and the steps, after a step with these weights."""
    gains, kept = now.products @ weights, constants.gain_memory
    return (
        kept * before.leads + gains - middle(gains),
        kept * before.class_leads + now.with_classes @ weights - middle(gains),
        kept * before.steps + weights @ gains,
    )


def _beyond(
    now: _Clipped, leads: Floats, class_leads: Floats, steps: Floats, constants: SieveConstants
) -> Floats:
    """How far each client's lead lies below, and above, that of any mix of classes: (2, n)."""
    spread = 2 * middle(np.abs(leads - middle(leads))) + constants.min_gain_spread * steps
    spread *= max(1, constants.clients_for_a_spread / len(leads))
    # A gradient of that length may gain so much along any steps.
    by_chance = constants.chance_norm * np.sqrt(np.abs(steps) / (1 - constants.gain_memory))
    spread = np.maximum(spread, by_chance)
    possible = now.shares * class_leads[now.held, None]
    beyond = [possible.min(axis=0, initial=0) - leads, leads - possible.max(axis=0, initial=0)]
    return np.asarray(np.divide(beyond, spread, out=np.zeros((2, len(leads))), where=spread > 0))


def _counted(signs: Floats, held: Mask, trust: Floats, constants: SieveConstants) -> Floats:
    if held.any() and held.all():
        return np.clip(np.multiply(constants.weights, signs), 0, constants.max_sign)
    signs = np.clip(np.multiply(constants.weights_in_doubt, signs), 0, constants.max_sign)
    # An honest client that is left out falls behind, and must not be kept out for that.
    return np.asarray(signs * (1 - np.multiply(constants.benefit_of_doubt, 1 - trust[:, None])))


def _trust(levels: Floats, faulty: int, constants: SieveConstants) -> Floats:
    """At most `faulty` clients lose any."""
    trust = np.clip((constants.excluded_at - levels) / (constants.excluded_at - 1), 0, 1)
    trust[trust < constants.min_trust] = 0
    trust[np.argsort(levels, kind="stable")[: len(levels) - faulty]] = 1
    return trust

"""Chooses which samples to withdraw. The limits are the client's own: no server can lift them."""

import math
from collections import Counter, defaultdict

import numpy as np

from fedsieve.client.ledger import Ledger
from fedsieve.common.data import Samples
from fedsieve.common.data.samples import Ids
from fedsieve.common.scores import Floats


def choose_withdrawals(
    ledger: Ledger, scores: Floats, *, requested: Ids, share: float, budget: float
) -> Ids:
    """The keys of the `requested` shadow samples, and of the training set's top `share` by score.

    At most `budget` of the client's own samples ever go, and at most half of any class. Copies go
    together, as do a user's records. A planted sample is spared whenever an own sample in its place
    would be, or the sealed samples would show a protection that the client's data does not get.
    """
    own, training = ledger.own[~ledger.is_held_out], ledger.training_set()
    gone, room = np.isin(own.keys, ledger.withdrawn), room_left(ledger, budget)
    class_room = Counter({label: n // 2 for label, n in Counter(_classes(own)).items()})
    class_room.subtract(_classes(own[gone]))
    owned, trained = _classes_by_key(own[~gone]), _classes_by_key(training)
    chosen: set[int] = set()

    def take(key: int) -> bool:
        nonlocal room
        needs = Counter(owned.get(key) or trained[key])
        if key in chosen or needs.total() > room:
            return False
        if any(count > class_room.get(label, room) for label, count in needs.items()):
            return False
        chosen.add(key)
        room -= len(owned.get(key, ()))
        class_room.subtract(owned.get(key, ()))
        return True

    for key in np.intersect1d(requested, training.keys).tolist():
        if key in owned:
            take(key)
        else:
            chosen.add(key)  # the server's sample, and so the server's decision
    quota = math.ceil(share * len(training))
    ranking = training.keys[np.argsort(-scores, kind="stable")].tolist()
    for key in dict.fromkeys(ranking):
        if quota <= 0 or room <= 0:
            break
        if take(key):
            quota -= len(trained[key])
    return np.array(sorted(chosen), dtype=np.int64)


def room_left(ledger: Ledger, budget: float) -> int:
    own = ledger.own.keys[~ledger.is_held_out]
    return max(0, math.floor(budget * len(own) + 1e-9) - int(np.isin(own, ledger.withdrawn).sum()))


def rate_keeping_weights(ledger: Ledger) -> Floats | None:
    """For the training set, so that each class counts for as much as before any withdrawal."""
    if not len(ledger.withdrawn) or ledger.own.y.dtype.kind == "f":
        return None
    before, now = np.append(ledger.members().y, ledger.planted.y), ledger.training_set().y
    weights = np.bincount(before)[now] / np.bincount(now)[now]
    return np.asarray(weights / weights.mean())


def _classes(samples: Samples) -> list[int]:
    """Numbers to predict all count as one class."""
    return [0] * len(samples) if samples.y.dtype.kind == "f" else list(samples.y.tolist())


def _classes_by_key(samples: Samples) -> dict[int, list[int]]:
    found = defaultdict(list)
    for key, label in zip(samples.keys.tolist(), _classes(samples), strict=True):
        found[key].append(label)
    return dict(found)

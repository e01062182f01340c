"""Chooses which samples to withdraw. The limits are the client's own: no server can lift them."""

import math
from collections import Counter

import numpy as np

from fedsieve.client.ledger import Ledger
from fedsieve.common.data.samples import Ids
from fedsieve.common.scores import Floats


def choose_withdrawals(
    ledger: Ledger, scores: Floats, *, requested: Ids, share: float, budget: float
) -> Ids:
    """The `requested` shadow samples, and the top `share` by score of the training set.

    At most `budget` of the client's own samples ever go, and at most half of any class. Copies go
    together. A planted sample is spared whenever an own sample in its place would be, or the
    sealed samples would show a protection that the client's data does not get.
    """
    own, training = ledger.own, ledger.training_set()
    gone = np.isin(own.ids, ledger.withdrawn)
    room = math.floor(budget * len(own) + 1e-9) - int(gone.sum())
    class_room = Counter({label: n // 2 for label, n in Counter(own.y.tolist()).items()})
    class_room.subtract(own.y[gone].tolist())
    own_copies = Counter(own.ids[~gone].tolist())
    label_of = dict(zip(training.ids.tolist(), training.y.tolist(), strict=True))
    chosen: set[int] = set()

    def take(sample: int) -> bool:
        nonlocal room
        label, copies = label_of[sample], own_copies[sample]
        limit = min(room, class_room.get(label, room))
        if sample in chosen or limit < max(1, copies):
            return False
        chosen.add(sample)
        room -= copies
        if copies:
            class_room[label] -= copies
        return True

    for sample in np.intersect1d(requested, training.ids).tolist():
        if own_copies[sample]:
            take(sample)
        else:
            chosen.add(sample)  # the server's sample, and so the server's decision
    quota = math.ceil(share * len(training))
    for sample in training.ids[np.argsort(-scores, kind="stable")].tolist():
        if quota <= 0:
            break
        if take(sample):
            quota -= max(1, own_copies[sample])
    return np.array(sorted(chosen), dtype=np.int64)

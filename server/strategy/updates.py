"""Stock clients' weights as updates, which a rule can judge as it does gradients."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import Tensor

from fedsieve.common.storage.files import Arrays
from fedsieve.server.rules.clipping import norm_limit, shrinking

_LEAST_UPDATE = 1e-5


@dataclass(frozen=True)
class UpdateLayout:
    """Between named weights and their update: one vector that points as a gradient does."""

    sent: Arrays
    keys: Sequence[str]

    def update(self, weights: Arrays) -> Tensor:
        dtype = np.result_type(np.float32, *(self.sent[key].dtype for key in self.keys))
        with np.errstate(over="ignore"):  # the rule leaves out what is not finite
            parts = [np.subtract(self.sent[key], weights[key], dtype=dtype) for key in self.keys]
        return torch.from_numpy(np.concatenate(list(map(np.ravel, parts))))

    def weights(self, update: Tensor, like: Arrays) -> Arrays:
        parts = torch.split(update, [self.sent[key].size for key in self.keys])
        return {
            key: np.asarray(self.sent[key] - part.numpy().reshape(like[key].shape), like[key].dtype)
            for key, part in zip(self.keys, parts, strict=True)
        }


@dataclass(frozen=True)
class TrainedAnchor:
    trained: Iterable[ArrayRecord]
    layout: UpdateLayout

    def whole(self) -> None:
        """`Sieve` takes the anchor class by class."""

    def by_class(self) -> Iterator[Tensor]:
        for weights in self.trained:
            yield self.layout.update({key: weights[key].numpy() for key in self.layout.keys})[None]


def size_allowance(updates: Tensor, capped: np.ndarray[Any, Any], faulty: int) -> Tensor:
    """A client with far more data takes more steps, and must not be called an outlier for that.

    So its update is shortened as its count was, down to the usual bound. A liar gains nothing: it
    could have sent the shorter update itself.
    """
    norms = updates.double().norm(dim=1).nan_to_num(torch.inf).numpy()
    with np.errstate(invalid="ignore"):
        factors = np.maximum(capped, shrinking(norms, norm_limit(norms, faulty)))
    return torch.from_numpy(factors).to(updates)[:, None]


def for_dp_wrapper(kept: list[tuple[int, Tensor]], asked: int) -> list[tuple[int, Tensor]]:
    """Flower sizes its noise for a mean over all who were asked.

    So whoever is left out stays in the mean, as a trusted reply that changes next to nothing.
    """
    absent = [
        (row, torch.zeros_like(update)) for row, update in islice(cycle(kept), asked - len(kept))
    ]
    for _, update in kept + absent:
        if update.abs().max() < _LEAST_UPDATE:  # Flower divides by its norm
            update[0] = _LEAST_UPDATE
    return kept + absent

"""Recommendation, with a model that holds nothing of any user's own."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsieve.common.data import Samples
from fedsieve.common.models import Factors
from fedsieve.common.task.built_in import SchemaTask
from fedsieve.common.task.losses import class_logits

# How many ratings' worth of belief that a user is ordinary.
_RIDGE = 3.0
_TRAITS, _TRAIT_WEIGHT = 8, 0.3
# A class's logit moves about twice as far as its probability is off.
_LOGIT_STEP = 2
_HISTORY_PER_SAMPLE = 16


@dataclass(frozen=True, kw_only=True)
class RecommenderTask(SchemaTask):
    """A user's bias and tastes are fitted afresh, by ridge regression on their known records.

    Those are in `history`. Without one, they are the user's other records among the samples.
    """

    history: Samples | None = None
    evaluation_batch_size = 2**16  # each batch fits its users again

    def item(self, samples: Samples, row: int, *, training: bool) -> Any:
        return tuple(part[0] for part in super().batch(samples, np.array([row]), training=training))

    def batch(self, samples: Samples, rows: np.ndarray[Any, Any], *, training: bool) -> Any:
        """The samples and their labels, and then what is known of their users."""
        known = samples if self.history is None else self.history
        users, whose = np.unique(samples.keys[rows], return_inverse=True)
        found = np.flatnonzero(np.isin(known.keys[known.units.first], users)[known.units.index])
        if training:
            found = found[~np.isin(found, rows)]
            found = found[torch.randperm(len(found))[: _HISTORY_PER_SAMPLE * len(rows)].numpy()]
        owners = np.searchsorted(users, known.keys[found])
        is_among_known = np.full(len(rows), self.history is None and not training)
        return (
            *super().batch(samples, rows, training=training),
            *super().batch(known, found, training=False),
            *map(torch.from_numpy, (whose, owners, is_among_known)),
        )

    def outputs(self, model: nn.Module, batch: Any) -> Tensor:
        assert isinstance(model, Factors)
        x, y, known_x, known_y, whose, owners, is_among_known = batch
        outputs, traits = _with_traits(model, x)
        with torch.no_grad():
            known_outputs, known_traits = _with_traits(model, known_x)
            gram, moments = (
                part.new_zeros(int(whose.max()) + 1, *part.shape[1:]).index_add_(0, owners, part)
                for part in _products(known_traits, _residuals(known_outputs, known_y))
            )
            gram, moments = gram[whose] + _RIDGE * torch.eye(_TRAITS + 1).to(gram), moments[whose]
            if is_among_known.any():  # no record may help to predict itself
                own_gram, own_moments = _products(traits, _residuals(outputs, y))
                gram, moments = gram - own_gram, moments - own_moments
            terms = torch.linalg.solve(gram, moments)
        return outputs + torch.einsum("nt,nto->no", traits, terms)

    def joint_length(self, counts: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """A user's records are of different items, so their gradients are at right angles."""
        return np.asarray(np.sqrt(counts))


def _with_traits(model: Factors, x: Tensor) -> tuple[Tensor, Tensor]:
    """The first trait is always 1, for the user's bias."""
    outputs, factors = model.with_factors(x)
    return outputs, nn.functional.pad(_TRAIT_WEIGHT * factors[:, :_TRAITS], (1, 0), value=1)


def _residuals(outputs: Tensor, labels: Tensor) -> Tensor:
    if labels.is_floating_point():
        return labels[:, None] - outputs
    chances = class_logits(outputs).softmax(dim=1)
    return _LOGIT_STEP * (nn.functional.one_hot(labels, chances.shape[1]) - chances)


def _products(traits: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
    return traits[:, :, None] * traits[:, None], traits[:, :, None] * residuals[:, None]

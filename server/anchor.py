"""The server's own gradients, on the small slice of data that it holds."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedsieve.common.data import Samples
from fedsieve.common.errors import RunError
from fedsieve.common.files import Arrays
from fedsieve.common.learner import Learner, Work
from fedsieve.common.scores import Mask
from fedsieve.common.task import Loss, outputs_of

# Each class costs a backward pass and a gradient's memory in every round.
_MAX_CLASSES = 32


class Anchor:
    """`weights` gives the model's current ones."""

    def __init__(
        self, model: nn.Module, samples: Samples, loss: Loss, weights: Callable[[], Arrays]
    ) -> None:
        self.momentum: Tensor | None = None
        model = copy.deepcopy(model)  # so that these samples never touch its running statistics
        self._whole = Learner(model, samples, name="anchor", loss=loss)
        self._classes = [
            Learner(model, samples[rows], name="anchor", loss=loss) if rows.any() else None
            for rows in _class_masks(model, samples)
        ]
        self._weights = weights
        self._latest: Work | None = None
        self._by_class: tuple[Work, Tensor] | None = None

    def gradient(self, work: Work) -> Tensor:
        """Averaged over the rounds, as the clients' gradients are."""
        if self.momentum is None or self._latest != work:
            self._whole.flat.load(self._weights())
            self.momentum, self._latest = _full_batch(self._whole, work, self.momentum), work
        return self.momentum

    def by_class(self, work: Work) -> Tensor | None:
        """What a client with only one class would send, for each. Zeros for a class not held."""
        if not self._classes:
            return None
        if self._by_class is None or self._by_class[0] != work:
            flat, weights = self._whole.flat, self._weights()
            raw = work.model_copy(update={"momentum": 0.0})
            rows = torch.zeros(
                len(self._classes),
                len(weights["trainable"]),
                dtype=flat.dtype,
                device=self._whole.device,
            )
            flat.load(weights)
            for row, learner in zip(rows, self._classes, strict=True):
                if learner:
                    row.copy_(_full_batch(learner, raw))
                    flat.load(weights if work.local_steps > 1 else {})
            self._by_class = work, rows
        return self._by_class[1]


def _full_batch(learner: Learner, work: Work, previous: Tensor | None = None) -> Tensor:
    size = max(2, len(learner.samples))  # BatchNorm refuses a batch of one
    gradient = learner.gradient(
        work.model_copy(update={"batch_size": size, "noise_multiplier": 0}), previous
    )
    if not gradient.sum().isfinite():
        raise RunError("training diverged: lower the learning rate")
    return gradient


def _class_masks(model: nn.Module, samples: Samples) -> list[Mask]:
    """None unless the model is a classifier, of few enough classes."""
    labels = samples.y
    if labels.ndim != 1 or labels.dtype.kind != "i":
        return []
    count = max(outputs_of(model, samples.x[:1]).numel(), labels.max() + 1)
    return [labels == label for label in range(count)] if count <= _MAX_CLASSES else []

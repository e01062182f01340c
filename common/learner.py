"""Computes a gradient from samples. Clients, the anchor and reference models all use it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsieve.common.data import Samples
from fedsieve.common.messages import RunId
from fedsieve.common.seeds import generator
from fedsieve.common.settings import Recipe
from fedsieve.common.task import Loss, cross_entropy, seeded
from fedsieve.common.weights import FlatModel, flatten


class Work(Recipe):
    """One round's instruction. With the learner's name, it fixes the batches."""

    seed: int = 0
    cycle: int = 0
    round: int = 1
    learning_rate: float = 0.0
    """The size of local steps."""
    run: RunId = "0" * 16


class Learner:
    def __init__(
        self, model: nn.Module, samples: Samples, *, name: str, loss: Loss = cross_entropy
    ) -> None:
        if not len(samples):
            raise ValueError(f"{name} has no samples")
        self.flat = FlatModel(model)
        self.samples = samples
        self.name = name
        self.loss = loss
        self._shuffled: tuple[tuple[int, int, int], NDArray[np.int64]] | None = None

    def gradient(self, work: Work, previous: Tensor | None = None) -> Tensor:
        """The running average of the gradient at the model's current weights.

        Several local steps give the sum of the gradients along their path, and move the weights.
        """
        self.flat.model.train()
        parameters, total = self.flat.trainable, None
        with seeded(work.seed, work.cycle, work.round, self.name):
            for step in range(work.local_steps):
                gradients = self._batch_gradients(self._batch(work, step))
                flat = flatten(gradients, self.flat.dtype)
                total = flat if total is None else total.add_(flat)
                if step + 1 < work.local_steps:
                    for parameter, gradient in zip(parameters, gradients, strict=True):
                        parameter.detach().sub_(gradient, alpha=work.learning_rate)
        assert total is not None
        total.mul_(1 - work.momentum)
        return total if previous is None else total.add_(previous, alpha=work.momentum)

    def _batch_gradients(self, rows: NDArray[np.int64]) -> list[Tensor]:
        x, y = torch.from_numpy(self.samples.x[rows]), torch.from_numpy(self.samples.y[rows])
        loss = self.loss(self.flat.model(x), y).mean()
        gradients = torch.autograd.grad(loss, self.flat.trainable, materialize_grads=True)
        return [gradient.to_dense() for gradient in gradients]

    def _batch(self, work: Work, step: int) -> NDArray[np.int64]:
        """The next rows of an endless series of shuffles, so that every batch is full."""
        start = ((work.round - 1) * work.local_steps + step) * work.batch_size
        end, count = start + work.batch_size, len(self.samples)
        return np.concatenate(
            [
                self._shuffle(work, epoch)[max(0, start - epoch * count) : end - epoch * count]
                for epoch in range(start // count, (end - 1) // count + 1)
            ]
        )

    def _shuffle(self, work: Work, epoch: int) -> NDArray[np.int64]:
        key = work.seed, work.cycle, epoch
        if self._shuffled is None or self._shuffled[0] != key:
            self._shuffled = key, generator(*key, self.name).permutation(len(self.samples))
        return self._shuffled[1]

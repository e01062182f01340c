"""Computes a gradient from samples. Clients, the anchor and reference models all use it."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from fedsieve.common.data import Samples
from fedsieve.common.protocol.messages import MAX_FOLD_MODELS, RunId
from fedsieve.common.protocol.weights import FlatModel, copy_of, flatten
from fedsieve.common.robust import MAX_SIZE_RATIO
from fedsieve.common.scores import Floats
from fedsieve.common.seeds import generator
from fedsieve.common.settings import PrivateRecipe, Treatment
from fedsieve.common.task import Task
from fedsieve.common.task.built_in import ArrayTask
from fedsieve.common.task.devices import device_of, on_device, seeded
from fedsieve.common.task.evaluation import one_each
from fedsieve.common.task.losses import Loss, usual_loss
from fedsieve.common.task.privacy import check_bound, clipped_sum, noised, poisson_batch

_NORMS = 15
# That is the loss where half of a standardised number's variance is left.
_NOISY_DECAY, _NOISY_LOSS = 5, 0.25


class Assignment(PrivateRecipe):
    """One round's instruction. With the learner's name, it fixes the batches."""

    seed: int = 0
    cycle: int = 0
    round: int = 1
    learning_rate: float = 0.0
    """The size of local steps."""
    run: RunId = "0" * 16
    folds: list[Annotated[int, Field(ge=0, lt=MAX_FOLD_MODELS)]] = []
    """The fold models that the weights hold, one after another. Empty for the model itself."""
    fold_count: int = Field(4, ge=2, le=4)
    request: str = ""
    """Stays the same only when the server asks again for the very same gradient."""


class Learner:
    """Turns one party's samples into gradients of a model.

    Args:
        model: Its weights are those at which each gradient is taken.
        samples: From `Samples.of`, or from a task's `samples`.
        name: Tells this party's batches from another's.
        loss: From a batch's outputs and labels to one loss for each sample.
        task: In place of `loss`, for samples that are not one array.
        treatment: Limits what any one sample can do. DP-SGD has its own limits, and ignores it.
        weights: How much each sample counts. By default, 1. DP-SGD ignores these too.

    >>> learner = Learner(nn.Linear(1, 2), Samples.of([[np.float32(1)]], [0]), name="north")
    >>> learner.gradient(Assignment()).shape
    torch.Size([4])
    """

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        *,
        name: str,
        loss: Loss = usual_loss,
        task: Task | None = None,
        treatment: Treatment | None = None,
        weights: Floats | None = None,
    ) -> None:
        if not len(samples):
            raise ValueError(f"{name} has no samples")
        self.flat = FlatModel(model)
        self.device = device_of(model)
        self.samples = samples
        self.name = name
        self.task = task or ArrayTask(loss)
        self.treatment = treatment or Treatment()
        self._weights = _sample_weights(self.task, samples, self.treatment, weights)
        self._rows = np.arange(len(samples))
        times = len(samples) // (self.treatment.usual_size or len(samples))
        self._batches_at_once = int(np.clip(times, 1, MAX_SIZE_RATIO))
        self.loss: float | None = None
        """The mean over the latest batch. DP-SGD gives none, since it has no noise on it."""
        self._is_bounded = False
        self._shuffled: tuple[tuple[int, int, int], NDArray[np.int64]] | None = None

    def of_part(self, rows: NDArray[np.int64], name: str) -> Self:
        """One with a model of its own, for these rows. The samples are shared, not copied."""
        part = copy.copy(self)
        part.flat, part.name = FlatModel(copy_of(self.flat.model)), name
        part._rows, part._shuffled = rows, None
        return part

    def gradient(
        self, work: Assignment, previous: Tensor | None = None, *, stop_at: float = 0
    ) -> Tensor:
        """The running average of the gradient at the model's current weights.

        Several local steps give the sum of the gradients along their path, and move the weights.
        They end early if the gradient falls to the share `stop_at` of the first.
        """
        self.flat.model.train()
        parameters, total, enough = self.flat.trainable, None, 0.0
        with seeded(work.seed, work.cycle, work.round, self.name):
            for step in range(work.local_steps):
                gradients = (
                    self._private(work) if work.noise_multiplier else self._plain(work, step)
                )
                gradients = shrunk(gradients, parameters, self.decay(work, self.loss))
                flat = flatten(gradients, self.flat.dtype)
                if stop_at and total is None:
                    enough = stop_at * float(flat.norm())
                total = flat if total is None else total.add_(flat)
                if stop_at and flat.norm() < enough:
                    break
                if step + 1 < work.local_steps:
                    for parameter, gradient in zip(parameters, gradients, strict=True):
                        parameter.detach().sub_(gradient, alpha=work.learning_rate)
        assert total is not None
        total.mul_(1 - work.momentum)
        return total if previous is None else total.add_(previous.to(total), alpha=work.momentum)

    def _plain(self, work: Assignment, step: int) -> list[Tensor]:
        model, rows = self.flat.model, self.next_rows(work, step)
        if limit := self.treatment.clip:
            weigh = partial(self.weigh, work, rows)
            sums = clipped_sum(model, self._losses, rows, limit, weigh)
            return [total.div_(len(rows)) for total in sums]
        losses = self._losses(model, rows)
        if self._weights is not None or self.treatment.bound:
            losses = losses * self.weigh(work, rows, losses.detach())
        gradients = torch.autograd.grad(losses.mean(), self.flat.trainable, materialize_grads=True)
        return [gradient.to_dense() for gradient in gradients]

    def weigh(self, work: Assignment, rows: NDArray[np.int64], losses: Tensor) -> Tensor:
        """How much each sample of a batch counts. There may be a row of each for several models."""
        power = self.treatment.bound * min(1, work.round / max(1, self.treatment.warm_up))
        weights = (-power * losses).softmax(dim=-1) * losses.shape[-1]
        if self._weights is None:
            return weights
        return weights * torch.from_numpy(self._weights[rows]).to(weights)

    def decay(self, work: Assignment, loss: float | None) -> float:
        """The better a number can be predicted, the less noise there is to overfit."""
        if loss is None or self.samples.y.dtype.kind != "f":
            return work.shrinkage
        return work.shrinkage * _NOISY_DECAY * min(1, abs(loss) / _NOISY_LOSS) ** 2

    def usual_norm(self) -> float | None:
        """The median length of one sample's gradient. None if gradients cannot be clipped."""
        try:
            clipped_sum(self.flat.model.train(), self._losses, self.next_rows(Assignment()), 1)
        except Exception:  # Opacus's hooks fail in many ways
            return None
        alone = (Assignment(batch_size=1, momentum=0, round=i + 1) for i in range(_NORMS))
        return float(np.median([self.gradient(work).norm().item() for work in alone])) or None

    def _private(self, work: Assignment) -> list[Tensor]:
        """DP-SGD. The divisor is the expected batch size, since the real one is a secret."""
        if not self._is_bounded:
            check_bound(self.flat.model, self._losses, len(self.samples))
            self._is_bounded = True
        rows = self._rows[poisson_batch(len(self._rows), work.batch_size)]
        limit = work.max_grad_norm
        if len(rows):
            sums = clipped_sum(self.flat.model, self._losses, rows, limit)
        else:
            sums = [torch.zeros_like(parameter) for parameter in self.flat.trainable]
        self.loss = None
        spread, size = work.noise_multiplier * limit, min(work.batch_size, len(self._rows))
        return [noised(total, spread).div_(size) for total in sums]

    def _losses(self, model: nn.Module, rows: NDArray[np.int64]) -> Tensor:
        batch = on_device(self.task.batch(self.samples, rows, training=True), self.device)
        losses = one_each(self.task.losses(model, batch), len(rows))
        self.loss = losses.mean().item()
        return losses

    def next_rows(self, work: Assignment, step: int = 0) -> NDArray[np.int64]:
        """The next rows of an endless series of shuffles, so that every batch is full."""
        size = work.batch_size * self._batches_at_once
        start = ((work.round - 1) * work.local_steps + step) * size
        end, count = start + size, len(self._rows)
        return np.concatenate(
            [
                self._shuffle(work, epoch)[max(0, start - epoch * count) : end - epoch * count]
                for epoch in range(start // count, (end - 1) // count + 1)
            ]
        )

    def _shuffle(self, work: Assignment, epoch: int) -> NDArray[np.int64]:
        key = work.seed, work.cycle, epoch
        if self._shuffled is None or self._shuffled[0] != key:
            self._shuffled = key, generator(*key, self.name).permutation(self._rows)
        return self._shuffled[1]


def shrunk(gradients: list[Tensor], parameters: Sequence[Tensor], decay: float) -> list[Tensor]:
    """Adds the pull towards zero. A bias gets none, or a rare class would seem commoner.

    It is added here, so that a rule judges the whole step, and honest gradients cancel at its end.
    """
    pairs = zip(gradients, parameters, strict=True)
    return [g.add(p.detach(), alpha=decay) if decay and p.ndim > 1 else g for g, p in pairs]


def _sample_weights(
    task: Task, samples: Samples, treatment: Treatment, given: Floats | None
) -> Floats | None:
    """None where every sample counts as 1."""
    weights = np.ones(len(samples)) if given is None else given
    if treatment.class_weights:
        weights = weights * np.take(treatment.class_weights, samples.y, mode="clip")
    if treatment.clip and samples.users is not None:
        sizes = np.bincount(samples.units.index)
        weights = weights * sizes.mean() / task.joint_length(sizes)[samples.units.index]
    return None if (weights == 1).all() else weights

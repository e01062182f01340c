"""The server's own gradients, on the small slice of data that it holds."""

import logging
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from fedsieve.common.data import Samples
from fedsieve.common.errors import RunError
from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.protocol.weights import changing_state, copy_of
from fedsieve.common.task import Task

log = logging.getLogger(__name__)

# Each class costs a backward pass in every round.
_MAX_CLASSES = 32
_MAX_VALUES_AT_ONCE = 2**24
# Local steps on one class alone soon leave nothing to learn, and the rest would add little.
_STOP_AT = 0.05


class Anchor:
    def __init__(self, model: nn.Module, samples: Samples, task: Task) -> None:
        self.momentum: Tensor | None = None
        self._model = model
        model = copy_of(model)  # so that these samples never touch its running statistics
        self._whole = Learner(model, samples, name="anchor", task=task)
        count = task.strata(model, samples)
        parts = (samples[samples.y.reshape(-1) == label] for label in range(count))
        self._classes = [
            Learner(model, part, name="anchor", task=task) if part else None
            for part in (parts if 2 <= count <= _MAX_CLASSES else ())
        ]
        self._said_unused = False
        self._work = Assignment()
        self._is_averaged = False
        self._by_class: Tensor | None = None

    def begin_round(self, work: Assignment) -> None:
        if work != self._work:
            self._work, self._is_averaged, self._by_class = work, False, None

    def whole(self) -> Tensor:
        """Averaged over the rounds, as the clients' gradients are."""
        if self.momentum is None or not self._is_averaged:
            self._catch_up()
            self.momentum = _full_batch(self._whole, self._work, self.momentum)
            self._is_averaged = True
        return self.momentum

    def by_class(self) -> Iterable[Tensor]:
        """What a client with only one class would send, for each. Zeros for a class not held.

        A large model's come one at a time, so that they are never in memory together.
        """
        if not self._classes and not self._said_unused:
            self._said_unused = True
            log.warning(
                "The rule has no use for the anchor: it needs labels, or a Task's strata, of 2 to "
                "%d classes",
                _MAX_CLASSES,
            )
        (size,) = self._whole.flat.layout["trainable"][1]
        if not 0 < size * len(self._classes) <= _MAX_VALUES_AT_ONCE:
            return (row[None] for row in self._rows(self._work))
        if self._by_class is None:
            self._by_class = torch.stack(list(self._rows(self._work)))
        return [self._by_class]

    def _rows(self, work: Assignment) -> Iterator[Tensor]:
        raw, flat = work.model_copy(update={"momentum": 0.0}), self._whole.flat
        for index, learner in enumerate(self._classes):
            if index == 0 or work.local_steps > 1:
                self._catch_up()
            if learner:
                yield _full_batch(learner, raw, stop_at=_STOP_AT if work.local_steps > 1 else 0)
            else:
                yield flat.trainable[0].new_zeros(flat.layout["trainable"][1], dtype=flat.dtype)

    def _catch_up(self) -> None:
        self._whole.flat.model.load_state_dict(changing_state(self._model), strict=False)


def _full_batch(
    learner: Learner, work: Assignment, previous: Tensor | None = None, stop_at: float = 0
) -> Tensor:
    size = max(2, len(learner.samples))  # BatchNorm refuses a batch of one
    gradient = learner.gradient(
        work.model_copy(update={"batch_size": size, "noise_multiplier": 0}),
        previous,
        stop_at=stop_at,
    )
    if not gradient.sum().isfinite():
        raise RunError("training diverged: lower the learning rate")
    return gradient

"""Runs a task's model on samples, a batch at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedsieve.common.data import Samples
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.scores import Floats
from fedsieve.common.task.base import Task
from fedsieve.common.task.devices import device_of, on_device
from fedsieve.common.task.losses import main_output


def batches_of(task: Task, model: nn.Module, samples: Samples) -> Iterator[Any]:
    """For evaluation, in which it puts the model."""
    model.eval()
    for start in range(0, len(samples), task.evaluation_batch_size):
        rows = np.arange(start, min(start + task.evaluation_batch_size, len(samples)))
        yield on_device(task.batch(samples, rows, training=False), device_of(model))


@torch.no_grad()
def errors_of(task: Task, model: nn.Module, samples: Samples) -> Floats:
    parts = [task.errors(model, batch).cpu() for batch in batches_of(task, model, samples)]
    errors = torch.cat(parts) if parts[0].ndim else parts[0]
    return one_each(errors, len(samples)).double().numpy()


@torch.no_grad()
def outputs_of(task: Task, model: nn.Module, samples: Samples) -> Tensor:
    batches = batches_of(task, model, samples)
    return torch.cat([main_output(task.outputs(model, batch)).cpu() for batch in batches]).double()


@torch.no_grad()
def metrics_of(task: Task, model: nn.Module, test: Samples) -> dict[str, float]:
    metrics = task.metrics(model.eval(), batches_of(task, model, test))
    if not all(math.isfinite(value) for value in metrics.values()):
        raise RunError("training diverged: lower the learning rate")
    return {str(name): float(value) for name, value in metrics.items()}


def one_each(losses: Tensor, count: int) -> Tensor:
    if losses.shape != (count,):
        raise InputError(
            f"a loss or error function must return one value per sample, not {tuple(losses.shape)}"
        )
    return losses


class TrainingSet(Dataset[Any]):
    """Samples as a torch Dataset, for a user's own training loop."""

    def __init__(self, task: Task, samples: Samples) -> None:
        self._task, self._samples = task, samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._task.item(self._samples, range(len(self))[index], training=True)

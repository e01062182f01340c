"""A model's outputs and errors on samples, a batch at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fedsieve.common.data import Samples
from fedsieve.common.data.rows import Array
from fedsieve.common.scores import Floats
from fedsieve.common.task.devices import batch_of, device_of
from fedsieve.common.task.losses import Loss, converted, losses_of, main_output, usual_loss

_EVALUATION_BATCH = 1024


@torch.no_grad()
def outputs_of(model: nn.Module, x: Array) -> Tensor:
    """In float64, where the losses of confident predictions still differ from zero."""
    parts = [main_output(outputs).cpu() for _, outputs in _evaluated(model, x)]
    return torch.cat(parts).double()


def _evaluated(model: nn.Module, x: Array) -> Iterator[tuple[slice, Any]]:
    model.eval()
    for start in range(0, len(x), _EVALUATION_BATCH):
        rows = slice(start, start + _EVALUATION_BATCH)
        yield rows, model(batch_of(x, rows, device_of(model)))


@torch.no_grad()
def errors_of(model: nn.Module, samples: Samples, error: Loss = usual_loss) -> Floats:
    """In float64 where `error` allows it. One that holds weights of its own may not."""
    parts = []
    for rows, outputs in _evaluated(model, samples.x):
        labels = torch.from_numpy(samples.y[rows])
        try:
            parts.append(losses_of(error, converted(outputs, lambda t: t.cpu().double()), labels))
        except RuntimeError:
            parts.append(losses_of(error, outputs, labels.to(device_of(model))).cpu())
    return torch.cat(parts).double().numpy()

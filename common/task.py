"""What is being learned: a model for a schema, and its per-sample loss."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsieve.common.data import Samples, Schema
from fedsieve.common.data.rows import Array
from fedsieve.common.errors import InputError
from fedsieve.common.models import MODELS
from fedsieve.common.plugins import resolve
from fedsieve.common.scores import Floats
from fedsieve.common.seeds import derive_seed
from fedsieve.common.settings import DEVICES

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's outputs and labels to one error per sample."""

_EVALUATION_BATCH = 1024
_MIN_SIZE_FOR_THREADS = 500_000


def cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(outputs, labels, reduction="none")


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Halved, which makes it a Gaussian's negative log-likelihood, as the audit's scores expect."""
    return (outputs.reshape(targets.shape) - targets).square() / 2


def usual_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    return (squared_error if labels.is_floating_point() else cross_entropy)(outputs, labels)


def find_loss(name: str) -> Loss:
    return resolve(name, {"auto": usual_loss}, "loss")


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(DEVICES, name):
        raise InputError(f"unknown device {name!r}: use cpu, cuda, cuda:N or auto")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device is {name}, but torch finds {torch.cuda.device_count()} CUDA devices"
        )
    return device


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def build_model(name: str, schema: Schema, *seed: int | str, device: str = "cpu") -> nn.Module:
    """A new model whose initial weights depend only on `seed`."""
    builder: Callable[[Schema], nn.Module] = resolve(name, MODELS, "model")
    with seeded(*seed):
        return builder(schema).to(find_device(device))


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Fix torch's randomness for a block, without disturbing the caller's."""
    # CUDA has no generators until it is first used.
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@torch.no_grad()
def outputs_of(model: nn.Module, x: Array) -> Tensor:
    """In float64, where the losses of confident predictions still differ from zero."""
    model.eval()
    starts, device = range(0, len(x), _EVALUATION_BATCH), device_of(model)
    batches = (batch_of(x, slice(start, start + _EVALUATION_BATCH), device) for start in starts)
    return torch.cat([model(batch) for batch in batches]).cpu().double()


def batch_of(x: Array, rows: NDArray[np.int64] | slice, device: torch.device) -> Tensor:
    return torch.from_numpy(np.asarray(x[rows])).to(device)


def use_threads(model: nn.Module) -> None:
    """A small model's operations take less time than handing them to other threads would."""
    if sum(parameter.numel() for parameter in model.parameters()) < _MIN_SIZE_FOR_THREADS:
        torch.set_num_threads(1)


def check_fit(model: nn.Module, samples: Samples, loss: Loss) -> None:
    """So that a model that does not suit the data is named as the cause."""
    try:
        errors_of(model, samples[np.unique(samples.y, return_index=True)[1][-2:]], loss)
    except (RuntimeError, IndexError, TypeError) as error:
        raise InputError(
            f"the model does not fit these labels and samples of {samples.x.shape[1:]}: {error}"
        ) from error


def errors_of(model: nn.Module, samples: Samples, error: Loss = usual_loss) -> Floats:
    errors = error(outputs_of(model, samples.x), torch.from_numpy(samples.y))
    if errors.shape != (len(samples),):
        raise InputError(
            f"a loss or error function must return one value per sample, not {tuple(errors.shape)}"
        )
    return errors.double().numpy()

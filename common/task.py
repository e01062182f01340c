"""What is being learned: a model for a schema, and its per-sample loss."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsieve.common.data import Samples, Schema
from fedsieve.common.errors import InputError
from fedsieve.common.plugins import resolve
from fedsieve.common.scores import Floats
from fedsieve.common.seeds import derive_seed

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's outputs and labels to one error per sample."""

_EVALUATION_BATCH = 1024
_MIN_SIZE_FOR_THREADS = 500_000


def cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(outputs, labels, reduction="none")


def linear(schema: Schema) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(schema.shape), len(schema.classes)))


def mlp(schema: Schema) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(schema.shape), 128),
        nn.ReLU(),
        nn.Linear(128, len(schema.classes)),
    )


def cnn(schema: Schema) -> nn.Module:
    shape = schema.shape if len(schema.shape) == 3 else (1, *schema.shape)
    if len(shape) != 3 or min(shape[1:]) < 5:
        raise InputError(
            "the model cnn needs images of at least 5×5, shaped (height, width) or "
            f"(channels, height, width), not {schema.shape}"
        )
    return nn.Sequential(
        nn.Flatten(),
        nn.Unflatten(1, shape),
        nn.Conv2d(shape[0], 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * math.ceil(shape[1] / 4) * math.ceil(shape[2] / 4), len(schema.classes)),
    )


MODELS = {"mlp": mlp, "cnn": cnn, "linear": linear}


def build_model(name: str, schema: Schema, *seed: int | str) -> nn.Module:
    """A new model whose initial weights depend only on `seed`."""
    builder = resolve(name, MODELS, "model")
    with seeded(*seed):
        return builder(schema)


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Fix torch's randomness for a block, without disturbing the caller's."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        torch.set_rng_state(state)


@torch.no_grad()
def outputs_of(model: nn.Module, x: NDArray[np.float32]) -> Tensor:
    """In float64, where the losses of confident predictions still differ from zero."""
    model.eval()
    batches = torch.split(torch.from_numpy(x), _EVALUATION_BATCH)
    return torch.cat([model(batch) for batch in batches]).double()


def use_threads(model: nn.Module, available: int) -> None:
    """A small model's operations take less time than handing them to other threads would."""
    small = sum(parameter.numel() for parameter in model.parameters()) < _MIN_SIZE_FOR_THREADS
    torch.set_num_threads(1 if small else available)


def check_fit(model: nn.Module, samples: Samples) -> None:
    """So that a model that does not suit the data is named as the cause."""
    try:
        errors_of(model, samples[np.unique(samples.y, return_index=True)[1][-2:]])
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"the model does not fit these labels and samples of {samples.x.shape[1:]}: {error}"
        ) from error


def errors_of(model: nn.Module, samples: Samples, error: Loss = cross_entropy) -> Floats:
    errors = error(outputs_of(model, samples.x), torch.from_numpy(samples.y))
    if errors.shape != (len(samples),):
        raise InputError(
            f"the error function must return one value per sample, not {tuple(errors.shape)}"
        )
    return errors.double().numpy()

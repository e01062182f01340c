"""What is being learned: a model for a schema, and its per-sample loss."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsieve.common.adapting import adapt
from fedsieve.common.data import Samples, Schema
from fedsieve.common.data.rows import Array
from fedsieve.common.errors import InputError
from fedsieve.common.models import MODELS
from fedsieve.common.plugins import resolve
from fedsieve.common.scores import Floats
from fedsieve.common.seeds import derive_seed
from fedsieve.common.settings import DEVICES

Loss = Callable[[Any, Tensor], Tensor]
"""From a batch's outputs and labels to one error per sample."""

_EVALUATION_BATCH = 1024
_MIN_SIZE_FOR_THREADS = 500_000


def main_output(outputs: Any) -> Tensor:
    """A model may give more than its prediction, such as an auxiliary head's. That comes first."""
    if isinstance(outputs, Mapping):
        outputs = outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
    main: Tensor = outputs[0] if isinstance(outputs, tuple | list) else outputs
    return main


def converted(outputs: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """With its fractions converted, whether it is one tensor or a plain tuple of them."""
    if type(outputs) is tuple:
        return tuple(converted(part, convert) for part in outputs)
    is_fraction = isinstance(outputs, Tensor) and outputs.is_floating_point()
    return convert(outputs) if is_fraction else outputs


def class_logits(outputs: Tensor) -> Tensor:
    """A single output is the second class's logit, against a first of zero."""
    if outputs.numel() != len(outputs):
        return outputs
    return nn.functional.pad(outputs.reshape(-1, 1), (1, 0))


def cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    labels = labels.reshape(-1) if labels.numel() == len(labels) else labels
    return nn.functional.cross_entropy(class_logits(outputs), labels.long(), reduction="none")


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Halved, which makes it a Gaussian's negative log-likelihood, as the audit's scores expect."""
    return (outputs.reshape(targets.shape) - targets).square() / 2


def usual_loss(outputs: Any, labels: Tensor) -> Tensor:
    loss = squared_error if labels.is_floating_point() else cross_entropy
    return loss(main_output(outputs), labels)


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
        try:
            model = builder(schema).to(find_device(device))
        except InputError:
            raise
        except Exception as error:  # it is the user's code
            raise InputError(f"cannot build the model {name}: {error!r}") from error
        if name not in MODELS or not schema.limit:
            adapt(model, schema)
    return model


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
    parts = [main_output(outputs).cpu() for _, outputs in _evaluated(model, x)]
    return torch.cat(parts).double()


def _evaluated(model: nn.Module, x: Array) -> Iterator[tuple[slice, Any]]:
    model.eval()
    for start in range(0, len(x), _EVALUATION_BATCH):
        rows = slice(start, start + _EVALUATION_BATCH)
        yield rows, model(batch_of(x, rows, device_of(model)))


def batch_of(x: Array, rows: NDArray[np.int64] | slice, device: torch.device) -> Tensor:
    return torch.from_numpy(np.asarray(x[rows])).to(device)


def use_threads(model: nn.Module) -> None:
    """A small model's operations take less time than handing them to other threads would."""
    if sum(parameter.numel() for parameter in model.parameters()) < _MIN_SIZE_FOR_THREADS:
        torch.set_num_threads(1)


def losses_of(loss: Loss, outputs: Any, labels: Tensor) -> Tensor:
    """16-bit outputs are widened first, since they hold too few digits for a loss."""
    losses = loss(converted(outputs, lambda t: t.float() if t.itemsize < 4 else t), labels)
    if losses.shape != (len(labels),):
        raise InputError(
            f"a loss or error function must return one value per sample, not {tuple(losses.shape)}"
        )
    return losses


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

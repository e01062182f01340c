"""Where a model computes, and with what randomness."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fedsieve.common.errors import InputError
from fedsieve.common.seeds import derive_seed
from fedsieve.common.settings import DEVICES

_MIN_SIZE_FOR_THREADS = 500_000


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


def on_device(batch: Any, device: torch.device) -> Any:
    """A batch of any structure. One that is made on the CPU stays as it is."""
    if device.type == "cpu":
        return batch
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: on_device(part, device) for key, part in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [on_device(part, device) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def use_threads(model: nn.Module) -> None:
    """A small model's operations take less time than handing them to other threads would."""
    if sum(parameter.numel() for parameter in model.parameters()) < _MIN_SIZE_FOR_THREADS:
        torch.set_num_threads(1)

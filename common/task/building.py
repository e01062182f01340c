"""Builds the model that the settings name, ready for the features that it will be given."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError
from fedsieve.common.plugins import resolve
from fedsieve.common.task.devices import find_device, seeded
from fedsieve.common.task.models import MODELS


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
            _adapt(model, schema)
    return model


@torch.no_grad()
def _adapt(model: nn.Module, schema: Schema) -> None:
    """Give lazy layers their sizes, and convert features to a type that the model takes.

    If it takes none, `rehearse` says why, with real samples.
    """
    if (first := next(model.parameters(), None)) is None:
        raise InputError("the model has no parameters")
    # Scaled features are fractions, so only those that are passed on as they are can be tokens.
    given = [torch.float32] if schema.limit else [torch.float32, torch.int64]
    taken, modes = [], {module: module.training for module in model.modules()}
    model.eval()
    for dtype in dict.fromkeys([*given, first.dtype]):
        with contextlib.suppress(Exception):
            model(torch.zeros(2, *schema.shape, dtype=dtype, device=first.device))
            taken.append(dtype)
    for module, mode in modes.items():
        module.training = mode
    if lazy := [name for name, tensor in model.named_parameters() if is_lazy(tensor)]:
        raise InputError(
            f"the lazy {lazy[0]} gets no size from samples of {schema.shape}: give it one yourself"
        )
    if taken and not set(given) <= set(taken):
        model.register_forward_pre_hook(partial(_convert, taken))


def _convert(
    taken: list[torch.dtype], _: nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return tuple(x if x.dtype in taken else x.to(taken[0]) for x in inputs)

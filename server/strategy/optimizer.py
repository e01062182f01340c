"""Builds torch optimizers from settings, feeds them flat gradients and stores their state."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from fedsieve.common.errors import InputError
from fedsieve.common.plugins import resolve
from fedsieve.common.protocol.weights import FlatModel, as_array, unflatten
from fedsieve.common.settings import Method, OptimizerSettings
from fedsieve.common.storage.files import Arrays
from fedsieve.server.strategy.langevin import add_langevin_noise
from fedsieve.server.strategy.muon import MuonWithAdamW

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
} | {"Muon": MuonWithAdamW}
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1,
}
_GLANCE = 1024


def build_optimizer(
    model: nn.Module, settings: OptimizerSettings, rounds: int
) -> tuple[Optimizer, LambdaLR]:
    name = next((n for n in _OPTIMIZERS if n.lower() == settings.name.lower()), settings.name)
    kind = resolve(name, _OPTIMIZERS, "optimizer")
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        optimizer = kind(trainable, lr=settings.learning_rate, **settings.options)
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer.options: {error}") from error
    schedule = LambdaLR(optimizer, lambda step: _SCHEDULES[settings.schedule](step / rounds))
    check_optimizer(optimizer, schedule, FlatModel(model))
    return optimizer, schedule


def optimizer_for(model: nn.Module, method: Method, name: int | str) -> tuple[Optimizer, LambdaLR]:
    """With the method's remedy. `name` tells this model's noise from other models'."""
    optimizer, schedule = build_optimizer(model, method.optimizer, method.rounds)
    if method.temperature:
        add_langevin_noise(optimizer, schedule, method, name)
    return optimizer, schedule


def check_optimizer(optimizer: Optimizer, schedule: LRScheduler | None, flat: FlatModel) -> None:
    """The server has one gradient for each round, and no loss. Refuse whatever needs more."""
    groups = optimizer.param_groups
    if any(group.get("line_search_fn") for group in groups):
        raise InputError(
            "a line search needs the loss at several points in each round, and clients send only "
            "a gradient: leave out line_search_fn"
        )
    if isinstance(schedule, ReduceLROnPlateau):
        raise InputError(
            "ReduceLROnPlateau needs a loss, and clients send only a gradient: leave out "
            "`schedule`, and step it with your own measure in the `evaluate_fn` of `start`"
        )
    if not {id(p) for group in groups for p in group["params"]} & set(map(id, flat.trainable)):
        raise InputError("the optimizer holds none of the model's trainable parameters")


def learning_rate(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0]["lr"])


def take_step(optimizer: Optimizer, flat: FlatModel, gradient: Tensor) -> None:
    parts = unflatten(gradient, flat.trainable)
    sparse = isinstance(optimizer, torch.optim.SparseAdam)

    def set_gradients() -> float:  # as a closure, because LBFGS accepts nothing else
        for parameter, part in zip(flat.trainable, parts, strict=True):
            part = part.to(parameter)
            # An unused parameter has no gradient, so weight decay must leave it alone.
            parameter.grad = (part.to_sparse() if sparse else part) if _is_used(part) else None
        return 0.0

    optimizer.step(set_gradients)
    optimizer.zero_grad()


def _is_used(gradient: Tensor) -> bool:
    values = as_array(gradient.view(-1)) if gradient.is_cpu else gradient.view(-1)  # it is quicker
    return bool(values[:_GLANCE].any() or values.any())


def split_state(state: Any, arrays: Arrays) -> Any:
    """Turn a `state_dict` into JSON values, moving its tensors to `arrays`: no pickle is needed."""
    if isinstance(state, Tensor):
        name = str(len(arrays))
        arrays[name] = as_array(state)
        return {"tensor": name}
    if isinstance(state, dict):
        return {"items": [[key, split_state(value, arrays)] for key, value in state.items()]}
    if isinstance(state, list | tuple):
        return [split_state(value, arrays) for value in state]
    return state


def join_state(tree: Any, arrays: Arrays) -> Any:
    if isinstance(tree, list):
        return [join_state(value, arrays) for value in tree]
    if not isinstance(tree, dict):
        return tree
    if "tensor" in tree:
        return torch.tensor(arrays[tree["tensor"]])
    return {key: join_state(value, arrays) for key, value in tree["items"]}

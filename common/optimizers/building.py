"""Builds torch optimizers from settings, feeds them flat gradients and stores their state."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from fedsieve.common.errors import InputError
from fedsieve.common.optimizers.muon import MuonWithAdamW
from fedsieve.common.optimizers.noise import add_gradient_noise, add_langevin_noise
from fedsieve.common.plugins import resolve
from fedsieve.common.protocol.weights import FlatModel, as_array, unflatten
from fedsieve.common.settings import Method, OptimizerSettings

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
    trainable = [
        _steppable(parameter) for parameter in model.parameters() if parameter.requires_grad
    ]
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
    if method.noise:
        add_gradient_noise(optimizer, schedule, method, name)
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
    held = {id(p) for group in groups for p in group["params"]} | wide_copies(optimizer).keys()
    if not held & set(map(id, flat.trainable)):
        raise InputError("the optimizer holds none of the model's trainable parameters")


def _steppable(parameter: Tensor) -> Tensor:
    """Small steps vanish in 16 bits, and so do Adam's squares. So those get a float32 copy."""
    if parameter.itemsize >= 4:
        return parameter
    wide = parameter.detach().float().requires_grad_()
    vars(wide)["stands_for"] = parameter
    return wide


def wide_copies(optimizer: Optimizer) -> dict[int, Tensor]:
    """The float32 copies that it steps, by the `id` of the weights that they stand for."""
    held = (p for group in optimizer.param_groups for p in group["params"])
    return {id(vars(p)["stands_for"]): p for p in held if "stands_for" in vars(p)}


def learning_rate(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0]["lr"])


def take_step(optimizer: Optimizer, flat: FlatModel, gradient: Tensor) -> None:
    parts = unflatten(gradient, flat.trainable)
    copies = wide_copies(optimizer)
    stepped = [copies.get(id(parameter), parameter) for parameter in flat.trainable]
    sparse = isinstance(optimizer, torch.optim.SparseAdam)

    def set_gradients() -> float:  # as a closure, because LBFGS accepts nothing else
        for parameter, part in zip(stepped, parts, strict=True):
            part = part.to(parameter)
            # An unused parameter has no gradient, so weight decay must leave it alone.
            parameter.grad = (part.to_sparse() if sparse else part) if _is_used(part) else None
        return 0.0

    optimizer.step(set_gradients)
    optimizer.zero_grad()
    for wide in copies.values():
        vars(wide)["stands_for"].detach().copy_(wide)


def _is_used(gradient: Tensor) -> bool:
    values = as_array(gradient.view(-1)) if gradient.is_cpu else gradient.view(-1)  # it is quicker
    return bool(values[:_GLANCE].any() or values.any())

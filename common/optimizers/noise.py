"""Noise that the server adds to an optimizer's steps."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.lr_scheduler import LRScheduler

from fedsieve.common.errors import InputError
from fedsieve.common.settings import Method
from fedsieve.common.task.devices import seeded

_KNOWN = (SGD, Adam, AdamW, RMSprop)
# A weight with hardly any gradient would otherwise get noise without bound.
_MIN_SHARE_OF_MEAN = 0.1


def add_gradient_noise(
    optimizer: Optimizer, schedule: LRScheduler, method: Method, name: int | str
) -> None:
    """For plain SGD, where it is the same as noise on the weights. Selection never sees it."""

    @torch.no_grad()
    def add_noise(*_: object) -> None:
        with seeded(method.seed, name, schedule.last_epoch, "noise"):
            for group in optimizer.param_groups:
                for weights in group["params"]:
                    noise = torch.randn(weights.shape).to(weights)
                    weights.add_(noise, alpha=group["lr"] * method.noise)

    optimizer.register_step_post_hook(add_noise)


def add_langevin_noise(
    optimizer: Optimizer, schedule: LRScheduler, method: Method, name: int | str
) -> None:
    """After each step, add noise of variance 2 × step size × temperature.

    The step size is how far a unit of gradient really moves a weight: over all local steps, with
    the optimizer's momentum and its own scaling of each weight.
    """
    if type(optimizer) not in _KNOWN:
        known = ", ".join(kind.__name__ for kind in _KNOWN)
        raise InputError(f"sgld works with {known}, not with {type(optimizer).__name__}")

    @torch.no_grad()
    def add_noise(*_: object) -> None:
        with seeded(method.seed, name, schedule.last_epoch, "langevin"):
            for group in optimizer.param_groups:
                variance = 2 * group["lr"] * method.recipe.local_steps * method.temperature
                for weights in group["params"]:
                    spread = (variance * _gain(group, optimizer.state.get(weights, {}))) ** 0.5
                    weights.add_(torch.randn(weights.shape).to(weights) * spread)

    optimizer.register_step_post_hook(add_noise)


def _gain(group: dict[str, Any], state: dict[str, Any]) -> Tensor | float:
    momentum = group.get("momentum", 0)
    gain: float = (1 - group.get("dampening", 0)) / (1 - momentum) if momentum else 1
    if "exp_avg_sq" in state:
        squares = state.get("max_exp_avg_sq", state["exp_avg_sq"])
        squares = squares / (1 - group["betas"][1] ** float(state["step"]))
    elif "square_avg" in state:
        squares = state["square_avg"] - state.get("grad_avg", 0) ** 2
    else:
        return gain
    sizes: Tensor = squares.clamp(min=0).sqrt()
    return gain / (sizes.clamp(min=_MIN_SHARE_OF_MEAN * float(sizes.mean())) + float(group["eps"]))

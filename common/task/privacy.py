"""DP-SGD's step. Its randomness is the operating system's cryptographic source, never a seed."""

import math
import os
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsieve.common.errors import InputError
from fedsieve.common.protocol.weights import copy_of
from fedsieve.common.task.devices import seeded

Rows = NDArray[np.int64]
Losses = Callable[[nn.Module, Rows], Tensor]
"""Each sample's loss under a model, in training."""

_TRIAL_SAMPLES = 8
_TRIAL_LIMIT = 1e-3  # so small that every sample is clipped
_TOLERANCE = 1.02


def poisson_batch(count: int, batch_size: int) -> Rows:
    """Each sample is taken independently, as the accounting assumes: the gaps are geometric."""
    if batch_size >= count:
        return np.arange(count)
    source, rate, rows = random.SystemRandom(), -math.log1p(-batch_size / count), [-1]
    while rows[-1] < count:
        rows.append(rows[-1] + 1 + int(source.expovariate(rate)))
    return np.array(rows[1:-1], dtype=np.int64)


def noised(total: Tensor, spread: float) -> Tensor:
    """The noise is drawn and added in float64, so that rounding hides its lowest bits."""
    bits = np.frombuffer(os.urandom(8 * total.numel()), np.uint64) >> 12
    noise: Tensor = torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52))
    return noise.view(total.shape).to(total.device).mul_(spread).add_(total).to(total.dtype)


def clipped_sum(
    model: nn.Module,
    losses_of: Losses,
    rows: Rows,
    limit: float,
    weigh: Callable[[Tensor], Tensor] = torch.ones_like,
) -> list[Tensor]:
    """The sum of these samples' gradients, each shortened to `limit` and weighed by its loss."""
    with _clipping(model, losses_of, rows, limit) as (losses, factors):
        return _gradients(losses @ (factors * weigh(losses.detach())), model)


def check_bound(model: nn.Module, losses_of: Losses, count: int) -> None:
    """Refuse a model in which one record can do more than clipping allows, with every cause.

    Opacus knows some such layers. The rest show only when the bound is measured.
    """
    from opacus.validators import ModuleValidator

    problems = [str(problem).split(". ")[0] for problem in ModuleValidator.validate(model)]
    rows = np.linspace(0, count - 1, _TRIAL_SAMPLES).astype(np.int64)
    trial = copy_of(model)
    _shake(trial)
    for measure in (_unclipped_buffers, _mixed_samples, _excess_norm):
        problems += measure(trial, losses_of, rows)
    if problems:
        listed = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
        raise InputError(f"DP-SGD cannot train this model:{listed}")


@torch.no_grad()
def _shake(model: nn.Module) -> None:
    """Weights that begin at zero would hide a path that training opens."""
    with seeded("shake"):
        for parameter in _trainable(model):
            size = float(parameter.float().square().mean().sqrt()) or 0.1
            parameter.add_(torch.randn_like(parameter), alpha=size / 2)


def _unclipped_buffers(model: nn.Module, losses_of: Losses, rows: Rows) -> Iterator[str]:
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    losses_of(model, rows)
    changed = [
        name
        for name, buffer in model.named_buffers()
        if buffer.is_floating_point() and not torch.equal(buffer, before.get(name, buffer))
    ]
    if changed:
        yield (
            f"{', '.join(changed[:6])} would leave the client without noise. Use GroupNorm or "
            "LayerNorm in place of BatchNorm, or keep such a layer in evaluation mode"
        )


@torch.no_grad()
def _mixed_samples(model: nn.Module, losses_of: Losses, rows: Rows) -> Iterator[str]:
    """Under the same dropout, replace half of the batch: the other half's losses must not move."""
    half, found = len(rows) // 2, []
    for batch in (rows, np.resize(rows[:half], len(rows))):
        with seeded("mixing"):
            found.append(losses_of(_without_dropout(copy_of(model)), batch)[:half])
    if not torch.allclose(found[0], found[1], rtol=1e-4, atol=1e-6):
        yield (
            "a sample's loss depends on the others in its batch, as with BatchNorm, so clipping "
            "does not bound what it does"
        )


def _without_dropout(model: nn.Module) -> nn.Module:
    """Its masks follow the batch's shape, which padding may change."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    return model


def _excess_norm(model: nn.Module, losses_of: Losses, rows: Rows) -> Iterator[str]:
    """Opacus works out each sample's norm from its layers. Compare it with the true gradient's."""
    try:
        with seeded("norms"), _clipping(model, losses_of, rows, _TRIAL_LIMIT) as (losses, factors):
            norms = [
                float(nn.utils.get_total_norm(_gradients(part, model, again=True)))
                for part in losses * factors
            ]
    except Exception as error:  # Opacus's hooks fail in many ways
        remedy = "Use no in-place operation, such as += or relu_" if "inplace" in str(error) else ""
        yield f"Opacus cannot clip it ({str(error).split('. ')[0]}). {remedy}".strip()
        return
    if (excess := max(norms) / _TRIAL_LIMIT) > _TOLERANCE:
        yield (
            f"one sample moved the sum by {excess:.2f} times the clip norm. Use each weight only "
            "once, and only through its own layer: not through F.linear, say"
        )


@contextmanager
def _clipping(
    model: nn.Module, losses_of: Losses, rows: Rows, limit: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives each sample's loss, and the factor that brings its gradient within `limit`."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    for module in model.modules():
        if getattr(module, "inplace", None) is True:  # it would break Opacus's hooks
            module.inplace = False  # type: ignore[assignment]
    hooks = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=limit)
    try:
        with warnings.catch_warnings(action="ignore"):  # torch remarks on Opacus's hooks
            losses = losses_of(model, rows)
            losses.sum().backward(retain_graph=True)  # type: ignore[no-untyped-call]
            hooks.disable_hooks()
            yield losses, hooks.get_clipping_coef().to(losses)
    finally:
        hooks.remove_hooks()
        model.zero_grad()


def _gradients(loss: Tensor, model: nn.Module, again: bool = False) -> list[Tensor]:
    parameters = _trainable(model)
    return list(torch.autograd.grad(loss, parameters, retain_graph=again, materialize_grads=True))


def _trainable(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]

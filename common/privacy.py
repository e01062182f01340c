"""DP-SGD through Opacus. Its randomness is the machine's own, never the run's shared seed."""

import secrets
import warnings
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsieve.common.errors import InputError
from fedsieve.common.weights import FlatModel


def poisson_batch(count: int, batch_size: int) -> NDArray[np.int64]:
    """Each sample is taken independently, which the accounting assumes."""
    rng = np.random.default_rng()
    return rng.choice(count, rng.binomial(count, min(1, batch_size / count)), replace=False)


def clipped_sum(flat: FlatModel, losses_of: Callable[[], Tensor], limit: float) -> list[Tensor]:
    """The sum of a batch's per-sample gradients, each shortened to `limit`."""
    try:
        from opacus.grad_sample import GradSampleModuleFastGradientClipping
        from opacus.validators import ModuleValidator
    except ImportError as error:
        raise InputError("DP-SGD needs Opacus: pip install 'fedsieve[dp]'") from error

    if problems := ModuleValidator.validate(flat.model):
        raise InputError(f"DP-SGD cannot train this model: {problems[0]}")
    hooks = None
    try:
        hooks = GradSampleModuleFastGradientClipping(
            flat.model, loss_reduction="sum", max_grad_norm=limit
        )
        with warnings.catch_warnings(action="ignore"):  # torch remarks on Opacus's hooks
            losses = losses_of()
            losses.sum().backward(retain_graph=True)  # type: ignore[no-untyped-call]
            hooks.disable_hooks()
            total = losses @ hooks.get_clipping_coef().to(losses)
            return list(torch.autograd.grad(total, flat.trainable, materialize_grads=True))
    except (NotImplementedError, AttributeError) as error:
        raise InputError(f"DP-SGD cannot train this model: {error}") from error
    finally:
        if hooks:
            hooks.remove_hooks()
        flat.model.zero_grad()


def noise_like(tensor: Tensor) -> Tensor:
    """NumPy's generator, since torch's keeps only 32 bits of a seed."""
    rng = np.random.default_rng(secrets.randbits(128))
    return torch.from_numpy(rng.standard_normal(tensor.shape, dtype=np.float32)).to(tensor)


def epsilon(*, noise_multiplier: float, rate: float, steps: int, delta: float) -> float:
    """By Rényi accounting, for one record that is in each of `steps` batches with chance `rate`."""
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = [(noise_multiplier, min(1, rate), steps)]
    with warnings.catch_warnings(action="ignore"):  # a bound at the last order is still a bound
        return float(accountant.get_epsilon(delta))

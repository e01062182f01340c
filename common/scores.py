"""Membership scores: pure array code over the errors of trained and reference models."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def distribution_error(losses: Floats, references: Floats, use: Mask | bool = True) -> Floats:
    """S: the references' mean error (k, m) less the trained model's, over its draws (j, m).

    `use` picks, for each target, the references that count.
    """
    return np.asarray(references.mean(axis=0, where=use) - losses.mean(axis=0))


def likelihood_ratio(losses: Floats, references: Floats, use: Mask | bool = True) -> Floats:
    """ln mean p_trained − ln mean p_reference, where p = exp(−error)."""
    return _log_mean_likelihood(losses, True) - _log_mean_likelihood(references, use)


def _log_mean_likelihood(losses: Floats, use: Mask | bool) -> Floats:
    use = np.broadcast_to(use, losses.shape)
    total = np.logaddexp.reduce(np.where(use, -losses, -np.inf), axis=0)
    return np.asarray(total - np.log(use.sum(axis=0)))


SCORES = {"ratio": likelihood_ratio, "difference": distribution_error}


def posterior(loss: ArrayLike, reference_losses: ArrayLike, prior: float = 0.5) -> Floats:
    """The uncalibrated probability that each of m targets is a member.

    `loss` is the trained model's error, (m,), or one row per draw of its parameters, (j, m).
    `reference_losses` has one row per reference model, (k, m).
    """
    losses = np.atleast_2d(np.asarray(loss, dtype=np.float64))
    references = np.asarray(reference_losses, dtype=np.float64)
    if references.ndim != 2 or not len(references) or references.shape[1:] != losses.shape[1:]:
        raise ValueError(
            f"expected losses (m,) and reference losses (k, m) with k at least 1, "
            f"got {np.shape(loss)} and {references.shape}"
        )
    if not 0 < prior < 1:
        raise ValueError(f"the prior must lie strictly between 0 and 1, got {prior}")
    if np.isnan(losses).any() or np.isnan(references).any():
        raise ValueError("a loss is NaN")
    log_odds = distribution_error(losses, references) + np.log(prior / (1 - prior))
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))

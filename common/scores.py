"""Membership scores: pure array code over the errors of trained and reference models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_TINY = 1e-30
_REFERENCES_FOR_OWN_VARIANCE = 64
_OFFLINE_SLOPE = 0.3


@dataclass(frozen=True)
class Errors:
    """What a score may use, for m samples and k reference models."""

    trained: Floats
    """Under each draw of the trained model, (j, m). The last is its final weights."""
    traces: Floats
    """Under each reference at moments spread over its training, (k, r, m). The last is its end."""
    seen: Mask
    """Which references trained on each sample, (k, m)."""
    use: Mask
    """Which references may count for each sample, (k, m). At least one does."""

    @property
    def references(self) -> Floats:
        return self.traces[:, -1]


@dataclass(frozen=True)
class Score:
    compute: Callable[[Errors], Floats]
    """Gives (m,). Higher means more like a member."""

    @classmethod
    def of_final(cls, function: Callable[[Floats, Floats, Mask], Floats]) -> Self:
        """For a score that needs only the final errors, and not who saw what."""
        return cls(lambda errors: function(errors.trained, errors.references, errors.use))


def distribution_error(losses: Floats, references: Floats, use: Mask | bool = True) -> Floats:
    """S: the references' mean error (k, m) less the trained model's, over its draws (j, m).

    `use` picks, for each target, the references that count.
    """
    return np.asarray(references.mean(axis=0, where=use) - losses.mean(axis=0))


def likelihood_ratio(losses: Floats, references: Floats, use: Mask | bool = True) -> Floats:
    """ln mean p_trained − ln mean p_reference, where p = exp(−error)."""
    return _log_mean_likelihood(losses, True) - _log_mean_likelihood(references, use)


def traced_ratio(errors: Errors) -> Floats:
    """The likelihood ratio, with every moment of a reference's training as a draw of θ₁.

    A hard sample is learned late, if at all, so its trace tells its difficulty at no extra cost.
    """
    _, moments, count = errors.traces.shape
    draws = errors.traces.reshape(-1, count)
    return likelihood_ratio(errors.trained, draws, np.repeat(errors.use, moments, axis=0))


def lira(errors: Errors) -> Floats:
    """Carlini et al.'s test: Gaussians for the confidence with and without the sample."""
    trained, references = _logit(errors.trained[-1]), _logit(errors.references)

    def fit(chosen: Mask) -> tuple[Floats, Floats]:
        mean = _mean(references, chosen)
        if len(references) < _REFERENCES_FOR_OWN_VARIANCE:
            return mean, np.asarray(references[chosen].std() if chosen.any() else 1.0) + _TINY
        return mean, np.sqrt(_mean((references - mean) ** 2, chosen)) + _TINY

    (inside, spread_in), (outside, spread_out) = map(fit, _sides(errors))
    above = (trained - outside) / spread_out
    online = (above**2 - ((trained - inside) / spread_in) ** 2) / 2 + np.log(spread_out / spread_in)
    return np.where(np.isnan(inside), above, online)


def rmia(errors: Errors) -> Floats:
    """Zarifzadeh et al.'s test: the share of all scored samples that have a lower ratio."""
    inside, outside = (_mean(np.exp(-errors.references), side) for side in _sides(errors))
    inside = np.where(np.isnan(inside), 1 - _OFFLINE_SLOPE * (1 - outside), inside)
    ratios = -errors.trained[-1] - np.log((inside + outside) / 2 + _TINY)
    return np.asarray(np.searchsorted(np.sort(ratios), ratios) / len(ratios))


SCORES = {
    "trace": Score(traced_ratio),
    "ratio": Score.of_final(likelihood_ratio),
    "difference": Score.of_final(distribution_error),
    "loss": Score(lambda errors: -errors.trained.mean(axis=0)),
    "lira": Score(lira),
    "rmia": Score(rmia),
}


def share_below(values: Floats, others: Floats) -> Floats:
    """For each value, the share of the others that are lower. A tie counts half."""
    ordered = np.sort(others)
    below = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")
    return below / (2 * len(others))


def unseen(seen: Mask) -> Mask:
    """For each sample, the references that did not see it, or all if every one did."""
    return np.asarray(~seen | seen.all(axis=0))


def _sides(errors: Errors) -> tuple[Mask, Mask]:
    """The references that count as having seen each sample, which may be none, and the others."""
    outside = unseen(errors.seen | ~errors.use) & errors.use
    return errors.use & ~outside, outside


def _mean(values: Floats, chosen: Mask) -> Floats:
    """NaN where none is chosen."""
    with np.errstate(invalid="ignore"):
        return np.asarray(values.sum(axis=0, where=chosen) / chosen.sum(axis=0))


def _logit(losses: Floats) -> Floats:
    """ln p / (1 − p), where p = exp(−error)."""
    return np.asarray(-losses - np.log(np.maximum(-np.expm1(-losses), _TINY)))


def _log_mean_likelihood(losses: Floats, use: Mask | bool) -> Floats:
    use = np.broadcast_to(use, losses.shape)
    total = np.logaddexp.reduce(np.where(use, -losses, -np.inf), axis=0)
    return np.asarray(total - np.log(use.sum(axis=0)))


def posterior(loss: ArrayLike, reference_losses: ArrayLike, prior: float = 0.5) -> Floats:
    """The uncalibrated probability that each of m targets is a member.

    `loss` is the trained model's error, (m,), or one row per draw of its parameters, (j, m).
    `reference_losses` has one row per reference model, (k, m).

    >>> posterior([0.1, 2.0], [[2.0, 2.0]], prior=0.5).round(2).tolist()
    [0.87, 0.5]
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

"""Calibrates a two-class model and chooses its threshold, on the clients' advice."""

from collections.abc import Iterable

import numpy as np

from fedsieve.common.protocol.notes import Validation
from fedsieve.common.robust import robust_mean, robust_total
from fedsieve.common.task.decision import Advice, Decision

# Twice the gain in log-likelihood is χ² where the model is calibrated already: 2 for each client.
_GAIN_BY_CHANCE, _CLEAR_GAIN = 1, 6


def decide(validations: Iterable[Validation], faulty: int, threshold: float | None) -> Decision:
    """The model's own probabilities stay unless they are clearly off."""
    advised = [(told.advice, told.samples) for told in validations if told.advice]
    if len(advised) <= 2 * faulty:
        return Decision(threshold=threshold or 0.5)
    rows = np.array([[a.rate, a.scale, a.shift, a.gain, *a.cuts] for a, _ in advised])
    sizes = np.array([size for _, size in advised], dtype=float)
    rate, scale, shift, gain, *cuts = robust_mean(rows, sizes, faulty).round(4).tolist()
    is_off = gain * robust_total(sizes, faulty) > _GAIN_BY_CHANCE * len(advised) + _CLEAR_GAIN
    scale, shift = (scale, shift) if is_off else (1, 0)
    pooled = Advice.model_construct(rate=rate, scale=scale, shift=shift, gain=gain, cuts=cuts)
    return pooled.decision(threshold)

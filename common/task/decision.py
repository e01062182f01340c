"""From a two-class model's logit to a probability that can be believed, and then to a class."""

from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from scipy.special import expit

from fedsieve.common.scores import Floats, Mask

IMBALANCED = 0.35
"""A class with a smaller share is rare."""
_MAX_LOGIT = 30
_CUTS = np.linspace(-8, 8, 161)
# Cuts whose F1 is this near to the best are as good, and their middle is the safest.
_AS_GOOD = 0.01
_RIDGE = 0.5

_Logit = Annotated[float, Field(ge=-_MAX_LOGIT, le=_MAX_LOGIT)]


class Decision(BaseModel, frozen=True):
    """The second class's probability is the sigmoid of `scale` × its logit + `shift`."""

    scale: float = 1
    shift: float = 0
    threshold: float = 0.5
    """Above this probability, the second class is predicted."""

    def classes(self, chances: Floats) -> NDArray[Any]:
        if chances.shape[1] != 2:
            return np.asarray(chances.argmax(axis=1))
        return (chances[:, 1] > self.threshold).astype(np.int64)


class Advice(BaseModel):
    """The decision that one client would make, from samples that the model did not see."""

    rate: float = Field(ge=0, le=1)
    """The second class's share."""
    scale: float = Field(ge=0.1, le=10)
    shift: _Logit
    gain: float = Field(ge=0, le=1e3)
    """By how much those two lower the mean loss."""
    cuts: tuple[_Logit, _Logit]
    """For each class, the logit at which its F1 is best."""

    @classmethod
    def of(cls, logits: Floats, is_second: Mask) -> Self:
        from scipy.optimize import minimize

        logits = logits.clip(-_MAX_LOGIT, _MAX_LOGIT)

        def loss(change: Floats) -> float:
            moved = (1 + change[0]) * logits + change[1]
            total = np.logaddexp(0, np.where(is_second, -moved, moved)).sum()
            return float(total + _RIDGE * change @ change) / len(logits)

        best = minimize(loss, np.zeros(2), bounds=[(-0.89, 8.9), (-_MAX_LOGIT, _MAX_LOGIT)])
        scale, shift = (best.x + [1, 0]).round(3).tolist()  # noqa: RUF005  (it is an array)
        chances = expit(scale * logits + shift)
        return cls(
            rate=is_second.mean(),
            scale=scale,
            shift=shift,
            gain=max(0, round(loss(np.zeros(2)) - best.fun, 4)),
            cuts=(-_best_cut(-logits, 1 - chances), _best_cut(logits, chances)),
        )

    def decision(self, threshold: float | None = None) -> Decision:
        """Unless a threshold is given, a rare class gets the one at which its F1 is best."""
        if not threshold and min(self.rate, 1 - self.rate) < IMBALANCED:
            threshold = float(f"{expit(self.scale * self.cuts[self.rate < 0.5] + self.shift):.4g}")
        return Decision(scale=self.scale, shift=self.shift, threshold=threshold or 0.5)


def _best_cut(logits: Floats, chances: Floats) -> float:
    """Each sample counts by its chance of being positive, which is far steadier than its label."""
    above = logits > _CUTS[:, None]
    f1 = 2 * (above @ chances) / (above.sum(axis=1) + chances.sum() + 1e-9)
    return round(float(_CUTS[f1 >= (1 - _AS_GOOD) * f1.max()].mean()), 1)

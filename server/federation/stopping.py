"""Ends the first cycle early, once the clients' holdouts show that the model overfits."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from fedsieve.common.protocol.notes import Validation
from fedsieve.common.protocol.weights import CHANGING, FlatModel, as_tensor
from fedsieve.common.robust import certain_size, robust_mean

CHECKS = 10
# While the learning rate is high, the loss also rises and falls by chance.
_PATIENCE, _PATIENCE_AT_THE_END = 4, 2
# The loss of m samples must rise by this share ÷ √m to count as worse.
_MARGIN = 1


@dataclass
class EarlyStopping:
    faulty: int
    state: dict[str, Any] = field(default_factory=dict)
    """The best check so far, with its weights, and how many since were worse."""

    def stop_at(
        self, number: int, model: nn.Module, answers: dict[str, Validation], *, is_last: bool
    ) -> int | None:
        """Takes in a check. If it is time to stop, the model goes back to the round given."""
        now = {
            n: [told.loss, told.merit, told.samples] for n, told in answers.items() if told.samples
        }
        best = self.state.get("figures", now)
        if len(names := sorted(now.keys() & best.keys())) <= 2 * self.faulty:
            return None
        before, after = (np.array([figures[name] for name in names]) for figures in (best, now))
        sizes = after[:, 2]
        loss, rise, gain = robust_mean(
            np.column_stack([before[:, 0], (after - before)[:, :2]]), sizes, self.faulty
        )
        counted = np.minimum(sizes, certain_size(sizes, self.faulty)).sum()  # as in that mean
        flat, margin = FlatModel(model), _MARGIN / math.sqrt(counted)
        if rise <= 0 or gain > 0:  # a model may grow overconfident, yet be right more often
            weights = {name: as_tensor(part) for name, part in flat.export(CHANGING).items()}
            self.state = {"round": number, "figures": now, "weights": weights, "worse": 0}
        else:
            self.state["worse"] = (self.state["worse"] + 1) * bool(rise > margin * abs(loss))
        if self.state["worse"] < (_PATIENCE_AT_THE_END if is_last else _PATIENCE):
            return None
        flat.load({name: part.numpy() for name, part in self.state["weights"].items()})
        return int(self.state["round"])

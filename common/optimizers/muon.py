"""Muon for a whole model."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import AdamW, Muon, Optimizer


class MuonWithAdamW(Optimizer):
    """torch's Muon takes only matrices. The other weights, such as biases, go to AdamW."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, **options: Any) -> None:
        parameters = list(parameters)
        matrices = [weights for weights in parameters if weights.ndim == 2]
        if not matrices:
            raise ValueError("Muon needs a model with a weight matrix")
        self._parts: list[Optimizer] = [Muon(matrices, lr=lr, **options)]
        if others := [weights for weights in parameters if weights.ndim != 2]:
            self._parts.append(AdamW(others, lr=lr, weight_decay=0))
        super().__init__([part.param_groups[0] for part in self._parts], {})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        for part, group in zip(self._parts, self.param_groups, strict=True):
            part.param_groups, part.state = [group], self.state  # loading a state replaces both
            part.step()
        return loss

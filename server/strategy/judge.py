"""What both Strategies keep of their clients: who they are, and their past under the rule."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from flwr.serverapp import Grid
from pydantic import BaseModel
from torch import Tensor

from fedsieve.server.grids.names import NodeNames
from fedsieve.server.rules import History, Rule, Selection, Sieve
from fedsieve.server.rules.selection import FunctionRule

log = logging.getLogger(__name__)

AnyRule = Rule | Callable[..., Selection]


class RoundReport(BaseModel):
    """What became of each client in one round, by name."""

    cycle: int = 0
    round: int
    learning_rate: float | None = None
    trusted: list[str] = []
    suspect: dict[str, str] = {}
    rejected: dict[str, str] = {}
    trust: dict[str, float] = {}
    """The weight of each trusted client that counted for less than 1."""
    missing: list[str] = []
    """Those who did not answer in time, and those who would have been asked but were away."""
    deviations: dict[str, float] = {}
    loss: float | None = None
    """The median of the training losses that the trusted clients gave."""
    unchanged: str | None = None
    """Why the round took no step, if it took none."""

    def counts(self) -> dict[str, int]:
        return {
            key: len(getattr(self, key)) for key in ("trusted", "suspect", "rejected", "missing")
        }


class AnchorGradients(Protocol):
    """The server's own gradients in this round. They are computed only if the rule takes them."""

    def whole(self) -> Tensor | None: ...

    def by_class(self) -> Iterable[Tensor]: ...


class Judge:
    """Applies a rule round after round, and keeps its history so that the rule stays pure."""

    def __init__(self, rule: AnyRule | None, min_clients: int) -> None:
        self.rule = rule if isinstance(rule, Rule) else FunctionRule(rule) if rule else Sieve()
        self.clients = self._min_clients = min_clients
        """The most that were ever connected at once."""
        self.sizes: dict[str, int] = {}
        self._names = NodeNames()
        self._client_history: dict[str, list[float]] = {}
        self._shared_history: Tensor | None = None

    @property
    def max_faulty(self) -> int:
        return self.rule.tolerated(self.clients)

    @property
    def quorum(self) -> int:
        return 2 * self.max_faulty + 1

    def await_clients(self, grid: Grid) -> dict[int, str]:
        """Wait until a quorum is connected, and give the nodes' names."""
        announced = None
        while True:
            names = self._names.of(grid)
            self.clients = max(self.clients, len(names))
            needed = max(self.quorum, self._min_clients)
            if len(names) >= needed:
                return names
            if len(names) != announced:
                log.info("Waiting for %d clients; %d are here", needed, len(names))
                announced = len(names)
            time.sleep(0.1)

    def has_quorum(self, valid: int, report: RoundReport) -> bool:
        """Rejected replies count, or one broken client in three could stop a run."""
        if valid + len(report.rejected) < self.quorum or valid <= self.max_faulty:
            report.unchanged = f"too few valid replies ({valid}) for f = {self.max_faulty}"
        return not report.unchanged

    def select(
        self, names: Sequence[str], gradients: Tensor, anchor: AnchorGradients | None, asked: int
    ) -> Selection:
        """It changes nothing. `asked` is the size of a full round."""
        rule, given = self.rule.for_round(len(names), asked, self.clients), dict[str, Any]()
        if rule.history_columns is not None:
            rows = [self._client_history.get(name, [0.0] * rule.history_columns) for name in names]
            given["history"] = History(np.array(rows), self._shared_history)
        if rule.uses_sizes and self.sizes.keys() >= set(names):
            given["sizes"] = np.array([self.sizes[name] for name in names], dtype=float)
        if anchor and rule.uses_classes:
            given["classes"] = anchor.by_class()
        else:
            given["anchor"] = anchor.whole() if anchor else None
        return rule(gradients, **given)

    def record(self, names: Sequence[str], selection: Selection, report: RoundReport) -> None:
        """Keep the selection's history, and fill in the report."""
        if selection.history:
            self._client_history.update(zip(names, selection.history.clients.tolist(), strict=True))
            self._shared_history = selection.history.shared
        report.trust = {names[row]: weight for row, weight in selection.trust.items()}
        deviations = selection.deviations.nan_to_num()  # JSON has no NaN or infinity
        report.deviations = dict(zip(names, deviations.tolist(), strict=True))
        for row, is_trusted in enumerate(selection.trusted.tolist()):
            if is_trusted:
                report.trusted.append(names[row])
            else:
                report.suspect[names[row]] = selection.reasons.get(row, "suspect")
        if not report.trusted:
            report.unchanged = "no gradient was trusted"

    def state_dict(self) -> dict[str, Any]:
        return {"client_history": self._client_history, "shared_history": self._shared_history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._client_history, self._shared_history = (
            state["client_history"],
            state["shared_history"],
        )

"""One cycle: training from the initial weights, through the Strategy and the roster."""

import copy
import logging
from abc import ABC, abstractmethod
from typing import Any

from flwr.app import ConfigRecord
from torch import nn

from fedsieve.common.plugins import resolve
from fedsieve.common.protocol.messages import record_of
from fedsieve.common.protocol.weights import changing_state, copy_of
from fedsieve.common.seeds import derive_seed
from fedsieve.common.settings import ServerSettings
from fedsieve.common.storage.model_file import weights_of
from fedsieve.common.task.building import build_model, task_for
from fedsieve.common.task.evaluation import metrics_of
from fedsieve.common.task.rehearsal import rehearse
from fedsieve.server.federation.roster import Roster
from fedsieve.server.grids.base import is_absence
from fedsieve.server.rules.named import build_rule
from fedsieve.server.run.holdings import Holdings
from fedsieve.server.run.records import RoundLine
from fedsieve.server.strategy.optimizer import optimizer_for
from fedsieve.server.strategy.trusted_gradient import TrustedGradient

log = logging.getLogger(__name__)

_EVALUATIONS = 25
_DRAWS_SPAN = 0.2
"""The share of the rounds, at the end, over which the draws of θ₀ are spread."""


class Cycle(ABC):
    """A new one has a new model, optimizer and anchor momentum: going on would not forget."""

    can_pause = True
    """Whether it can be resumed from any round, and not only from its start or end."""

    def __init__(self, settings: ServerSettings, holdings: Holdings) -> None:
        self.task = task_for(holdings.schema, settings.model, settings.loss)
        self.model = build_model(self.task, holdings.setup.secret, device=settings.device)
        rehearse(self.task, self.model, holdings.test, settings.training.batch_size)
        self._settings = settings
        self._test = holdings.test
        self._earlier_draws: list[dict[str, Any]] = []
        draws = settings.audit.draws
        gap = max(1, int(_DRAWS_SPAN * settings.rounds / draws))
        self._draw_rounds = {settings.rounds - gap * index for index in range(1, draws)}

    def play(self, number: int, roster: Roster) -> RoundLine:
        line, rounds = self._train(number, roster), self._settings.rounds
        if number in self._draw_rounds:
            self._earlier_draws.append(copy.deepcopy(changing_state(self.model)))
        if (rounds - number) % max(1, rounds // _EVALUATIONS):
            return line
        return RoundLine(**dict(line) | {"metrics": self.metrics()})

    @abstractmethod
    def _train(self, number: int, roster: Roster) -> RoundLine:
        """Run one round, and leave its weights in the model."""

    def metrics(self) -> dict[str, float]:
        return metrics_of(self.task, self.model, self._test)

    def draws(self) -> list[nn.Module]:
        """θ₀: the late checkpoints that were asked for, and the final weights."""
        models = [copy_of(self.model) for _ in self._earlier_draws]
        for model, weights in zip(models, self._earlier_draws, strict=True):
            model.load_state_dict(weights, strict=False)
        return [*models, self.model]

    def state_dict(self) -> dict[str, Any]:
        return {"strategy": {"model": changing_state(self.model)}, "draws": self._earlier_draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["strategy"]["model"], strict=False)
        self._earlier_draws = state["draws"]


class GradientCycle(Cycle):
    """With fedsieve's own clients, who send gradients."""

    def __init__(self, settings: ServerSettings, holdings: Holdings, run: str, number: int) -> None:
        super().__init__(settings, holdings)
        method = settings.method(number, holdings.setup.secret)
        optimizer, schedule = optimizer_for(self.model, method, number)
        asked = settings.clients_per_round or settings.clients
        kind = resolve(settings.strategy, {"trusted-gradient": TrustedGradient}, "strategy")
        self._strategy = kind(
            self.model,
            optimizer,
            rule=build_rule(settings.rule, clients=asked, faulty=settings.faulty),
            schedule=schedule,
            recipe=method.recipe,
            anchor=holdings.anchor,
            min_clients=settings.quorum,
            clients_per_round=settings.clients_per_round,
            task=self.task,
        )
        seed, ttl = derive_seed(settings.seed, "batches"), settings.network.deadline
        self._config = ConfigRecord({"seed": seed, "cycle": number, "run": run, "ttl": ttl})
        self._arrays = record_of(weights_of(self.model))

    def _train(self, number: int, roster: Roster) -> RoundLine:
        """It asks again and again, until a quorum answers."""
        strategy, quorum = self._strategy, self._settings.quorum
        while True:
            roster.gather()
            messages = strategy.configure_train(number, self._arrays, self._config, roster)
            replies = list(roster.send_and_receive(messages))
            answered = {reply.metadata.src_node_id for reply in replies if not is_absence(reply)}
            if len(answered) >= quorum:
                break
            silent = ", ".join(
                name for node, name in strategy.asked.items() if node not in answered
            )
            log.warning("Waiting for %s: %d replied, %d needed", silent, len(answered), quorum)
        arrays, _ = strategy.aggregate_train(number, replies)
        self._arrays = arrays or self._arrays
        assert strategy.report
        return RoundLine(**dict(strategy.report))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"strategy": self._strategy.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._strategy.load_state_dict(state["strategy"])
        self._arrays = record_of(weights_of(self.model))

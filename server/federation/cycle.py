"""One cycle: training from the initial weights, through the Strategy and the roster."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ConfigRecord
from torch import nn

from fedsieve.common.optimizers.building import optimizer_for
from fedsieve.common.plugins import resolve
from fedsieve.common.protocol.messages import record_of
from fedsieve.common.protocol.weights import changing_state, copy_of
from fedsieve.common.seeds import derive_seed
from fedsieve.common.settings import Method, ServerSettings
from fedsieve.common.storage.model_file import weights_of
from fedsieve.common.task import Task
from fedsieve.common.task.built_in import deciding
from fedsieve.common.task.decision import Decision
from fedsieve.common.task.evaluation import metrics_of
from fedsieve.common.task.quality import Quality
from fedsieve.common.task.recommender import RecommenderTask
from fedsieve.server.federation.roster import Roster
from fedsieve.server.federation.stopping import EarlyStopping
from fedsieve.server.grids.base import is_absence
from fedsieve.server.rules.constants import SieveConstants
from fedsieve.server.rules.named import build_rule
from fedsieve.server.run.holdings import Holdings
from fedsieve.server.run.records import RoundLine
from fedsieve.server.strategy.trusted_gradient import TrustedGradient

log = logging.getLogger(__name__)

_EVALUATIONS = 25
_CHANCE_MARGIN = 2
_DRAWS_SPAN = 0.2
"""The share of the rounds, at the end, over which the draws of θ₀ are spread."""


@dataclass(frozen=True)
class Training:
    """What to train, and how. `settings` count only the clients who take part."""

    settings: ServerSettings
    holdings: Holdings
    method: Method
    task: Task
    model: nn.Module
    run: str
    cycle: int
    usual_size: int = 0
    folds: Sequence[int] = ()
    """For fold models, their numbers. Several are one ModuleList."""
    fold_count: int = 4

    @property
    def fold_keys(self) -> dict[str, Any]:
        """As an `Assignment` has them."""
        return {"folds": list(self.folds), "fold_count": self.fold_count} if self.folds else {}

    @property
    def constants(self) -> SieveConstants:
        """Where each sample's gradient is clipped, noise hides them alike only if sizes tell.

        Chance then also gives a gradient a known length, however well the others are fitted. Only
        a linear model allows that much: there, a short pull cannot go far.
        """
        constants, clip = SieveConstants(), self.method.treatment.clip
        if clip and not self.holdings.schema.user:  # or sizes count records, and not users
            constants = replace(constants, alike_sizes=1)
        if clip and self.usual_size and self.method.model == "linear":
            by_chance = clip * math.sqrt(max(1, len(self.folds)) / self.usual_size)
            constants = replace(constants, chance_norm=_CHANCE_MARGIN * by_chance)
        return constants


class Cycle(ABC):
    """A new one has a new model, optimizer and anchor momentum: going on would not forget."""

    can_pause = True
    """Whether it can be resumed from any round, and not only from its start or end."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.model = training.model
        self.rounds = training.method.last_round
        self.stopping = EarlyStopping(training.settings.faulty)
        self._settings = training.settings
        self._earlier_draws: list[dict[str, Any]] = []
        draws = 1 if training.folds else training.settings.audit.draws
        gap = max(1, int(_DRAWS_SPAN * self.rounds / draws))
        self._draw_rounds = {self.rounds - gap * index for index in range(1, draws)}

    def play(self, number: int, roster: Roster) -> RoundLine:
        line, test = self._train(number, roster), self.training.holdings.test
        if number in self._draw_rounds:
            self._earlier_draws.append(copy.deepcopy(changing_state(self.model)))
        is_due = (self.rounds - number) % max(1, self.rounds // _EVALUATIONS) == 0
        if self.training.folds or not test or not is_due:
            return line
        return RoundLine(**dict(line) | {"metrics": metrics_of(self._tester, self.model, test)})

    def end_at(self, number: int) -> None:
        """The model has gone back to that round, so whatever mirrors it must end there too."""
        method = self.training.method.model_copy(update={"stop_at": number})
        self.training, self.rounds = replace(self.training, method=method), number
        self._earlier_draws.clear()

    def quality(self, decision: Decision) -> Quality | None:
        """On the server's test data."""
        test = self.training.holdings.test
        return Quality.measure(deciding(self._tester, decision), self.model, test) if test else None

    @property
    def _tester(self) -> Task:
        task, history = self.training.task, self.training.holdings.history
        return replace(task, history=history) if isinstance(task, RecommenderTask) else task

    @abstractmethod
    def _train(self, number: int, roster: Roster) -> RoundLine:
        """Run one round, and leave its weights in the model."""

    def draws(self) -> list[nn.Module]:
        """θ₀: the late checkpoints that were asked for, and the final weights."""
        models = [copy_of(self.model) for _ in self._earlier_draws]
        for model, weights in zip(models, self._earlier_draws, strict=True):
            model.load_state_dict(weights, strict=False)
        return [*models, self.model]

    def state_dict(self) -> dict[str, Any]:
        own = {"draws": self._earlier_draws, "stopping": self.stopping.state}
        return own | {"strategy": {"model": changing_state(self.model)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["strategy"]["model"], strict=False)
        self._earlier_draws, self.stopping.state = state["draws"], state.get("stopping", {})


class GradientCycle(Cycle):
    """With fedsieve's own clients, who send gradients."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        settings, method, folds = training.settings, training.method, list(training.folds)
        name = f"{training.cycle}, fold {folds[0]}" if folds else training.cycle
        optimizer, schedule = optimizer_for(self.model, method, name)
        asked = settings.clients_per_round or settings.clients
        kind = resolve(settings.strategy, {"trusted-gradient": TrustedGradient}, "strategy")
        self._strategy = kind(
            self.model,
            optimizer,
            rule=build_rule(
                settings.rule, clients=asked, faulty=settings.faulty, constants=training.constants
            ),
            schedule=schedule,
            recipe=method.recipe,
            anchor=training.holdings.anchor if len(folds) < 2 else None,
            min_clients=settings.quorum,
            clients_per_round=settings.clients_per_round,
            task=training.task,
        )
        seed, ttl = derive_seed(settings.seed, "batches"), settings.network.deadline
        keys: dict[str, Any] = {
            "seed": seed,
            "cycle": training.cycle,
            "run": training.run,
            "ttl": ttl,
        }
        self._config = ConfigRecord(training.fold_keys | keys)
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

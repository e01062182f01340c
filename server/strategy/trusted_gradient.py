"""The Flower Strategy."""

import logging
import secrets
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import DEFAULT_TTL, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from pydantic import BaseModel
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fedsieve.common.data import Samples
from fedsieve.common.learner import Work
from fedsieve.common.protocol.messages import NOTICE, TRAIN, Setback, pack, record_of
from fedsieve.common.protocol.weights import BUFFERS, FlatModel, as_tensor, blank
from fedsieve.common.seeds import generator
from fedsieve.common.settings import Recipe, default_max_faulty
from fedsieve.common.storage.files import Arrays
from fedsieve.common.storage.model_file import weights_of
from fedsieve.common.task.devices import device_of
from fedsieve.common.task.losses import Loss, usual_loss
from fedsieve.server.grids.names import NodeNames
from fedsieve.server.rules import Baseline, History, Rank, Rule, Selection, Sieve
from fedsieve.server.strategy.anchor import Anchor
from fedsieve.server.strategy.optimizer import check_optimizer, learning_rate, take_step
from fedsieve.server.strategy.validation import validate

log = logging.getLogger(__name__)

_LARGE_MODEL = 5_000_000


class RoundReport(BaseModel):
    """What became of each client, by name."""

    cycle: int
    round: int
    learning_rate: float
    trusted: list[str] = []
    suspect: dict[str, str] = {}
    rejected: dict[str, str] = {}
    trust: dict[str, float] = {}
    """The weight of each trusted client that counted for less than 1."""
    missing: list[str] = []
    """Those who did not answer in time, and those who would have been asked but were away."""
    deviations: dict[str, float] = {}
    unchanged: str | None = None
    """Why the round took no step, if it took none."""


class TrustedGradient(Strategy):
    """Steps `optimizer`, which holds `model`'s parameters, with the mean of trusted gradients.

    `anchor` is data that the server holds, and `loss` the per-sample loss to use on it. Training
    waits for `min_clients`, and asks all clients unless `clients_per_round` is set. The config
    of a round may give `seed`, `cycle`, `run` and `ttl`. `report` describes the latest round.
    For a model of five million parameters or more, `aggregate_train` empties the replies' arrays.

    A further call of `start`, with the weights that the last one gave, goes on where that ended.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        rule: Rule | None = None,
        schedule: LRScheduler | None = None,
        recipe: Recipe | None = None,
        anchor: Samples | None = None,
        loss: Loss = usual_loss,
        min_clients: int = 3,
        clients_per_round: int | None = None,
    ) -> None:
        self.flat = FlatModel(model)
        check_optimizer(optimizer, schedule, self.flat)
        self.optimizer = optimizer
        self.rule = rule or Sieve()
        self.schedule = schedule
        self.recipe = recipe or Recipe()
        self.min_clients = min_clients
        self.clients_per_round = clients_per_round
        self.sends_frozen = True
        """Whether every round carries the frozen weights. Clients that joined a run have them."""
        self.report: RoundReport | None = None
        self._anchor = Anchor(model, anchor, loss) if anchor else None
        self._client_history: dict[str, list[float]] = {}
        self._shared_history: Tensor | None = None
        self._published: ArrayRecord | None = None
        self._federation_size = min_clients
        self.asked: dict[int, str] = {}
        self.known: set[str] = set()
        """Every client that has been seen. One that is away is reported as missing."""
        self._away: list[str] = []
        self._notices: dict[str, tuple[Setback, str]] = {}
        self._work = Work()
        self._unanswered: ArrayRecord | None = None
        self._earlier_rounds = self._latest_round = 0
        self._names = NodeNames()

    @property
    def max_faulty(self) -> int:
        """The rule's f. A default follows the most clients ever seen, not those sampled."""
        if not isinstance(self.rule, Sieve | Baseline):
            return 0
        given = self.rule.max_faulty
        return default_max_faulty(self._federation_size) if given is None else given

    @property
    def quorum(self) -> int:
        return 2 * self.max_faulty + 1

    def summary(self) -> None:
        log.info("%s, %s, %s", self.rule, type(self.optimizer).__name__, self.recipe)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round == 1:
            self._begin(arrays)
        if server_round == 1 or arrays is not self._published:
            self.flat.model.load_state_dict(arrays.to_torch_state_dict())
        work = Work.model_validate(
            {key: config[key] for key in ("seed", "cycle", "run") if key in config}
            | self.recipe.model_dump()
            | {"round": self._earlier_rounds + server_round, "request": self._work.request}
            | {"learning_rate": learning_rate(self.optimizer)}
        )
        if arrays is not self._unanswered or work != self._work:
            self._work = work.model_copy(update={"request": secrets.token_hex(8)})
        self._unanswered = arrays
        self.asked, self._away = self._sample(self._await_clients(grid))
        groups = [group for group in self.flat.layout if group != "frozen" or self.sends_frozen]
        content = pack(self._work, self.flat.pieces(groups, self._work.bits))
        ttl = config.get("ttl", DEFAULT_TTL)
        assert isinstance(ttl, int | float)
        return [
            Message(self._with_notice(content, name), node, TRAIN, group_id=self._group, ttl=ttl)
            for node, name in self.asked.items()
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        work, names = self._work, self.asked
        replies, self._unanswered, self._latest_round = list(replies), None, work.round
        valid, rejected = validate(
            replies, asked=names, group=self._group, recipe=work, flat=self.flat
        )
        silent = [
            name for node, name in names.items() if node not in valid and node not in rejected
        ]
        report = self.report = RoundReport(
            cycle=work.cycle,
            round=server_round,
            learning_rate=work.learning_rate,
            rejected={names[node]: reason for node, reason in rejected.items()},
            missing=[*silent, *self._away],
        )
        for name, reason in report.rejected.items():
            log.warning("Rejected the reply of %s: %s", name, reason)

        if len(valid) + len(rejected) < self.quorum or len(valid) <= self.max_faulty:
            report.unchanged = f"too few valid replies ({len(valid)}) for f = {self.max_faulty}"
        else:
            # So that each gradient's bytes can go as soon as it is copied.
            for reply in replies if self.flat.layout["trainable"][1][0] >= _LARGE_MODEL else ():
                if reply.has_content():
                    reply.content.pop("arrays", None)
            self._update({names[node]: arrays for node, arrays in valid.items()}, report)

        self._note_setbacks(report, silent)
        counts = ("trusted", "suspect", "rejected", "missing")
        metrics = MetricRecord({name: len(getattr(report, name)) for name in counts})
        if report.unchanged:
            log.warning("The round changed nothing: %s", report.unchanged)
            return None, metrics
        self._published = record_of(weights_of(self.flat.model))
        return self._published, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """No client's word on accuracy can be trusted: pass `evaluate_fn` to `start` instead."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def select(self, names: Sequence[str], gradients: Tensor) -> Selection:
        """What the rule makes of these clients' gradients in this round. It changes nothing."""
        rule = self.rule
        if isinstance(rule, Sieve | Baseline):
            # This is under f only when rejected clients, who are faulty, made up the quorum.
            rule = replace(rule, max_faulty=min(self.max_faulty, (len(names) - 1) // 2))
        elif isinstance(rule, Rank):
            # An absent client may be an honest one, so as many as before are still left out.
            full = min(self._federation_size, self.clients_per_round or self._federation_size)
            spare = min(full - rule.keep, (full - 1) // 2)
            rule = replace(rule, max_faulty=max(rule.max_faulty, spare))
        extras: dict[str, Any] = {}
        if (columns := getattr(rule, "history_columns", None)) is not None:
            rows = [self._client_history.get(name, [0.0] * columns) for name in names]
            extras["history"] = History(np.array(rows), self._shared_history)
        if self._anchor and getattr(rule, "uses_classes", False):
            extras["classes"] = self._anchor.by_class(self._work)
        else:
            extras["anchor"] = self.anchor_gradient()
        return rule(gradients, **extras)

    def anchor_gradient(self) -> Tensor | None:
        """This round's anchor, averaged over the rounds as the clients' gradients are."""
        return self._anchor.gradient(self._work) if self._anchor else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.flat.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule.state_dict() if self.schedule else None,
            "anchor": self._anchor.momentum if self._anchor else None,
            "client_history": self._client_history,
            "shared_history": self._shared_history,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.flat.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(state["schedule"])
        if self._anchor:
            self._anchor.momentum = state["anchor"]
        self._client_history = state["client_history"]
        self._shared_history = state["shared_history"]

    @property
    def _group(self) -> str:
        return f"{self._work.cycle}.{self._work.round}"

    def _begin(self, arrays: ArrayRecord) -> None:
        """Going on keeps the momentum, and takes the next batches and not the first ones again."""
        last = self._published
        goes_on = last is not None and all(
            name in arrays and np.array_equal(array.numpy(), arrays[name].numpy())
            for name, array in last.items()
        )
        self._earlier_rounds = self._latest_round if goes_on else 0
        if self._anchor and not goes_on:
            self._anchor.momentum = None

    def _with_notice(self, content: RecordDict, name: str) -> RecordDict:
        if name not in self._notices:
            return content
        setback, reason = self._notices[name]
        return RecordDict({**content, NOTICE: ConfigRecord({setback: reason})})

    def _note_setbacks(self, report: RoundReport, silent: Iterable[str]) -> None:
        for name in report.trusted:
            self._notices.pop(name, None)
        self._notices |= {name: ("suspect", why) for name, why in report.suspect.items()}
        self._notices |= {name: ("rejected", why) for name, why in report.rejected.items()}
        self._notices |= dict.fromkeys(silent, ("late", "no reply came in time"))

    def _await_clients(self, grid: Grid) -> dict[int, str]:
        announced = None
        while True:
            names = self._names.of(grid)
            self._federation_size = max(self._federation_size, len(names))
            needed = max(self.quorum, self.min_clients)
            if len(names) >= needed:
                return names
            if len(names) != announced:
                log.info("Waiting for %d clients; %d are here", needed, len(names))
                announced = len(names)
            time.sleep(0.1)

    def _sample(self, names: dict[int, str]) -> tuple[dict[int, str], list[str]]:
        """The clients to ask, and those who were drawn but are away."""
        present = set(names.values())
        self.known |= present
        drawn = sorted(self.known)
        if self.clients_per_round:
            rng = generator(self._work.seed, self._work.cycle, self._work.round, "clients")
            drawn = [drawn[index] for index in rng.permutation(len(drawn))]
            found = np.cumsum([name in present for name in drawn])
            drawn = drawn[: np.searchsorted(found, max(self.clients_per_round, self.quorum)) + 1]
        chosen = set(drawn)
        asked = {node: name for node, name in sorted(names.items()) if name in chosen}
        return asked, sorted(chosen - present)

    def _stacked(self, replies: Collection[Arrays]) -> Tensor:
        """Takes the gradients out of the replies, so that memory holds each only once."""
        shape = len(replies), *self.flat.layout["trainable"][1]
        gradients = blank(shape, self.flat.dtype, device_of(self.flat.model))
        for row, arrays in zip(gradients, replies, strict=True):
            row.copy_(as_tensor(arrays.pop("gradient")))
        return gradients

    def _update(self, replies: dict[str, Arrays], report: RoundReport) -> None:
        names = list(replies)
        selection = self.select(names, self._stacked(replies.values()))
        if selection.history:
            self._client_history.update(zip(names, selection.history.clients.tolist(), strict=True))
            self._shared_history = selection.history.shared

        trusted = selection.trusted.tolist()
        report.trust = {names[row]: weight for row, weight in selection.trust.items()}
        deviations = selection.deviations.nan_to_num()  # JSON has no NaN or infinity
        report.deviations = dict(zip(names, deviations.tolist(), strict=True))
        for row, name in enumerate(names):
            if trusted[row]:
                report.trusted.append(name)
            else:
                report.suspect[name] = selection.reasons.get(row, "suspect")
        if not report.trusted:
            report.unchanged = "no gradient was trusted"
            return
        take_step(self.optimizer, self.flat, selection.mean)
        if self.schedule:
            self.schedule.step()
        self.flat.load(
            {
                group: _median([replies[name][group] for name in report.trusted], current)
                for group, current in self.flat.export(BUFFERS).items()
            }
        )


def _median(rows: list[Any], current: Any) -> Any:
    """A trusted gradient may come with false buffers, so take their median, which keeps integers.

    Of two middle values, the one nearer the current value wins: one liar in two cannot move it far.
    """
    ordered = np.sort(rows, axis=0)
    low, high = ordered[(len(rows) - 1) // 2], ordered[len(rows) // 2]
    current = current.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.where(abs(low - current) <= abs(high - current), low, high)

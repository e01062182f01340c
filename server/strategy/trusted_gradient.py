"""The Strategy whose clients send gradients."""

import logging
import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from flwr.app import DEFAULT_TTL, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fedsieve.common.data import Samples
from fedsieve.common.learner import Assignment
from fedsieve.common.optimizers.building import (
    check_optimizer,
    learning_rate,
    take_step,
    wide_copies,
)
from fedsieve.common.protocol.messages import NOTICE, TRAIN, Setback, pack, record_of
from fedsieve.common.protocol.weights import (
    BUFFERS,
    FlatModel,
    as_array,
    as_tensor,
    blank,
    changing_state,
)
from fedsieve.common.seeds import generator
from fedsieve.common.settings import Recipe
from fedsieve.common.storage.files import Arrays
from fedsieve.common.task import Task
from fedsieve.common.task.built_in import ArrayTask
from fedsieve.common.task.devices import device_of
from fedsieve.common.task.losses import Loss, usual_loss
from fedsieve.server.grids.base import NamedGrid
from fedsieve.server.rules import Rule, Selection
from fedsieve.server.strategy.anchor import Anchor
from fedsieve.server.strategy.base import ReportingStrategy, buffer_median
from fedsieve.server.strategy.judge import AnyRule, Judge, RoundReport
from fedsieve.server.strategy.validation import median_loss, validate

log = logging.getLogger(__name__)

_LARGE_MODEL = 5_000_000
_STEERING_KEYS = "seed", "cycle", "run", "folds", "fold_count"


class TrustedGradient(ReportingStrategy):
    """Steps an optimizer with the second mean of the gradients that a rule trusts.

    Clients answer with `fedsieve.client.reply_with_gradient`: examples/own_apps.py runs both sides.
    They get the config of `start` as the record `config`. Its keys `seed`, `cycle`, `run`, `ttl`,
    `folds` and `fold_count` also steer the round.

    A further call of `start`, with the weights that the last one gave, goes on where that ended.
    For a model of five million parameters or more, `aggregate_train` empties the replies' arrays.

    Args:
        model: The model to train, in place.
        optimizer: A torch optimizer that holds the model's parameters.
        rule: Picks the trusted gradients. The default is `Sieve()`.
        schedule: A learning-rate schedule, which is stepped after each round.
        recipe: How a client turns its samples into one gradient.
        anchor: Samples that the server holds, for the rule to compare with.
        loss: The per-sample loss to use on them.
        task: In place of `loss`, for samples that are not one array.
        min_clients: Training waits for this many, and for a quorum.
        clients_per_round: How many are drawn for each round. By default, all are asked.

    >>> import torch
    >>> from flwr.app import ArrayRecord
    >>> from flwr.clientapp import ClientApp
    >>> from fedsieve.client import reply_with_gradient
    >>> from fedsieve.common.learner import Learner
    >>> from fedsieve.server import MemoryGrid
    >>> app, samples = ClientApp(), Samples.of(torch.eye(2), [0, 1])
    >>> learner = Learner(nn.Linear(2, 2), samples, name="north")
    >>> _ = app.train()(lambda message, context: reply_with_gradient(learner, message, context))
    >>> model = nn.Linear(2, 2)
    >>> strategy = TrustedGradient(model, torch.optim.SGD(model.parameters()), min_clients=1)
    >>> result = strategy.start(MemoryGrid({"north": app}), ArrayRecord(model.state_dict()))
    >>> strategy.report.trusted
    ['north']
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        rule: AnyRule | None = None,
        schedule: LRScheduler | None = None,
        recipe: Recipe | None = None,
        anchor: Samples | None = None,
        loss: Loss = usual_loss,
        task: Task | None = None,
        min_clients: int = 3,
        clients_per_round: int | None = None,
    ) -> None:
        self.flat = FlatModel(model)
        check_optimizer(optimizer, schedule, self.flat)
        self.optimizer = optimizer
        self.schedule = schedule
        self.recipe = recipe or Recipe()
        self.clients_per_round = clients_per_round
        self.asked: dict[int, str] = {}
        self._judge = Judge(rule, min_clients)
        self._anchor = Anchor(model, anchor, task or ArrayTask(loss)) if anchor else None
        self._known: set[str] = set()
        self._away: list[str] = []
        self._notices: dict[str, tuple[Setback, str]] = {}
        self._work = Assignment()
        self._published: ArrayRecord | None = None
        self._unanswered: ArrayRecord | None = None
        self._earlier_rounds = self._latest_round = 0

    @property
    def rule(self) -> Rule:
        return self._judge.rule

    @property
    def max_faulty(self) -> int:
        """The rule's f. A default follows the most clients ever seen, not those sampled."""
        return self._judge.max_faulty

    def summary(self) -> None:
        log.info("%s, %s, %s", self.rule, type(self.optimizer).__name__, self.recipe)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round == 1:
            self._begin(arrays)
        if server_round == 1 or arrays is not self._published:
            self.flat.model.load_state_dict(arrays.to_torch_state_dict())
        work = Assignment.model_validate(
            {key: config[key] for key in _STEERING_KEYS if key in config}
            | self.recipe.model_dump()
            | {"round": self._earlier_rounds + server_round, "request": self._work.request}
            | {"learning_rate": learning_rate(self.optimizer)}
        )
        if arrays is not self._unanswered or work != self._work:
            self._work = work.model_copy(update={"request": secrets.token_hex(8)})
        self._unanswered = arrays
        if self._anchor:
            self._anchor.begin_round(self._work)
        # Clients who have enrolled in a run have the frozen weights already.
        enrolled = set(grid.enrolled() if isinstance(grid, NamedGrid) else ())
        self._known |= enrolled
        self._judge.sizes = grid.sizes() if isinstance(grid, NamedGrid) else {}
        self.asked, self._away = self._sample(self._judge.await_clients(grid))
        groups = [group for group in self.flat.layout if group != "frozen" or not enrolled]
        content = pack(self._work, self.flat.pieces(groups, self._work.bits))
        content["config"] = ConfigRecord({**config, "server-round": server_round})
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
        replies, self._latest_round = list(replies), work.round
        sent, self._unanswered = self._unanswered, None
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
        if self._judge.has_quorum(len(valid), report):
            # So that each gradient's bytes can go as soon as it is copied.
            for reply in replies if self.flat.layout["trainable"][1][0] >= _LARGE_MODEL else ():
                if reply.has_content():
                    reply.content.pop("arrays", None)
            self._update({names[node]: arrays for node, arrays in valid.items()}, report)

        trusted = {node for node in valid if names[node] in report.trusted}
        report.loss = median_loss(
            r for r in replies if r.metadata.src_node_id in trusted and r.has_content()
        )
        self._note_setbacks(report, silent)
        metrics = MetricRecord(dict(report.counts()))
        if report.unchanged:
            log.warning("The round changed nothing: %s", report.unchanged)
            return None, metrics
        changed = {name: as_array(t) for name, t in changing_state(self.flat.model).items()}
        self._published = ArrayRecord({**(sent or {}), **record_of(changed)})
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
        asked = min(self._judge.clients, self.clients_per_round or self._judge.clients)
        return self._judge.select(names, gradients, self._anchor, asked)

    def anchor_gradient(self) -> Tensor | None:
        """This round's anchor, averaged over the rounds as the clients' gradients are."""
        return self._anchor.whole() if self._anchor else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": changing_state(self.flat.model),
            "wide_copies": list(wide_copies(self.optimizer).values()),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule.state_dict() if self.schedule else None,
            "anchor": self._anchor.momentum if self._anchor else None,
        } | self._judge.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.flat.model.load_state_dict(state["model"], strict=False)
        copies = wide_copies(self.optimizer).values()
        for wide, stored in zip(copies, state.get("wide_copies", ()), strict=False):
            wide.detach().copy_(stored)
        self.optimizer.load_state_dict(state["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(state["schedule"])
        if self._anchor:
            self._anchor.momentum = state["anchor"]
        self._judge.load_state_dict(state)

    @property
    def _group(self) -> str:
        return ".".join(map(str, [self._work.cycle, self._work.round, *self._work.folds[:1]]))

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

    def _sample(self, names: dict[int, str]) -> tuple[dict[int, str], list[str]]:
        """The clients to ask, and those who were drawn but are away."""
        present = set(names.values())
        self._known |= present
        drawn = sorted(self._known)
        if self.clients_per_round:
            rng = generator(self._work.seed, self._work.cycle, self._work.round, "clients")
            drawn = [drawn[index] for index in rng.permutation(len(drawn))]
            found = np.cumsum([name in present for name in drawn])
            drawn = drawn[
                : np.searchsorted(found, max(self.clients_per_round, self._judge.quorum)) + 1
            ]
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
        self._judge.record(names, selection, report)
        if report.unchanged:
            return
        take_step(self.optimizer, self.flat, selection.mean)
        if self.schedule:
            self.schedule.step()
        self.flat.load(
            {
                group: buffer_median([replies[name][group] for name in report.trusted], current)
                for group, current in self.flat.export(BUFFERS).items()
            }
        )

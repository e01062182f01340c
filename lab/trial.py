"""One training run of a sweep, in memory, through the Strategy and the clients' train handler."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from flwr.app import ConfigRecord, Message
from flwr.clientapp import ClientApp
from pydantic import BaseModel
from torch import Tensor, nn

from fedsieve.client import reply_with_gradient
from fedsieve.common.data import Dataset, Samples, Schema, read_labelled
from fedsieve.common.data.dataset import canonical
from fedsieve.common.data.partitions import deal
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.learner import Learner
from fedsieve.common.optimizers.building import build_optimizer
from fedsieve.common.protocol.messages import record_of
from fedsieve.common.seeds import generator
from fedsieve.common.settings import LabSettings, RuleSettings
from fedsieve.common.storage.model_file import weights_of
from fedsieve.common.task import Task
from fedsieve.common.task.building import build_model, task_for
from fedsieve.common.task.built_in import ArrayTask
from fedsieve.common.task.devices import seeded
from fedsieve.common.task.evaluation import outputs_of
from fedsieve.common.task.losses import class_logits
from fedsieve.common.task.presets import with_presets
from fedsieve.common.task.rehearsal import rehearse
from fedsieve.lab.attacks import Attack, View, find_attack, with_trigger
from fedsieve.lab.hostile import forge_reply, gradient_of
from fedsieve.server import MemoryGrid, TrustedGradient
from fedsieve.server.rules.named import build_rule

HONEST_ALONE, ANCHOR_ALONE = "honest clients alone", "anchor alone"
REFERENCES = {HONEST_ALONE: RuleSettings(name="mean"), ANCHOR_ALONE: RuleSettings(name="mean")}


class Trial(BaseModel, frozen=True):
    rule: str
    attack: str
    partition: str
    seed: int


class TrialResult(Trial, frozen=True):
    accuracy: float
    backdoor: float
    """The share of other classes' test samples that the trigger turns into the first class."""
    attackers_suspect: float
    honest_suspect: float
    weakest_class: float | None = None
    """The accuracy on the class that fares worst."""


def label_of(rule: RuleSettings) -> str:
    options = rule.model_dump(exclude_defaults=True, exclude={"name"})
    return " ".join([rule.name, *(f"{key}={value}" for key, value in options.items())])


@dataclass(frozen=True)
class Bench:
    """A sweep's data, encoded once for all its trials."""

    settings: LabSettings
    data: Dataset
    schema: Schema
    task: Task
    samples: Samples
    test: Samples

    @classmethod
    def read(cls, settings: LabSettings) -> Self:
        data, test = (read_labelled(path, settings) for path in (settings.data, settings.test))
        labels = np.unique(np.concatenate([data.require_labels(), test.require_labels()]))
        schema = Schema.fit(data, labels, settings, shared=False)
        if settings.own_task:
            raise InputError(
                "the lab compares classifiers on arrays: for a Task, use `run --attack`"
            )
        if not schema.classes:
            raise InputError(
                f"the lab compares classifiers, but the labels of {data.source} are amounts"
            )
        settings, tests = with_presets(settings, schema), schema.encode(test)
        task = task_for(schema, settings.model, settings.loss)
        rehearse(task, build_model(task), tests, settings.training.batch_size)
        return cls(settings, data, schema, task, schema.encode(data), tests)

    @property
    def rules(self) -> dict[str, RuleSettings]:
        return {label_of(rule): rule for rule in self.settings.rules}

    def split(self, partition: str, seed: int) -> tuple[Samples, list[np.ndarray[Any, Any]]]:
        """The largest anchor that any rule wants, and each client's rows. Attackers come last."""
        settings, rng = self.settings, generator(seed, "split")
        order = rng.permutation(len(self.samples))
        if wanted := [canonical(str(name)) for name in settings.anchor_classes]:
            order = order[np.isin(self.data.require_labels()[order], wanted)]
        anchor = self.samples[order[: max(rule.anchor_size for rule in settings.rules)]]
        rows = np.flatnonzero(~np.isin(self.samples.ids, anchor.ids))
        owner = deal(self.data[rows], self.samples.ids[rows], partition, settings.clients, rng)
        return anchor, [rows[owner == client] for client in range(settings.clients)]

    def run(self, trial: Trial) -> TrialResult:
        settings, attack = self.settings, find_attack(trial.attack)
        anchor, shares = self.split(trial.partition, trial.seed)
        held = {f"client-{i + 1}": self.samples[rows] for i, rows in enumerate(shares)}
        attackers = list(held)[-settings.attackers :]
        if attack.poison:
            held |= {name: attack.poison(held[name], self.schema) for name in attackers}
        rule, faulty = (self.rules | REFERENCES)[trial.rule], settings.attackers
        if trial.rule in REFERENCES:
            honest = {name: samples for name, samples in held.items() if name not in attackers}
            held = honest if trial.rule == HONEST_ALONE else {"anchor": anchor}
            attackers, faulty = [], 0

        model = build_model(self.task, trial.seed)
        optimizer, schedule = build_optimizer(model, settings.optimizer, settings.rounds)
        strategy = TrustedGradient(
            model,
            optimizer,
            rule=build_rule(rule, clients=len(held), faulty=faulty),
            schedule=schedule,
            recipe=settings.training.for_samples(len(self.samples)),
            anchor=anchor[: rule.anchor_size],
            task=self.task,
            min_clients=1,
        )
        excluded = self._train(strategy, held, attack, attackers, trial.seed)
        others = self.test[self.test.y != 0]
        return TrialResult(
            **dict(trial),
            accuracy=_accuracy(model, self.test),
            backdoor=_accuracy(model, with_trigger(others)),
            weakest_class=min(
                _accuracy(model, self.test[self.test.y == y]) for y in np.unique(self.test.y)
            ),
            attackers_suspect=float(np.mean([excluded[name] for name in attackers] or 0)),
            honest_suspect=float(np.mean([excluded[n] for n in held if n not in attackers])),
        )

    def _train(
        self,
        strategy: TrustedGradient,
        held: dict[str, Samples],
        attack: Attack,
        attackers: list[str],
        seed: int,
    ) -> dict[str, float]:
        """Gives the share of rounds in which each client was not trusted."""
        model = build_model(self.task)  # the clients take turns with it
        apps = {name: ClientApp() for name in held}
        for name, app in apps.items():
            learner = Learner(model, held[name], name=name, task=self.task)
            app.train()(partial(reply_with_gradient, learner))
        grid, config = MemoryGrid(apps), ConfigRecord({"seed": seed})
        arrays, names = record_of(weights_of(strategy.flat.model)), grid.names()
        excluded, rounds = dict.fromkeys(held, 0.0), self.settings.rounds
        memory: dict[str, Any] = {}
        for number in range(1, rounds + 1):
            messages = strategy.configure_train(number, arrays, config, grid)
            replies = {names[r.metadata.src_node_id]: r for r in grid.send_and_receive(messages)}
            try:
                if attackers:
                    with seeded(seed, number, "attack"):
                        _collude(attack, attackers, replies, strategy, number, memory)
                arrays = strategy.aggregate_train(number, replies.values())[0] or arrays
            except RunError:
                break  # the attack made training diverge, which the accuracy will show
            assert strategy.report
            for name in excluded.keys() - strategy.report.trusted:
                excluded[name] += 1 / rounds
        return excluded


def _collude(
    attack: Attack,
    attackers: list[str],
    replies: dict[str, Message],
    strategy: TrustedGradient,
    number: int,
    memory: dict[str, Any],
) -> None:
    """The attackers see every honest reply, the anchor and the rule before they send their own."""
    names = [name for name in replies if name not in attackers] + attackers
    gradients = torch.stack([gradient_of(replies[name]) for name in names])
    if not np.isfinite(gradients.numpy()).all():
        raise RunError("training diverged")
    honest, own = gradients[: -len(attackers)], gradients[-len(attackers) :].clone()

    def outcome(rows: Tensor) -> Tensor:
        gradients[len(honest) :] = rows
        return strategy.select(names, gradients).mean

    forged = attack.forge(View(own, honest, strategy.anchor_gradient(), outcome, number, memory))
    for name, row in zip(attackers, forged.expand_as(own), strict=True):
        forge_reply(replies[name], row)


def _accuracy(model: nn.Module, samples: Samples) -> float:
    chosen = class_logits(outputs_of(ArrayTask(), model, samples)).argmax(dim=1)
    return float((chosen.numpy() == samples.y).mean())

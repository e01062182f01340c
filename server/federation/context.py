"""What every stage of a run works with."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from fedsieve.common.protocol.notes import Plan
from fedsieve.common.settings import Method, ServerSettings
from fedsieve.common.task import Task
from fedsieve.common.task.building import build_model, task_for
from fedsieve.server.federation.class_rates import has_rare_class, output_bias
from fedsieve.server.federation.cycle import Training
from fedsieve.server.federation.events import Listener
from fedsieve.server.federation.own_app import OwnApp
from fedsieve.server.federation.planning import for_remedy
from fedsieve.server.federation.remedy import method_for, plain_method
from fedsieve.server.run.holdings import Holdings
from fedsieve.server.run.origin import Start
from fedsieve.server.run.records import Progress, Tally
from fedsieve.server.run.store import RunStore


@dataclass
class RunContext:
    settings: ServerSettings
    holdings: Holdings
    store: RunStore
    progress: Progress
    on_event: Listener
    app: OwnApp | None

    @cached_property
    def task(self) -> Task:
        return task_for(self.holdings.schema, self.settings.model, self.settings.loss)

    @cached_property
    def start(self) -> Start:
        return Start.of(self.settings, self.task)

    @property
    def run(self) -> str:
        return self.store.manifest.run

    @property
    def plan(self) -> Plan:
        """This cycle's."""
        return for_remedy(self.progress.plan or Plan(), self.progress.remedy)

    @property
    def is_automatic(self) -> bool:
        """Whether the run may change the training by itself."""
        return self.settings.remedy.name == "auto" and not self.app

    @property
    def may_be_linear(self) -> bool:
        """Whether a remedy may train `linear` in place of the model."""
        schema = self.holdings.schema
        fits = not (self.settings.init or schema.id_buckets or schema.is_opaque)
        return fits and self.settings.remedy.allow_linear and self.settings.model != "linear"

    @property
    def may_stop(self) -> bool:
        """Whether there are holdouts by which to stop early."""
        has_holdouts = bool(self.plan.holdout) and not self.plan.cross_validates
        is_private = self.settings.remedy.name == "dp-sgd"
        return self.settings.adapt_rounds and has_holdouts and not is_private and not self.app

    def first_method(self) -> Method:
        return plain_method(self.settings, self.holdings.schema, 0, 0, self.progress.samples)

    def task_of(self, *, is_linear: bool) -> Task:
        schema, loss = self.holdings.schema, self.settings.loss
        return task_for(schema, "linear", loss) if is_linear else self.task

    def first_model(self, *, is_linear: bool = False) -> nn.Module:
        seed, device = self.holdings.setup.secret, self.settings.device
        task = self.task_of(is_linear=is_linear)
        return self.start.applied_to(build_model(task, seed, device=device))

    def adjustable_bias(self, model: nn.Module) -> slice | None:
        """Where the classes' rates can be put right.

        Clients with different classes ask for different shifts, so only a rare class is worth that.
        """
        is_needed = self.progress.classes_are_shared or has_rare_class(self.progress.class_rates)
        return output_bias(model, self.holdings.schema) if is_needed else None

    def training(self) -> Training:
        """This cycle's."""
        progress, is_linear = self.progress, self.progress.remedy.is_linear
        task, model = self.task_of(is_linear=is_linear), self.first_model(is_linear=is_linear)
        can_balance = self.adjustable_bias(model) is not None
        method = method_for(self.settings, self.holdings, progress, can_balance=can_balance)
        settings = self.settings.without(len(progress.remedy.left_out))
        return Training(
            settings,
            self.holdings,
            method,
            task,
            model,
            self.run,
            progress.cycle,
            progress.usual_size,
        )


def mostly_unheard(tallies: dict[str, Tally], names: list[str]) -> list[str]:
    """Those who were mostly suspect or away: the model has hardly seen their samples."""
    usual = np.median([tally.asked for tally in tallies.values()])
    return [name for name in names if 2 * tallies.get(name, Tally()).trusted < usual]

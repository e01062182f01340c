"""Lets the audit train and retrain with a user's own Flower Strategy and clients."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Strategy

from fedsieve.common.errors import InputError
from fedsieve.common.protocol.messages import FOLD_KEY, RUN_KEY, record_of
from fedsieve.common.storage.model_file import weights_of
from fedsieve.server.audit.references import OwnTraining
from fedsieve.server.federation.cycle import Cycle, GradientCycle, Training
from fedsieve.server.federation.roster import Roster
from fedsieve.server.run.records import RoundLine
from fedsieve.server.strategy.sieved import Sieved


@dataclass(frozen=True)
class OwnApp:
    """A Flower app, as `open_run` takes it. Its clients call `fedsieve.client.add_audit`.

    examples/quickstart/audited.py has both sides.

    Args:
        strategy: Makes a new Strategy for each cycle. It is wrapped in `Sieved` unless it is one.
        train: What a client does in a round, to a model and a Dataset. References are trained so.
        train_config: As for a Strategy's `start`.
        evaluate_config: Likewise.

    >>> from flwr.serverapp.strategy import FedProx
    >>> def train(model, dataset): ...
    >>> app = OwnApp(lambda: FedProx(proximal_mu=0.1), train, ConfigRecord({"lr": 0.1}))
    """

    strategy: Callable[[], Strategy]
    train: OwnTraining
    train_config: ConfigRecord = field(default_factory=ConfigRecord)
    evaluate_config: ConfigRecord = field(default_factory=ConfigRecord)


class OwnAppCycle(Cycle):
    can_pause = False  # Flower's Strategies have no state that can be stored

    def __init__(self, training: Training, app: OwnApp) -> None:
        if training.settings.remedy.name not in ("auto", "none"):
            raise InputError("an app that trains in its own way can use no remedy but withdrawal")
        super().__init__(training)
        made, faulty = app.strategy(), training.settings.faulty
        self._strategy = made if isinstance(made, Sieved) else Sieved(made, faulty)
        fold = {FOLD_KEY: json.dumps(training.fold_keys)} if training.folds else {}
        self._configs = [
            {**config, RUN_KEY: training.run, **fold}
            for config in (app.train_config, app.evaluate_config)
        ]
        self._arrays = record_of(weights_of(self.model))

    def _train(self, number: int, roster: Roster) -> RoundLine:
        strategy, timeout = self._strategy, self._settings.network.deadline
        training, evaluating = map(ConfigRecord, self._configs)
        roster.gather()
        messages = strategy.configure_train(number, self._arrays, training, roster)
        arrays, told = strategy.aggregate_train(
            number, roster.send_and_receive(messages, timeout=timeout)
        )
        if arrays:
            self._arrays = arrays
            self.model.load_state_dict(arrays.to_torch_state_dict(), strict=False)
        messages = strategy.configure_evaluate(number, self._arrays, evaluating, roster)
        tested = strategy.aggregate_evaluate(
            number, roster.send_and_receive(messages, timeout=timeout)
        )
        assert strategy.report
        reported = {"train": dict(told or {}), "evaluate": dict(tested or {})}
        return RoundLine(
            **dict(strategy.report) | {"cycle": self.training.cycle}, reported=reported
        )


def cycle_for(training: Training, app: OwnApp | None) -> Cycle:
    return OwnAppCycle(training, app) if app else GradientCycle(training)

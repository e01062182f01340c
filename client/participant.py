"""One client's part in one run."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from torch import nn

from fedsieve.client.exposure import Exposure, seen_by_references
from fedsieve.client.findings import places_of
from fedsieve.client.folds import FoldLearner
from fedsieve.client.ledger import Ledger
from fedsieve.client.lineage import choose_holdout
from fedsieve.client.split import holdout_key, seen_by_folds
from fedsieve.client.withdrawal import choose_withdrawals, rate_keeping_weights, room_left
from fedsieve.common.data import Dataset, Samples, Schema, read_labelled
from fedsieve.common.data.inspection import differences
from fedsieve.common.errors import InputError, RunError, printable
from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.models import MODELS
from fedsieve.common.protocol.notes import ClientCounts, Offer, Revision, Scoring
from fedsieve.common.protocol.weights import FlatModel
from fedsieve.common.scores import Mask
from fedsieve.common.settings import ClientSettings
from fedsieve.common.storage.files import Arrays, under
from fedsieve.common.task import Task
from fedsieve.common.task.building import build_model, task_for
from fedsieve.common.task.rehearsal import rehearse

log = logging.getLogger(__name__)

Prepare = Callable[[Samples, Schema], Samples]
"""Changes the features or labels of a training set, keeping its rows and their order."""


class Mismatch(InputError):
    """This client cannot take part in the run. `public` is the part that the server may be told."""

    def __init__(self, public: str, private: str = "") -> None:
        super().__init__(f"{public}: {private}" if private else public)
        self.public = public


class LacksFrozen(Exception):
    """Some frozen weights that this client builds are not the run's. Its text says which."""


class Participant:
    def __init__(
        self,
        name: str,
        settings: ClientSettings,
        offer: Offer,
        frozen: Arrays,
        prepare: Prepare | None,
    ) -> None:
        if offer.loss != settings.loss:
            raise Mismatch(
                f"the loss differs: the server uses {printable(offer.loss)!r}, "
                f"the client {settings.loss!r}"
            )
        # A built-in model is the client's own code, so the server may choose among them.
        if offer.model != settings.model and (
            settings.model != "auto" or offer.model not in MODELS
        ):
            raise Mismatch(
                f"the model differs: the server trains {printable(offer.model)!r}, "
                f"the client {settings.model!r}"
            )
        self.offer = offer
        self.folder = settings.state / offer.run
        self.settings = settings
        self.frozen = frozen
        data, own = _own_data(settings, offer)
        self.ledger = Ledger(self.folder / "ledger.safetensors", own)
        if unknown := len(own) - len(self.ledger.own):
            log.warning(
                "%d of the %d rows in %s have changed or are new since samples were withdrawn. "
                "They may be those samples, so this run does not train on them. To use them, "
                "restore the file that the run began with.",
                *(unknown, len(own), settings.data),
            )
        if not self.ledger.training_set():
            raise Mismatch("the client's data has changed, and its ledger knows none of its rows")
        self.differences = list(differences(data, offer.data_schema))
        self.places = places_of(data, offer.data_schema.user)
        self.key = holdout_key(settings)
        try:
            self.task = task_for(offer.data_schema, offer.model, settings.loss)
            self._model = build_model(self.task, device=settings.device)
        except InputError as error:
            raise Mismatch("the client cannot build the model", str(error)) from error
        flat = FlatModel(self._model)
        _compare_tensors(offer.tensors, flat.describe())
        flat.load(frozen)
        if offer.frozen and (own_hashes := flat.frozen_hashes()) != offer.frozen:
            flags = (own_hashes.get(key) != wanted for key, wanted in offer.frozen.items())
            raise LacksFrozen("".join(str(int(flag)) for flag in flags))
        self._prepare = prepare
        self._folds: FoldLearner | None = None
        self._set_learner(name)

    def rehearse(self) -> None:
        """A server with no data could not try the model."""
        learner = self.learner
        try:
            rehearse(learner.task, learner.flat.model, learner.samples, batch_size=2)
        except InputError as error:
            raise Mismatch("the model does not fit the client's data", str(error)) from error

    def counts(self) -> ClientCounts:
        room = room_left(self.ledger, self.settings.budget)
        own = {"room": room, "joins_folds": self.settings.join_folds}
        return self.ledger.counts().model_copy(update=own)

    def revise(self, revision: Revision, arrays: Arrays) -> None:
        """Revisions apply in order and once each; any other is ignored."""
        ledger, learner = self.ledger, self.learner
        if revision.number != ledger.revisions:
            return
        scores = np.zeros(len(ledger.held_units()))
        if revision.references:
            seen = self.seen_by_references(revision, arrays)
            scores = Exposure.measure(ledger, learner, revision, arrays, seen).scores()
            FlatModel(self._model).load(self.frozen)  # a revision that format 2 stored has others
        asked_for = ledger.own.keys[np.isin(ledger.own.contents, arrays["withdraw-records"])]
        withdraw = choose_withdrawals(
            ledger,
            scores[ledger.is_trained()],
            requested=np.union1d(arrays["withdraw"], asked_for),
            share=revision.share,
            budget=self.settings.budget,
        )
        holdout = None
        if not revision.number:
            holdout = choose_holdout(ledger, revision.plan, self.settings, self.key)
        ledger.record(Samples.from_arrays(under("admit", arrays)), withdraw, revision, holdout)
        self._set_learner(learner.name)
        told, held_out = ledger.counts(), int(ledger.is_held_out.sum())
        if told.withdrawn[-1]:
            log.info("Withdrew %d of %d own samples", told.withdrawn[-1], told.samples)
        elif told.spared and not revision.number:
            repeats = told.spared - held_out
            log.info("Holding %d samples out, and leaving out %d repeats", held_out, repeats)

    def seen_by_references(self, note: Scoring, arrays: Arrays) -> Mask:
        seen = seen_by_references(self.ledger, note, arrays, self.key)
        return seen & (self.settings.join_folds or not note.plan.folds)

    def seen_by_folds(self, models: Sequence[int], fold_count: int) -> Mask:
        """Which samples of the training set each of these fold models trains on."""
        if not self.settings.join_folds:
            raise RunError("this client takes no part in folds")
        units = self.ledger.held_units()[self.ledger.is_trained()]
        return seen_by_folds(units, self.key, models, fold_count)

    def learner_for(self, work: Assignment) -> Learner | FoldLearner:
        if not work.folds:
            self._folds = None
        elif not self._folds or self._folds.models != work.folds:
            seen = self.seen_by_folds(work.folds, work.fold_count)
            self._folds = FoldLearner(self.learner, work.folds, seen)
        return self._folds or self.learner

    def task_and_model(self, *, is_linear: bool) -> tuple[Task, nn.Module]:
        """The offered ones, or those of the linear model that a remedy puts in their place."""
        if not is_linear:
            return self.task, self._model
        task = task_for(self.offer.data_schema, "linear", self.settings.loss)
        return task, build_model(task, device=self.settings.device)

    def _set_learner(self, name: str) -> None:
        ledger, samples = self.ledger, self.ledger.training_set()
        task, model = self.task_and_model(is_linear=ledger.is_linear)
        self.learner = Learner(
            model,
            self._prepare(samples, self.offer.data_schema) if self._prepare else samples,
            name=name,
            task=task,
            treatment=ledger.treatment,
            weights=rate_keeping_weights(ledger),
        )
        self._folds = None


def read_own(settings: ClientSettings, *, dates: bool = True) -> Dataset:
    try:
        return read_labelled(settings.data, settings, dates=dates, only=settings.only_samples)
    except InputError as error:
        raise Mismatch("the client cannot read its data", str(error)) from error


def _own_data(settings: ClientSettings, offer: Offer) -> tuple[Dataset, Samples]:
    data = read_own(settings, dates=offer.data_schema.reads_dates)
    if difference := offer.data_schema.difference(data):
        raise Mismatch(f"the schema differs: the client's data {difference}")
    try:
        return data, offer.data_schema.encode(data)
    except InputError as error:  # it quotes a value, which must stay here
        public = "the schema differs: a label or value of the client's does not fit it"
        raise Mismatch(public, str(error)) from error


def _compare_tensors(theirs: dict[str, str], mine: dict[str, str]) -> None:
    for name in {**theirs, **mine}:
        if theirs.get(name) != mine.get(name):
            raise Mismatch(
                printable(
                    f"the model differs: {name} is {theirs.get(name, 'absent')} at the server and "
                    f"{mine.get(name, 'absent')} at the client"
                )
            )
    if list(theirs) != list(mine):
        raise Mismatch("the model differs: its tensors come in another order")

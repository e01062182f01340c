"""One client's part in one run."""

import logging
from collections.abc import Callable

import numpy as np

from fedsieve.client.exposure import Exposure, places_of
from fedsieve.client.ledger import Ledger
from fedsieve.client.withdrawal import choose_withdrawals
from fedsieve.common.data import Dataset, Samples, Schema, read_labelled
from fedsieve.common.errors import InputError, printable
from fedsieve.common.learner import Learner
from fedsieve.common.protocol.messages import ClientCounts, Offer, Revision
from fedsieve.common.protocol.weights import FlatModel
from fedsieve.common.settings import ClientSettings
from fedsieve.common.storage.files import Arrays, under
from fedsieve.common.task.building import build_model, task_for
from fedsieve.common.task.models import MODELS

log = logging.getLogger(__name__)

TABLE = "samples.csv"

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
        self._frozen = frozen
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
        self._places = places_of(data, offer.data_schema.user)
        self._budget = settings.budget
        try:
            task = task_for(offer.data_schema, offer.model, settings.loss)
            model = build_model(task, device=settings.device)
        except InputError as error:
            raise Mismatch("the client cannot build the model", str(error)) from error
        flat = FlatModel(model)
        _compare_tensors(offer.tensors, flat.describe())
        flat.load(frozen)
        if offer.frozen and (own_hashes := flat.frozen_hashes()) != offer.frozen:
            flags = (own_hashes.get(key) != wanted for key, wanted in offer.frozen.items())
            raise LacksFrozen("".join(str(int(flag)) for flag in flags))
        self._prepare = prepare
        self.learner = Learner(model, self._training_set(), name=name, task=task)

    def revise(self, revision: Revision, arrays: Arrays) -> None:
        """Revisions apply in order and once each; any other is ignored."""
        if revision.number != self.ledger.revisions:
            return
        exposure, own = self._measure(revision, arrays), self.ledger.own
        asked_for = own.keys[np.isin(own.contents, arrays["withdraw-records"])]
        withdraw = choose_withdrawals(
            self.ledger,
            exposure.scores[~np.isin(self.ledger.held().keys, self.ledger.withdrawn)],
            requested=np.union1d(arrays["withdraw"], asked_for),
            share=revision.share,
            budget=self._budget,
        )
        self.ledger.record(Samples.from_arrays(under("admit", arrays)), withdraw)
        exposure.write_table(self.folder / TABLE, self.ledger, self._places)
        old = self.learner
        self.learner = Learner(old.flat.model, self._training_set(), name=old.name, task=old.task)
        if revision.number:
            told = self.ledger.counts()
            log.info("Withdrew %d of %d own samples", told.withdrawn[-1], told.samples)

    def assess(self, note: Revision, arrays: Arrays) -> ClientCounts:
        """Score the last model, and change nothing."""
        exposure = self._measure(note, arrays)
        exposure.write_table(self.folder / TABLE, self.ledger, self._places)
        log.info("Each sample's posterior and status is in %s", self.folder / TABLE)
        return self.ledger.counts().model_copy(update={"found": exposure.found(self.ledger)})

    def _measure(self, note: Revision, arrays: Arrays) -> Exposure:
        exposure = Exposure.measure(self.ledger, self.learner, note, arrays)
        self.learner.flat.load(self._frozen)  # a revision that format 2 stored has others
        return exposure

    def _training_set(self) -> Samples:
        samples = self.ledger.training_set()
        return self._prepare(samples, self.offer.data_schema) if self._prepare else samples


def _own_data(settings: ClientSettings, offer: Offer) -> tuple[Dataset, Samples]:
    try:
        data = read_labelled(
            settings.data, settings, dates=offer.data_schema.reads_dates, only=settings.only_samples
        )
    except InputError as error:
        raise Mismatch("the client cannot read its data", str(error)) from error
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

"""Finds the run that a message is about."""

import logging
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context

from fedsieve.client.participant import Participant, Prepare
from fedsieve.common.protocol.notes import Offer
from fedsieve.common.settings import ClientSettings
from fedsieve.common.storage.files import Arrays, encode_stored, read_stored, write_atomically

log = logging.getLogger(__name__)

_OFFER = "offer.safetensors"


class NotReady(Exception):
    """The server must bring this client up to date first."""


class Site:
    """Finds a node's participant: in memory while the process lives, or else on disk."""

    def __init__(
        self, settings_for: Callable[[Context], ClientSettings], prepare: Prepare | None
    ) -> None:
        self.settings_for = settings_for
        self._prepare = prepare
        self._loaded: dict[int, Participant] = {}

    def join(self, offer: Offer, frozen: Arrays, context: Context) -> Participant:
        participant = self._in_memory(context)
        if (path := self._offer_path(offer.run, context)).exists():
            # The ledger knows samples by their encoding, which therefore stays as first agreed.
            stored, kept = read_stored(path, Offer)
            offer, frozen = (
                offer.model_copy(update={"data_schema": stored.data_schema}),
                kept | frozen,
            )
        if participant is None or participant.offer != offer:
            participant = self._load(offer, frozen, context)
            participant.rehearse()
            self._loaded[context.node_id] = participant
            write_atomically(path, encode_stored(offer, frozen))
            log.info("Joined run %s with %d samples", offer.run, len(participant.ledger.own))
            for difference in participant.differences:
                log.warning("%s", difference)
        return participant

    def find(self, run: str, context: Context) -> Participant:
        participant = self._in_memory(context)
        if participant and participant.offer.run == run:
            return participant
        path = self._offer_path(run, context)
        if not path.exists():
            raise NotReady("it has not joined")
        self._loaded[context.node_id] = self._load(*read_stored(path, Offer), context)
        return self._loaded[context.node_id]

    def _offer_path(self, run: str, context: Context) -> Path:
        return self.settings_for(context).state / run / _OFFER

    def _in_memory(self, context: Context) -> Participant | None:
        participant = self._loaded.get(context.node_id)
        return participant if participant and participant.ledger.is_current() else None

    def _load(self, offer: Offer, frozen: Arrays, context: Context) -> Participant:
        settings, name = self.settings_for(context), context.node_config.get("name")
        return Participant(str(name or context.node_id), settings, offer, frozen, self._prepare)

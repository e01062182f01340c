"""The Flower ClientApp."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedsieve.client.momentum import restore_momentum, save_momentum
from fedsieve.client.participant import LacksFrozen, Mismatch, Participant, Prepare
from fedsieve.client.training import reply_with_gradient
from fedsieve.common.errors import InputError, RunError, printable
from fedsieve.common.learner import Assignment
from fedsieve.common.protocol.messages import (
    LACKS_FROZEN,
    MISMATCH,
    NOT_READY,
    RUN_KEY,
    VERSION,
    Checkpoint,
    Offer,
    Revision,
    Versioned,
    arrays_of,
    note_of,
    pack,
)
from fedsieve.common.settings import ClientSettings, load_settings
from fedsieve.common.storage.files import Arrays, encode_stored, read_stored, write_atomically
from fedsieve.common.task.evaluation import TrainingSet
from fedsieve.common.transport.nodes import failure

log = logging.getLogger(__name__)

_OFFER = "offer.safetensors"


def settings_from_node_config(context: Context) -> ClientSettings:
    """`config` names a TOML file, and the node config's other keys override it."""
    values = {k: v for k, v in context.node_config.items() if k not in ("name", "config")}
    config = context.node_config.get("config")
    return load_settings(ClientSettings, Path(str(config)) if config else None, values)


def client_app(
    settings: ClientSettings | Callable[[Context], ClientSettings] = settings_from_node_config,
    *,
    mods: Sequence[Mod] = (),
    prepare: Prepare | None = None,
) -> ClientApp:
    """The Flower ClientApp that joins a run, trains and revises. examples/flower runs it.

    All that it must remember is in the `Context` or the state folder, since a SuperNode starts a
    new process for every message.

    Args:
        settings: The client's settings, or what gives them. By default, its node config does.
        mods: Flower mods to wrap its train handler in.
        prepare: Changes its training set before it is used.

    >>> client = client_app(ClientSettings(data="data.npz", state="state"))
    """
    app = ClientApp(mods=[_keep_errors_private])
    site = _answer_queries(app, settings, prepare, mods=[])
    app.train(mods=list(mods))(partial(_train, site))
    return app


def add_audit(
    app: ClientApp,
    settings: ClientSettings | Callable[[Context], ClientSettings] = settings_from_node_config,
) -> Callable[[Message, Context], TrainingSet]:
    """Let a ClientApp of your own take part in the audit. examples/quickstart/audited.py does.

    Args:
        app: It gets handlers for the queries `join`, `revise`, `assess` and `checkpoint`.
        settings: The client's settings, or what gives them. By default, its node config does.

    Returns:
        What its train handler must call for its Dataset. That has the samples that the server
        planted, and none that were withdrawn.

    >>> app = ClientApp()
    >>> training_set = add_audit(app, ClientSettings(data="data.npz", state="state"))
    >>> @app.train()
    ... def train(message, context):
    ...     dataset = training_set(message, context)
    """
    site = _answer_queries(app, settings, None, mods=[_keep_errors_private])

    def training_set(message: Message, context: Context) -> TrainingSet:
        configs = message.content.config_records.values()
        if not (runs := [config[RUN_KEY] for config in configs if RUN_KEY in config]):
            raise RunError(
                "this message is of no audited run: pass the server's OwnApp to open_run"
            )
        learner = site.find(Checkpoint.model_validate({"run": runs[0]}).run, context).learner
        return TrainingSet(learner.task, learner.samples)

    return training_set


def _answer_queries(
    app: ClientApp,
    settings: ClientSettings | Callable[[Context], ClientSettings],
    prepare: Prepare | None,
    mods: list[Mod],
) -> "_Site":
    site = _Site(settings if callable(settings) else lambda _: settings, prepare)
    handlers = {"join": _join, "revise": _revise, "assess": _assess, "checkpoint": _checkpoint}
    for action, handler in handlers.items():
        app.query(action, mods=mods)(partial(handler, site))
    return site


class _NotReady(Exception):
    """The server must bring this client up to date first."""


class _Site:
    """Finds a node's participant: in memory while the process lives, or else on disk."""

    def __init__(
        self, settings_for: Callable[[Context], ClientSettings], prepare: Prepare | None
    ) -> None:
        self._settings_for = settings_for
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
            write_atomically(path, encode_stored(offer, frozen))
            log.info("Joined run %s with %d samples", offer.run, len(participant.ledger.own))
        return participant

    def find(self, run: str, context: Context) -> Participant:
        participant = self._in_memory(context)
        if participant and participant.offer.run == run:
            return participant
        path = self._offer_path(run, context)
        if not path.exists():
            raise _NotReady("it has not joined")
        return self._load(*read_stored(path, Offer), context)

    def _offer_path(self, run: str, context: Context) -> Path:
        return self._settings_for(context).state / run / _OFFER

    def _in_memory(self, context: Context) -> Participant | None:
        participant = self._loaded.get(context.node_id)
        return participant if participant and participant.ledger.is_current() else None

    def _load(self, offer: Offer, frozen: Arrays, context: Context) -> Participant:
        settings, name = self._settings_for(context), context.node_config.get("name")
        self._loaded[context.node_id] = Participant(
            str(name or context.node_id), settings, offer, frozen, self._prepare
        )
        return self._loaded[context.node_id]


def _join(site: _Site, message: Message, context: Context) -> Message:
    if (theirs := note_of(message, Versioned).version) != VERSION:
        raise Mismatch(
            f"the version differs: the server runs {printable(theirs)}, the client {VERSION}"
        )
    participant = site.join(note_of(message, Offer), arrays_of(message.content), context)
    return Message(pack(participant.ledger.counts()), reply_to=message)


def _revise(site: _Site, message: Message, context: Context) -> Message:
    revision = note_of(message, Revision)
    participant = site.find(revision.run, context)
    participant.revise(revision, {k: a.copy() for k, a in arrays_of(message.content).items()})
    return Message(pack(participant.ledger.counts()), reply_to=message)


def _assess(site: _Site, message: Message, context: Context) -> Message:
    note = note_of(message, Revision)
    told = site.find(note.run, context).assess(note, arrays_of(message.content))
    return Message(pack(told), reply_to=message)


def _checkpoint(site: _Site, message: Message, context: Context) -> Message:
    run = note_of(message, Checkpoint).run
    save_momentum(site.find(run, context).folder, context, run)
    return Message(pack(), reply_to=message)


def _train(site: _Site, message: Message, context: Context) -> Message:
    work = note_of(message, Assignment)
    participant = site.find(work.run, context)
    if participant.ledger.revisions <= work.cycle:
        raise _NotReady("it has a revision to apply first")
    restore_momentum(participant.folder, context, work)
    return reply_with_gradient(participant.learner, message, context)


def _keep_errors_private(
    message: Message, context: Context, handle: Callable[[Message, Context], Message]
) -> Message:
    """Flower's runtime would send an exception's whole text to the server."""
    try:
        return handle(message, context)
    except _NotReady as error:
        return Message(Error(NOT_READY, str(error)), reply_to=message)
    except LacksFrozen as error:
        return Message(Error(LACKS_FROZEN, str(error)), reply_to=message)
    except InputError as error:
        log.error("Cannot take part: %s", error)
        public = (
            error.public if isinstance(error, Mismatch) else "its settings or state are unusable"
        )
        return Message(Error(MISMATCH, public), reply_to=message)
    except Exception as error:
        return failure(message, error)

"""The Flower ClientApp."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from pydantic import BaseModel

from fedsieve.client.assessment import assess, calibrate, validate
from fedsieve.client.delivery import receive
from fedsieve.client.momentum import restore_momentum, save_momentum
from fedsieve.client.participant import LacksFrozen, Mismatch, Participant, Prepare, read_own
from fedsieve.client.site import NotReady, Site
from fedsieve.client.training import reply_with_gradient
from fedsieve.common.data.profiles import profile_of
from fedsieve.common.errors import InputError, RunError, printable
from fedsieve.common.learner import Assignment
from fedsieve.common.protocol.messages import (
    FOLD_KEY,
    LACKS_FROZEN,
    MISMATCH,
    NOT_READY,
    RUN_KEY,
    arrays_of,
    note_of,
    pack,
)
from fedsieve.common.protocol.notes import (
    VERSION,
    Assessment,
    Checkpoint,
    Offer,
    Release,
    Revision,
    Survey,
    Versioned,
)
from fedsieve.common.settings import ClientSettings, load_settings
from fedsieve.common.storage.files import Arrays
from fedsieve.common.task.evaluation import TrainingSet
from fedsieve.common.transport.nodes import failure

log = logging.getLogger(__name__)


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
        app: It gets handlers for fedsieve's queries, which docs/architecture.md lists.
        settings: The client's settings, or what gives them. By default, its node config does.

    Returns:
        What its train handler must call for its Dataset. That has the samples that the server
        planted, and none that are held out or withdrawn.

    >>> app = ClientApp()
    >>> training_set = add_audit(app, ClientSettings(data="data.npz", state="state"))
    >>> @app.train()
    ... def train(message, context):
    ...     dataset = training_set(message, context)
    """
    site = _answer_queries(app, settings, None, mods=[_keep_errors_private])

    def training_set(message: Message, context: Context) -> TrainingSet:
        configs = message.content.config_records.values()
        if not (config := next((config for config in configs if RUN_KEY in config), None)):
            raise RunError(
                "this message is of no audited run: pass the server's OwnApp to open_run"
            )
        fold = json.loads(str(config.get(FOLD_KEY, "{}")))
        work = Assignment.model_validate(fold | {"run": config[RUN_KEY]})
        participant = site.find(work.run, context)
        samples = participant.learner.samples
        if work.folds:
            samples = samples[participant.seen_by_folds(work.folds, work.fold_count)[0]]
        return TrainingSet(participant.learner.task, samples)

    return training_set


def _answer_queries(
    app: ClientApp,
    settings: ClientSettings | Callable[[Context], ClientSettings],
    prepare: Prepare | None,
    mods: list[Mod],
) -> Site:
    site = Site(settings if callable(settings) else lambda _: settings, prepare)
    handlers: dict[str, Callable[[Site, Message, Context], Message]] = {
        **{f.__name__: partial(_measure, f) for f in (validate, calibrate, assess)},
        **{f.__name__[1:]: f for f in (_survey, _join, _revise, _release, _checkpoint)},
    }
    for name, handler in handlers.items():
        app.query(name, mods=mods)(partial(handler, site))
    return site


def _check_version(message: Message) -> None:
    if (theirs := note_of(message, Versioned).version) != VERSION:
        raise Mismatch(
            f"the version differs: the server runs {printable(theirs)}, the client {VERSION}"
        )


def _survey(site: Site, message: Message, context: Context) -> Message:
    _check_version(message)
    data = read_own(site.settings_for(context))
    try:
        return Message(pack(profile_of(data, note_of(message, Survey).settings)), reply_to=message)
    except InputError as error:  # it may quote a value
        raise Mismatch(
            "the client's data does not fit the server's settings", str(error)
        ) from error


def _join(site: Site, message: Message, context: Context) -> Message:
    _check_version(message)
    participant = site.join(note_of(message, Offer), arrays_of(message.content), context)
    return Message(pack(participant.counts()), reply_to=message)


def _revise(site: Site, message: Message, context: Context) -> Message:
    revision = note_of(message, Revision)
    participant = site.find(revision.run, context)
    participant.revise(revision, {k: a.copy() for k, a in arrays_of(message.content).items()})
    return Message(pack(participant.counts()), reply_to=message)


def _measure(
    answer: Callable[[Participant, Assessment, Arrays], BaseModel],
    site: Site,
    message: Message,
    context: Context,
) -> Message:
    note = note_of(message, Assessment)
    told = answer(site.find(note.run, context), note, arrays_of(message.content))
    return Message(pack(told), reply_to=message)


def _release(site: Site, message: Message, context: Context) -> Message:
    note = note_of(message, Release)
    receive(site.find(note.run, context), note, arrays_of(message.content))
    return Message(pack(), reply_to=message)


def _checkpoint(site: Site, message: Message, context: Context) -> Message:
    run = note_of(message, Checkpoint).run
    save_momentum(site.find(run, context).folder, context, run)
    return Message(pack(), reply_to=message)


def _train(site: Site, message: Message, context: Context) -> Message:
    work = note_of(message, Assignment)
    participant = site.find(work.run, context)
    if participant.ledger.revisions <= work.cycle:
        raise NotReady("it has a revision to apply first")
    if not work.folds:  # those start again from their first round
        restore_momentum(participant.folder, context, work)
    return reply_with_gradient(participant.learner_for(work), message, context)


def _keep_errors_private(
    message: Message, context: Context, handle: Callable[[Message, Context], Message]
) -> Message:
    """Flower's runtime would send an exception's whole text to the server."""
    try:
        return handle(message, context)
    except NotReady as error:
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

"""Finds the schema from the clients, for a server that has no data to fit it on."""

import logging
import time

from flwr.app import Message
from flwr.serverapp import Grid

from fedsieve.common.data import Schema
from fedsieve.common.data.profiles import is_coherent, merged_schema
from fedsieve.common.errors import RunError
from fedsieve.common.models import MODELS
from fedsieve.common.protocol.messages import SURVEY, note_of, pack
from fedsieve.common.protocol.notes import Survey
from fedsieve.common.settings import SchemaSettings, ServerSettings
from fedsieve.server.federation.asking import ask_all
from fedsieve.server.grids.names import NodeNames

log = logging.getLogger(__name__)

MAX_PROFILE_BYTES = 2**24


def survey(grid: Grid, settings: ServerSettings) -> Schema:
    log.info("The server has no shadow data, so it asks the clients to describe theirs")
    wanted = {"task", "classes", "columns", "user", "image_size", "standardise"}
    # Of a model, only whether it takes ids matters here.
    model = settings.model if settings.model in ("auto", *MODELS) else "linear"
    described = SchemaSettings(**settings.model_dump(include=wanted), model=model)
    nodes, until = NodeNames(), time.monotonic() + settings.network.join_wait
    profiles = ask_all(
        grid,
        lambda: nodes.of(grid),
        SURVEY,
        lambda _: pack(Survey(settings=described)),
        _read,
        faulty=settings.faulty,
        deadline=settings.network.deadline,
        fewest=lambda: settings.clients if time.monotonic() < until else settings.quorum,
    )
    if len(profiles) < settings.quorum:
        raise RunError(
            f"only {len(profiles)} clients could describe their data, and {settings.quorum} are "
            "needed. The others' own logs say why."
        )
    return merged_schema(list(profiles.values()), described, settings.faulty)


def _read(reply: Message) -> Schema:
    if not is_coherent(profile := note_of(reply, Schema)):
        raise ValueError("its description of its data contradicts itself, or has too many features")
    return profile

"""Runs the ClientApp against a server, for `client` and for `run`."""

import logging
from pathlib import Path

from flwr.clientapp import ClientApp

from fedsieve.client import client_app, connect
from fedsieve.common.data import read_labelled
from fedsieve.common.settings import ClientProcessSettings

log = logging.getLogger(__name__)


def run_client(
    settings: ClientProcessSettings, address: str, certificates: Path, *, give_up_after: float
) -> None:
    # A bad file should be reported now, not when the server comes up. But a run that this client
    # has joined before knows best how its dates are read.
    read_labelled(settings.data, settings, dates=not any(settings.state.glob("*/*")))
    connect(app_for(settings), address, certificates, give_up_after=give_up_after)
    log.info("The run is over")


def app_for(settings: ClientProcessSettings) -> ClientApp:
    if not settings.attack:
        return client_app(settings)
    from fedsieve.lab.hostile import hostile_app

    return hostile_app(settings, settings.attack)

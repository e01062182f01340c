"""Conducts a run on the gRPC Grid, for `server` and for `run`."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from fedsieve.api.listening import run_listener
from fedsieve.common.errors import InputError
from fedsieve.common.settings import MAX_CLIENTS, ServerSettings
from fedsieve.common.transport.certificates import Bundle
from fedsieve.common.transport.open_files import allow_open_files
from fedsieve.report.page import write_report
from fedsieve.server import GrpcGrid, open_run
from fedsieve.server.federation.events import Listener
from fedsieve.server.federation.opening import Run
from fedsieve.server.run.records import Summary

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 15


def run_server(
    settings: ServerSettings,
    out: Path,
    certificates: Path,
    *,
    resume: bool,
    on_event: Listener,
    on_verdict: Callable[[], object] = lambda: None,
) -> Summary:
    """`on_verdict` is called before the clients are told that the run is over."""
    Bundle.read(certificates)  # before the folder is claimed
    address = settings.network.listen
    with (
        run_listener(out, on_event, tensorboard=settings.tensorboard) as listener,
        open_run(out, settings, resume=resume, on_event=listener) as run,
        grid_for(run, settings.clients, address, certificates) as grid,
    ):
        log.info("Listening on %s:%d", address.rpartition(":")[0], grid.port)
        # The clients of a finished run may never have heard so.
        until = time.monotonic() + (_FAREWELL_SECONDS if run.has_ended else 0)
        while time.monotonic() < until and len(grid.names()) < settings.clients:
            time.sleep(0.1)
        summary = run.conduct(grid)
        on_verdict()
        write_report(out)
        return summary


def grid_for(run: Run, clients: int, address: str, certificates: Path) -> GrpcGrid:
    if (room := allow_open_files(MAX_CLIENTS)) < clients:
        raise InputError(
            f"this machine's limit on open files leaves room for {room} clients, not {clients}: "
            "raise the hard limit that `ulimit -Hn` shows"
        )
    return GrpcGrid(address, certificates, max_reply_bytes=run.max_reply_bytes)

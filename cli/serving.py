"""Runs the ServerApp on the gRPC Grid, for `server` and for `run`."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid

from fedsieve.cli.console import TIMESTAMP, show_logs
from fedsieve.cli.progress import live_progress
from fedsieve.cli.summary import close_run
from fedsieve.common.errors import InputError
from fedsieve.common.open_files import allow_open_files
from fedsieve.common.presets import settled
from fedsieve.common.settings import MAX_CLIENTS, ServerSettings
from fedsieve.common.wire.certificates import Bundle
from fedsieve.server import GrpcGrid, server_app
from fedsieve.server.federation import Federation
from fedsieve.server.holdings import Holdings
from fedsieve.server.store import RunStore, settings_for

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 15


def run_server(
    settings: ServerSettings,
    out: Path,
    certificates: Path,
    *,
    resume: bool,
    on_verdict: Callable[[], object] = lambda: None,
) -> int:
    show_logs(prefix=TIMESTAMP)
    Bundle.read(certificates)  # before the folder is claimed
    settings = settings_for(out, settings)
    holdings = Holdings.read(settings)
    settings = settled(settings, holdings.schema)
    with RunStore(out, settings, holdings.fingerprints(), resume=resume) as store:

        def on_listening(grid: GrpcGrid) -> None:
            log.info("Listening on %s:%d", settings.network.listen.rpartition(":")[0], grid.port)
            # The clients of a finished run may never have heard so.
            until = time.monotonic() + (_FAREWELL_SECONDS if store.finished() else 0)
            while time.monotonic() < until and len(grid.names()) < settings.clients:
                time.sleep(0.1)

        return serve(
            settings,
            holdings,
            store,
            settings.network.listen,
            certificates,
            on_listening,
            on_verdict,
        )


def serve(
    settings: ServerSettings,
    holdings: Holdings,
    store: RunStore,
    address: str,
    certificates: Path,
    on_listening: Callable[[GrpcGrid], None],
    on_verdict: Callable[[], object] = lambda: None,
) -> int:
    """Conduct the run to its end, and give the exit status."""
    if (room := allow_open_files(MAX_CLIENTS)) < settings.clients:
        raise InputError(
            f"this machine's limit on open files leaves room for {room} clients, not "
            f"{settings.clients}: raise the hard limit that `ulimit -Hn` shows"
        )
    federation = prepare(settings, holdings, store)
    with GrpcGrid(address, certificates, max_reply_bytes=federation.max_reply_bytes) as grid:
        on_listening(grid)
        conduct(federation, grid, settings.rounds, store.folder)
        on_verdict()
        return close_run(store.folder)


def prepare(settings: ServerSettings, holdings: Holdings, store: RunStore) -> Federation:
    _describe(settings, holdings)
    log.info("Writing to %s", store.folder)
    return Federation(settings, holdings, store)


def conduct(federation: Federation, grid: Grid, rounds: int, folder: Path) -> None:
    with live_progress(rounds, folder) as federation.on_event:
        context = Context(grid.run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), {})
        server_app(federation)(grid, context)


def _describe(settings: ServerSettings, holdings: Holdings) -> None:
    shadow = holdings.shadow
    log.info(
        "%d clients, of which %d may be hostile. The server holds %d shadow (%d sealed), %d anchor "
        "and %d test samples.",
        *(settings.clients, settings.faulty, len(shadow.samples), shadow.count_of(shadow.sealed)),
        *(len(holdings.anchor), len(holdings.test)),
    )
    schema = holdings.schema
    if columns := [f"{column.name} ({column.kind})" for column in schema.columns]:
        log.info("Columns: %s%s", ", ".join(columns[:20]), ", …" * (len(columns) > 20))
    log.info(
        "The model is %s, for %s.%s",
        settings.model,
        f"{len(schema.classes)} classes" if schema.classes else "a number",
        f" Membership is per {schema.user}." if schema.user else "",
    )
    if not settings.faulty:
        log.warning("With f = 0, no hostile client can be outvoted. That takes at least 3 clients.")

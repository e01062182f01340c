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
from fedsieve.common.data.columns import Column
from fedsieve.common.errors import InputError
from fedsieve.common.open_files import allow_open_files
from fedsieve.common.settings import MAX_CLIENTS, ServerSettings
from fedsieve.common.wire.certificates import Bundle
from fedsieve.server import GrpcGrid, server_app
from fedsieve.server.federation import Federation
from fedsieve.server.holdings import Holdings
from fedsieve.server.opening import open_server_run
from fedsieve.server.store import RunStore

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
    settings, holdings, store = open_server_run(settings, out, resume=resume)
    with store:

        def on_listening(grid: GrpcGrid) -> None:
            log.info("Listening on %s:%d", settings.network.listen.rpartition(":")[0], grid.port)
            # The clients of a finished run may never have heard so.
            until = time.monotonic() + (_FAREWELL_SECONDS if store.finished() else 0)
            while time.monotonic() < until and len(grid.names()) < settings.clients:
                time.sleep(0.1)

        federation, address = prepare(settings, holdings, store), settings.network.listen
        return serve(federation, settings, out, address, certificates, on_listening, on_verdict)


def serve(
    federation: Federation,
    settings: ServerSettings,
    out: Path,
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
    with GrpcGrid(address, certificates, max_reply_bytes=federation.max_reply_bytes) as grid:
        on_listening(grid)
        conduct(federation, grid, settings.rounds, out)
        on_verdict()
        return close_run(out)


def prepare(
    settings: ServerSettings, holdings: Holdings, store: RunStore, *, needs_everyone: bool = False
) -> Federation:
    _describe(settings, holdings)
    log.info("Writing to %s", store.folder)
    return Federation(settings, holdings, store, needs_everyone=needs_everyone)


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
    if columns := list(map(_described, schema.columns)):
        log.info("Columns: %s%s", ", ".join(columns[:20]), ", …" * (len(columns) > 20))
    log.info(
        "The model is %s, for %s.%s",
        settings.model,
        f"{len(schema.classes)} classes" if schema.classes else "a number",
        f" Membership is per {schema.user}." if schema.user else "",
    )
    if not settings.faulty:
        log.warning("With f = 0, no hostile client can be outvoted. That takes at least 3 clients.")


def _described(column: Column) -> str:
    if column.kind == "category" and column.buckets:
        return f"{column.name} (category: {len(column.categories)} named, the rare ones pooled)"
    return f"{column.name} ({column.kind})"

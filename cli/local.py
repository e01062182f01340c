"""The `run` command: a server here, and a process for each client."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from fedsieve.cli.console import show_logs
from fedsieve.cli.launcher import LocalClient, Plan
from fedsieve.common.settings import ClientProcessSettings, RunSettings

if TYPE_CHECKING:
    from fedsieve.lab.parties import Parties
    from fedsieve.server import GrpcGrid


def run_locally(settings: RunSettings, out: Path, *, resume: bool) -> int:
    show_logs()
    with (
        TemporaryDirectory(prefix="fedsieve-") as scratch,
        _launcher(folder := Path(scratch)) as launcher,
    ):
        # The launcher imports torch on another core meanwhile.
        import torch

        from fedsieve.cli.provision import write_parties
        from fedsieve.cli.serving import prepare, serve
        from fedsieve.lab.attacks import find_attack
        from fedsieve.lab.parties import share_out
        from fedsieve.server.store import check_unused

        check_unused(out, resume=resume)
        if settings.attack:
            find_attack(settings.attack)  # a bad name should fail here, not in a client
        threads = max(1, torch.get_num_threads() // settings.clients)
        torch.set_num_threads(threads)
        parties = share_out(settings, out)
        write_parties(folder, parties, hosts=[])
        clients = [
            LocalClient(
                certificates=folder / name, settings=_client_settings(parties, name, folder, out)
            )
            for name in parties.clients
        ]

        def start_clients(grid: "GrpcGrid") -> None:
            def watch() -> None:
                if launcher.wait():
                    grid.abort("a client process failed: its message is above")

            if not store.finished():
                plan = Plan(
                    address=f"127.0.0.1:{grid.port}",
                    imports=sys.path,
                    threads=threads,
                    clients=clients,
                )
                assert launcher.stdin
                print(plan.model_dump_json(), file=launcher.stdin, flush=True)
                threading.Thread(target=watch, daemon=True).start()

        with parties.open_store(out, resume=resume) as store:
            federation = prepare(parties.settings, parties.holdings, store, needs_everyone=True)
            address, certificates = "127.0.0.1:0", folder / "server"
            return serve(federation, parties.settings, out, address, certificates, start_clients)


def run_in_process(settings: RunSettings, out: Path, *, resume: bool) -> int:
    """With the clients as function calls, for code that no other process could import."""
    from fedsieve.cli.joining import app_for
    from fedsieve.cli.provision import write_data
    from fedsieve.cli.serving import conduct, prepare
    from fedsieve.cli.summary import close_run
    from fedsieve.lab.parties import share_out
    from fedsieve.server import MemoryGrid

    show_logs()
    parties = share_out(settings, out)
    with (
        TemporaryDirectory(prefix="fedsieve-") as scratch,
        parties.open_store(out, resume=resume) as store,
    ):
        write_data(folder := Path(scratch), parties)
        apps = {n: app_for(_client_settings(parties, n, folder, out)) for n in parties.clients}
        federation = prepare(parties.settings, parties.holdings, store, needs_everyone=True)
        conduct(federation, MemoryGrid(apps), parties.settings.rounds, out)
        return close_run(out)


def _client_settings(
    parties: "Parties", name: str, folder: Path, out: Path
) -> ClientProcessSettings:
    return ClientProcessSettings(
        data=folder / name / "data.npz", state=out / "clients" / name, **parties.choices_of(name)
    )


@contextlib.contextmanager
def _launcher(folder: Path) -> Iterator[subprocess.Popen[str]]:
    """In a session of its own, so that Ctrl-C reaches only this process, which then ends it."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "fedsieve.cli.launcher", str(folder)],
        stdin=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()

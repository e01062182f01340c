"""Starts `run`'s client processes, by forking, so that they share one import of torch.

It reads a plan from standard input. When that pipe closes, `run` has died, however suddenly, and
the launcher ends every client and removes the throwaway keys and data.
"""

import logging
import multiprocessing
import os
import shutil
import signal
import sys
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from pydantic import BaseModel

from fedsieve.cli.console import show_logs
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.open_files import allow_open_files
from fedsieve.common.settings import ClientProcessSettings

_MAX_RESTARTS = 3
_GIVE_UP_SECONDS = 60


class LocalClient(BaseModel):
    settings: ClientProcessSettings
    certificates: Path


class Plan(BaseModel):
    address: str
    imports: list[str]
    """Where `run` finds modules, so that a client finds the same model."""
    threads: int
    clients: list[LocalClient]


def main() -> None:
    import fedsieve.cli.joining  # noqa: F401  (once, before any fork)

    try:
        if line := sys.stdin.readline():
            _supervise(Plan.model_validate_json(line))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def _supervise(plan: Plan) -> None:
    """Restart a client that is killed. Return when `run` dies or a client fails by itself."""
    allow_open_files(len(plan.clients))
    running: dict[int, tuple[BaseProcess, LocalClient, int]] = {}

    def start(client: LocalClient, restarts: int) -> None:
        process = multiprocessing.get_context("fork").Process(target=_be, args=(client, plan))
        process.start()
        running[process.sentinel] = process, client, restarts

    for client in plan.clients:
        start(client, 0)
    while True:
        for ready in wait([sys.stdin.fileno(), *running]):
            if ready not in running:
                return
            process, client, restarts = running.pop(ready)
            process.join()
            if (process.exitcode or 0) < 0 and restarts < _MAX_RESTARTS:
                start(client, restarts + 1)
            elif process.exitcode:
                return


def _be(client: LocalClient, plan: Plan) -> None:
    import torch

    from fedsieve.cli.joining import take_part

    torch.set_num_threads(plan.threads)
    sys.path.extend(plan.imports)
    name = client.certificates.name
    show_logs(prefix=f"{name}: ", level=logging.ERROR)
    try:
        take_part(
            client.settings, plan.address, client.certificates, give_up_after=_GIVE_UP_SECONDS
        )
    except (InputError, RunError) as error:
        sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main()

"""Starts `run`'s client processes, by forking, so that they share one import of torch.

It reads a plan from standard input. When that pipe closes, `run` has died, however suddenly, and
the launcher ends every client and removes the throwaway keys and data.
"""

import contextlib
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fedsieve.common.errors import InputError, RunError
from fedsieve.common.settings import ClientProcessSettings
from fedsieve.common.transport.open_files import allow_open_files

log = logging.getLogger(__name__)

_MAX_RESTARTS = 3
_GIVE_UP_SECONDS = 60


class _Plan(BaseModel):
    address: str
    imports: list[str]
    """Where `run` finds modules, so that a client finds the same model."""
    threads: int
    clients: dict[str, ClientProcessSettings]


class Launcher:
    """`run`'s end of the launcher. `folder` has a bundle for each client, under its name.

    What the clients write to standard error goes to this process's log.
    """

    def __init__(self, folder: Path) -> None:
        # In a session of its own, so that Ctrl-C reaches only this process, which then ends it.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(folder)],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._said: list[str] = []
        self._relay: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        if self._relay:
            self._relay.join()
        self._process.communicate()
        if isinstance(error, InputError | RunError) and self._said:
            error.add_note("The clients said:\n" + "".join(self._said))

    def start(
        self,
        clients: dict[str, ClientProcessSettings],
        port: int,
        threads: int,
        on_failure: Callable[[str], object],
    ) -> None:
        def relay() -> None:
            for line in self._process.stderr or ():
                log.warning("%s", line.rstrip())
                self._said = [*self._said[-19:], line]
            on_failure("a client process failed")

        plan = _Plan(
            address=f"127.0.0.1:{port}", imports=sys.path, threads=threads, clients=clients
        )
        print(plan.model_dump_json(), file=self._process.stdin, flush=True)
        self._relay = threading.Thread(target=relay, daemon=True)
        self._relay.start()


def main() -> None:
    import sklearn.metrics  # noqa: F401  (these once, before any fork)

    import fedsieve.api.joining  # noqa: F401

    try:
        if line := sys.stdin.readline():
            _supervise(_Plan.model_validate_json(line))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def _supervise(plan: _Plan) -> None:
    """Restart a client that is killed. Return when `run` dies or a client fails by itself."""
    allow_open_files(len(plan.clients))
    running: dict[int, tuple[BaseProcess, str, int]] = {}

    def start(name: str, restarts: int) -> None:
        process = multiprocessing.get_context("fork").Process(target=_be, args=(name, plan))
        process.start()
        running[process.sentinel] = process, name, restarts

    for name in plan.clients:
        start(name, 0)
    while True:
        for ready in wait([sys.stdin.fileno(), *running]):
            if ready not in running:
                return
            process, name, restarts = running.pop(ready)
            process.join()
            if (process.exitcode or 0) < 0 and restarts < _MAX_RESTARTS:
                start(name, restarts + 1)
            elif process.exitcode:
                return


def _be(name: str, plan: _Plan) -> None:
    import torch

    from fedsieve.api.joining import app_for
    from fedsieve.client import connect

    torch.set_num_threads(plan.threads)
    sys.path.extend(plan.imports)
    handler, logger = logging.StreamHandler(), logging.getLogger("fedsieve")
    handler.setFormatter(logging.Formatter(f"{name}: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.ERROR)
    try:
        app, bundle = app_for(plan.clients[name]), Path(sys.argv[1], name)
        connect(app, plan.address, bundle, give_up_after=_GIVE_UP_SECONDS)
    except (InputError, RunError) as error:
        sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main()

"""The functions and classes of `fedsieve.api`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fedsieve.api.auditing import audit_model
from fedsieve.api.digits import demo_settings
from fedsieve.api.joining import run_client
from fedsieve.api.listening import log_as_events
from fedsieve.api.local import run_locally
from fedsieve.api.objects import named
from fedsieve.api.predicting import Predictor
from fedsieve.api.project import new_project as new
from fedsieve.api.provisioning import provision_parties
from fedsieve.api.serving import run_server
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.settings import (
    ClientProcessSettings,
    LabSettings,
    RunSettings,
    ServerSettings,
    load_settings,
)
from fedsieve.common.transport.authority import Authority
from fedsieve.report.page import write_report as report
from fedsieve.server.audit import AuditReport
from fedsieve.server.federation.events import Event, Listener, Logged, Started, ignore
from fedsieve.server.run.records import CycleAudit, RoundLine, Summary

if TYPE_CHECKING:
    from fedsieve.lab.trial import TrialResult

__all__ = [
    "Authority",
    "CycleAudit",
    "Event",
    "InputError",
    "Logged",
    "Predictor",
    "RoundLine",
    "RunError",
    "Started",
    "Summary",
    "audit",
    "client",
    "demo",
    "lab",
    "new",
    "provision",
    "report",
    "run",
    "server",
]

Location = str | Path


def run(
    out: Location,
    *,
    config: Location | None = None,
    resume: bool = False,
    on_event: Listener = ignore,
    **settings: Any,
) -> Summary:
    """Share data out among clients on this machine; train, audit and retrain.

    Args:
        out: The folder for the results. It is never overwritten.
        config: A TOML file of settings.
        resume: Whether to go on with the run in `out`, if there is one.
        on_event: Is called with `Started`, each `RoundLine`, `CycleAudit` and `Logged`.
        settings: They override the file. Code and data may be given as Python objects.
    """
    with _as_a_guest(on_event), named(settings) as given:
        checked = load_settings(RunSettings, _path(config), given)
        return run_locally(checked, Path(out), resume=resume, on_event=on_event)


def demo(out: Location, *, seed: int = 0, on_event: Listener = ignore) -> Summary:
    """`run` on handwritten digits with one attacker. Its first audit fails on purpose."""
    with _as_a_guest(on_event), demo_settings({"seed": seed}) as settings:
        return run_locally(settings, Path(out), resume=False, on_event=on_event)


def server(
    out: Location,
    *,
    certs: Location,
    config: Location | None = None,
    resume: bool = False,
    on_event: Listener = ignore,
    **settings: Any,
) -> Summary:
    """Serve one run to clients elsewhere. `certs` is its bundle, and the rest is as in `run`."""
    with _as_a_guest(on_event), named(settings) as given:
        checked = load_settings(ServerSettings, _path(config), given)
        return run_server(checked, Path(out), Path(certs), resume=resume, on_event=on_event)


def client(
    address: str,
    *,
    certs: Location,
    config: Location | None = None,
    give_up_after: float = 86_400,
    **settings: Any,
) -> None:
    """Take part in a run until it ends. What its owner should know goes to Python's `logging`.

    Args:
        address: The server's HOST:PORT.
        certs: This client's bundle.
        config: A TOML file of settings.
        give_up_after: For how many seconds to retry a server that is out of reach.
        settings: They override the file.
    """
    with named(settings) as given:
        checked = load_settings(ClientProcessSettings, _path(config), given)
        run_client(checked, address, Path(certs), give_up_after=give_up_after)


def audit(
    saved: Location,
    out: Location,
    *,
    cache: Location | None = None,
    config: Location | None = None,
    **settings: Any,
) -> AuditReport:
    """Measure what a saved model gives away of its training data.

    Args:
        saved: A run's folder, or a safetensors file.
        out: The folder for the results.
        cache: A folder that keeps reference models for later audits.
        config: A TOML file of settings.
        settings: They override the file, and must give `shadow`.
    """
    with _as_a_guest(), named(settings) as given:
        return audit_model(Path(saved), Path(out), _path(cache), _path(config), given)


def lab(
    out: Location, *, config: Location | None = None, jobs: int | None = None, **settings: Any
) -> list["TrialResult"]:
    """Compare rules under attack, in `jobs` processes. A sweep that is in `out` is resumed."""
    from fedsieve.api.sweeping import run_lab

    with _as_a_guest(), named(settings) as given:
        return run_lab(load_settings(LabSettings, _path(config), given), Path(out), jobs)


def provision(
    out: Location, *, hosts: Sequence[str] = (), config: Location | None = None, **settings: Any
) -> None:
    """Write a folder for each party of a trial deployment, whose server is reached at `hosts`."""
    with _as_a_guest(), named(settings) as given:
        provision_parties(Path(out), hosts, _path(config), {"data": None} | given)


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


@contextmanager
def _as_a_guest(on_event: Listener = ignore) -> Iterator[None]:
    """The process is the caller's: its terminal and its number of threads stay as they were."""
    threads = torch.get_num_threads()
    try:
        with log_as_events(on_event):
            yield
    finally:
        torch.set_num_threads(threads)

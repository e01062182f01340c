"""The functions and classes of `fedsieve.api`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fedsieve.api.auditing import audit_model
from fedsieve.api.checking import Checkup, check_data
from fedsieve.api.digits import demo_settings
from fedsieve.api.joining import run_client
from fedsieve.api.listening import log_as_events
from fedsieve.api.local import run_locally
from fedsieve.api.objects import named
from fedsieve.api.predicting import Code, Predictor
from fedsieve.api.project import new_project as new
from fedsieve.api.provisioning import provision_parties
from fedsieve.api.serving import run_server
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.plugins import needs_extra
from fedsieve.common.settings import (
    CheckSettings,
    ClientProcessSettings,
    LabSettings,
    RunSettings,
    ServerSettings,
    load_settings,
)
from fedsieve.common.transport.authority import Authority
from fedsieve.report.page import write_report as report
from fedsieve.server.audit import AuditReport
from fedsieve.server.federation.events import Event, Listener, Logged, Stage, Started, ignore
from fedsieve.server.run.records import CycleAudit, RoundLine, Summary

if TYPE_CHECKING:
    from fedsieve.lab.trial import TrialResult

__all__ = [
    "Authority",
    "Checkup",
    "CycleAudit",
    "Event",
    "InputError",
    "Logged",
    "Predictor",
    "RoundLine",
    "RunError",
    "Stage",
    "Started",
    "Summary",
    "audit",
    "check",
    "client",
    "demo",
    "export",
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
        on_event: Is called with `Started`, each `Stage`, `RoundLine`, `CycleAudit` and `Logged`.
        settings: They override the file. Code and data may be given as Python objects.

    >>> events = []
    >>> summary = run("runs/second", data="data.npz", clients=3, rounds=5, on_event=events.append)
    >>> [event.round for event in events if isinstance(event, RoundLine) and event.cycle == 0]
    [1, 2, 3, 4, 5]
    """
    with _as_a_guest(on_event), named(settings) as given:
        checked = load_settings(RunSettings, _path(config), given)
        return run_locally(checked, Path(out), resume=resume, on_event=on_event)


def check(data: Any, *, config: Location | None = None, **settings: Any) -> Checkup:
    """Read a party's data as a run would, and say what looks wrong. Nothing is trained or sent.

    Args:
        data: A path, or a pandas or Polars DataFrame.
        config: A TOML file of settings.
        settings: They override the file.

    >>> list(check("data.npz").classes)
    ['0', '1', '2', '3']
    """
    with named(settings | {"data": data}) as given:
        return check_data(load_settings(CheckSettings, _path(config), given))


def demo(out: Location, *, seed: int = 0, on_event: Listener = ignore) -> Summary:
    """`run` on handwritten digits with one attacker. Its first audit fails on purpose.

    Args:
        out: The folder for the results.
        seed: Picks the split, the wrong labels and the members.
        on_event: As in `run`.

    >>> demo("runs/demo").verdict  # doctest: +SKIP
    'passed'
    """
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
    """Serve one run to clients elsewhere.

    Args:
        out: The folder for the results. It is never overwritten.
        certs: The server's bundle.
        config: A TOML file of settings.
        resume: Whether to go on with the run in `out`, if there is one.
        on_event: As in `run`.
        settings: They override the file.

    >>> from threading import Thread
    >>> own = {"certs": "certs/clients/north", "data": "data.npz", "state": "state"}
    >>> Thread(target=client, args=["127.0.0.1:9447"], kwargs=own).start()
    >>> held = {"shadow": "shadow.npz", "test": "test.npz", "network": {"listen": "127.0.0.1:9447"}}
    >>> server("runs/served", certs="certs/server", clients=1, rounds=5, **held).clients.keys()
    dict_keys(['north'])
    """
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

    >>> own = {"certs": "certs/clients/north", "data": "data.npz", "state": "state"}
    >>> client("127.0.0.1:9447", give_up_after=0, **own)  # with no server there
    Traceback (most recent call last):
    fedsieve.common.errors.RunError: gave up on 127.0.0.1:9447 after 0 s: ...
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

    >>> audit("runs/first", "audits/first", shadow="shadow.npz", test="test.npz").verdict
    'inconclusive'
    """
    with _as_a_guest(), named(settings) as given:
        return audit_model(Path(saved), Path(out), _path(cache), _path(config), given)


def export(run: Location, out: Location, *, model: Code = None) -> float:
    """Write a run's model as ONNX. Give the most by which onnxruntime's predictions differ.

    Args:
        run: A run's folder, a client's folder for it, or its model file. It must be released.
        out: The file to write.
        model: The function that builds the model, if it is your own.

    >>> export("runs/first", "model.onnx") < 0.001
    True
    """
    with needs_extra("onnx"):
        from fedsieve.api.exporting import export_onnx

    return export_onnx(Predictor(run, model=model), Path(out))


def lab(
    out: Location, *, config: Location | None = None, jobs: int | None = None, **settings: Any
) -> list["TrialResult"]:
    """Compare rules under attack.

    Args:
        out: The folder for the results. A sweep that is in it is resumed.
        config: A TOML file that says what to sweep.
        jobs: How many processes to use. By default, one for each core.
        settings: They override the file.

    >>> sweep = {"attacks": ["ipm"], "clients": 5, "attackers": 1, "rounds": 3}
    >>> sweep["rules"] = [{"name": "sieve", "anchor_size": 20}]
    >>> lab("runs/sweep", data="data.npz", test="test.npz", jobs=1, **sweep)[-1].attack
    'ipm'
    """
    from fedsieve.api.sweeping import run_lab

    with _as_a_guest(), named(settings) as given:
        return run_lab(load_settings(LabSettings, _path(config), given), Path(out), jobs)


def provision(
    out: Location, *, hosts: Sequence[str] = (), config: Location | None = None, **settings: Any
) -> None:
    """Write certificates, data and settings for a trial deployment.

    Args:
        out: Gets a folder for the server, and one for each client.
        hosts: The names or addresses at which clients reach the server.
        config: A TOML file of settings, as for `run`.
        settings: They override the file. With no `data`, the demo's is used.

    >>> provision("parties", data="data.npz", clients=3)
    >>> Path("parties/client-3/settings.toml").exists()
    True
    """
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

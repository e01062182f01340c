"""The commands that take settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fedsieve.cli.audit import audit_model
from fedsieve.cli.demo import demo_settings
from fedsieve.cli.joining import run_client
from fedsieve.cli.lab import run_lab
from fedsieve.cli.local import run_in_process, run_locally
from fedsieve.cli.provision import provision as write_folders
from fedsieve.cli.serving import run_server
from fedsieve.common.plugins import name_of
from fedsieve.common.settings import (
    ClientProcessSettings,
    LabSettings,
    RunSettings,
    ServerSettings,
    load_settings,
)
from fedsieve.lab.trial import Outcome
from fedsieve.server.audit import AuditReport
from fedsieve.server.records import Summary
from fedsieve.server.store import read_summary

Location = str | Path


def run(
    out: Location, *, config: Location | None = None, resume: bool = False, **settings: Any
) -> Summary:
    """Code that was defined in a notebook exists in no other process, so its clients run here."""
    checked = load_settings(RunSettings, _path(config), _named(settings))
    names = (checked.model, checked.loss, checked.attack or "")
    start = run_in_process if any(n.startswith("__main__:") for n in names) else run_locally
    with _threads_kept():
        start(checked, Path(out), resume=resume)
    return read_summary(Path(out))


def demo(out: Location, *, seed: int = 0) -> Summary:
    with TemporaryDirectory(prefix="fedsieve-") as folder, _threads_kept():
        run_locally(demo_settings(Path(folder), {"seed": seed}), Path(out), resume=False)
    return read_summary(Path(out))


def server(
    out: Location,
    *,
    certs: Location,
    config: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> Summary:
    checked = load_settings(ServerSettings, _path(config), _named(settings))
    with _threads_kept():
        run_server(checked, Path(out), Path(certs), resume=resume)
    return read_summary(Path(out))


def client(
    address: str,
    *,
    certs: Location,
    config: Location | None = None,
    give_up_after: float = 86_400,
    **settings: Any,
) -> None:
    checked = load_settings(ClientProcessSettings, _path(config), _named(settings))
    run_client(checked, address, Path(certs), give_up_after=give_up_after)


def audit(
    saved: Location,
    out: Location,
    *,
    cache: Location | None = None,
    config: Location | None = None,
    **settings: Any,
) -> AuditReport:
    with _threads_kept():
        return audit_model(Path(saved), Path(out), _path(cache), _path(config), _named(settings))


def lab(
    out: Location, *, config: Location | None = None, jobs: int | None = None, **settings: Any
) -> list[Outcome]:
    with _threads_kept():
        return run_lab(load_settings(LabSettings, _path(config), _named(settings)), Path(out), jobs)


def provision(
    out: Location, *, hosts: Sequence[str] = (), config: Location | None = None, **settings: Any
) -> None:
    write_folders(Path(out), hosts, _path(config), {"data": None} | _named(settings))


def _named(value: Any) -> Any:
    """Settings hold the names of functions and classes, not the things themselves."""
    if isinstance(value, dict):
        return {key: _named(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_named, value))
    return name_of(value) if callable(value) else value


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


@contextmanager
def _threads_kept() -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)

"""Writes a folder for each party, holding its bundle and its data and nothing else."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedsieve.api.digits import demo_settings
from fedsieve.api.splitting import share_out
from fedsieve.common.data import write_npz
from fedsieve.common.errors import InputError
from fedsieve.common.settings import RunSettings, ServerSettings, load_settings
from fedsieve.common.storage.files import write_atomically
from fedsieve.common.transport.authority import Authority

log = logging.getLogger(__name__)

SETTINGS = "settings.toml"


def provision_parties(
    out: Path, hosts: Sequence[str], config: Path | None, flags: dict[str, Any]
) -> None:
    if (out / "server" / SETTINGS).exists():
        log.info("%s is provisioned already, and stays as it is.", out)
        return
    if any(path.is_file() for path in out.rglob("*")):
        raise InputError(f"{out} is not empty, and is never overwritten: give another --out")
    if config or flags["data"]:
        parties = share_out(load_settings(RunSettings, config, flags), as_files=True)
    else:
        with demo_settings(flags) as settings:
            parties = share_out(settings, as_files=True)
    write_bundles(out, parties.clients, hosts)
    for name, data in parties.clients.items():
        write_npz(out / name / "data.npz", data)
        own = {"data": "data.npz", "state": "state"} | parties.choices_of(name)
        for key in ("holdout_key", "earlier_states"):  # a deployed client keeps its own
            own.pop(key, None)
        write_atomically(out / name / SETTINGS, tomli_w.dumps(own).encode())
    held = {role: data for role in ("shadow", "test") if (data := getattr(parties, role))}
    for role, data in held.items():
        write_npz(out / "server" / f"{role}.npz", data)
    shared = parties.settings.model_dump(
        mode="json",
        include=ServerSettings.model_fields.keys() - {"reader"},
        exclude_unset=True,
        exclude_none=True,
    )
    classes = parties.holdings.schema.classes
    shared |= {role: f"{role}.npz" for role in held}
    if not parties.holdings.schema.is_opaque:
        shared |= {"classes": classes} if classes else {"task": "regression"}
    write_atomically(out / "server" / SETTINGS, tomli_w.dumps(shared).encode())
    log.info("Wrote the server's folder and %d clients' to %s", len(parties.clients), out)


def write_bundles(out: Path, clients: Iterable[str], hosts: Sequence[str]) -> None:
    authority = Authority.create(out / "authority", hosts=hosts)
    shutil.copytree(authority.folder / "server", out / "server", dirs_exist_ok=True)
    for name in clients:
        shutil.copytree(authority.issue_client(name), out / name, dirs_exist_ok=True)

"""Writes a folder for each party, holding its bundle and its data and nothing else."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from fedsieve.cli.console import console, show_logs
from fedsieve.cli.demo import demo_settings
from fedsieve.common.data import write_npz
from fedsieve.common.errors import InputError
from fedsieve.common.files import write_atomically
from fedsieve.common.settings import RunSettings, ServerSettings, load_settings
from fedsieve.common.wire.authority import Authority
from fedsieve.lab.parties import Parties, share_out

SETTINGS = "settings.toml"


def provision(out: Path, hosts: Sequence[str], config: Path | None, flags: dict[str, Any]) -> None:
    show_logs()
    if (out / "server" / SETTINGS).exists():
        console.print(f"{out} is provisioned already, and stays as it is.")
        return
    if any(path.is_file() for path in out.rglob("*")):
        raise InputError(f"{out} is not empty, and is never overwritten: give another --out")
    with TemporaryDirectory(prefix="fedsieve-") as folder:
        if config or flags["data"]:
            settings = load_settings(RunSettings, config, flags)
        else:
            settings = demo_settings(Path(folder), flags)
        parties = share_out(settings)
    write_parties(out, parties, hosts)
    for name in parties.clients:
        own = {"data": "data.npz", "state": "state"} | parties.choices_of(name)
        write_atomically(out / name / SETTINGS, tomli_w.dumps(own).encode())
    write_npz(out / "server" / "shadow.npz", parties.shadow)
    write_npz(out / "server" / "test.npz", parties.test)
    shared = parties.settings.model_dump(
        mode="json",
        include=ServerSettings.model_fields.keys() - {"reader"},
        exclude_unset=True,
        exclude_none=True,
    )
    classes = parties.holdings.schema.classes
    shared |= {"shadow": "shadow.npz", "test": "test.npz"}
    shared |= {"classes": classes} if classes else {"task": "regression"}
    write_atomically(out / "server" / SETTINGS, tomli_w.dumps(shared).encode())
    console.print(f"Wrote the server's folder and {len(parties.clients)} clients' to {out}")


def write_parties(out: Path, parties: Parties, hosts: Sequence[str]) -> None:
    authority = Authority.create(out / "authority", hosts=hosts)
    shutil.copytree(authority.folder / "server", out / "server", dirs_exist_ok=True)
    for name in parties.clients:
        shutil.copytree(authority.issue_client(name), out / name, dirs_exist_ok=True)
    write_data(out, parties)


def write_data(out: Path, parties: Parties) -> None:
    for name, data in parties.clients.items():
        write_npz(out / name / "data.npz", data)

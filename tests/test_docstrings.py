"""The examples in the public classes' and functions' docstrings run as they are written."""

import doctest
import importlib

import pytest
from support import ROOT, InMemory, save_blobs

from fedsieve.common.transport.authority import Authority

MODULES = [
    ".".join(["fedsieve", *path.relative_to(ROOT).with_suffix("").parts])
    for folder in ("api", "client", "common", "report", "server")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>> " in path.read_text()
]
SHOWN_WITH_RUN = {"CycleAudit", "Event", "InputError", "Logged", "RoundLine", "RunError"}
SHOWN_WITH_RUN |= {"Stage", "Started"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for seed, name in enumerate(["data", "shadow", "test"]):
        save_blobs(folder / f"{name}.npz", 100, seed=seed)
    Authority.create(folder / "certs").issue_client("north")
    quick = {"rounds": 5, "audit": {"enabled": False}}
    InMemory(folder, out=folder / "runs" / "first", data=folder / "data.npz", **quick).run()
    return folder


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    result = doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize(
    "name", ["api", "client", "common", "common.data", "common.task", "server"]
)
def test_every_public_name_has_one(name):
    package = importlib.import_module(f"fedsieve.{name}")
    names = set(package.__all__) - SHOWN_WITH_RUN
    assert [name for name in names if ">>> " not in getattr(package, name).__doc__] == []

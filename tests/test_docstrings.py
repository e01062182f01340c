"""The examples in the public classes' and functions' docstrings run as they are written."""

import doctest
import importlib

import pytest
from support import ROOT

MODULES = [
    ".".join(["fedsieve", *path.relative_to(ROOT).with_suffix("").parts])
    for folder in ("api", "client", "common", "server")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS)
    assert result.attempted
    assert not result.failed

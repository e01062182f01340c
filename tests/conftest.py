import os
from pathlib import Path

import pytest
import torch
from support import Processes

from fedsieve.common.transport.authority import Authority
from fedsieve.server.audit import leakage

# Flower's own programs would otherwise call home.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
torch.set_num_threads(1)


@pytest.fixture
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(leakage, "_RESAMPLES", 200)


@pytest.fixture
def authority(tmp_path):
    return Authority.create(tmp_path / "certs")


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def public_data():
    if "FEDSIEVE_DATA" not in os.environ:
        pytest.skip("FEDSIEVE_DATA does not name the folder of public data sets")
    return Path(os.environ["FEDSIEVE_DATA"])

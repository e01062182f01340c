"""Files that each released format version wrote must still open. Never regenerate them."""

import csv
import shutil

import pytest
from support import ROOT, InMemory, assert_each_round_once, fedsieve

from fedsieve.cli.predict import Predictor

SETTINGS = {
    "model": "linear",
    "clients": 3,
    "rounds": 12,
    "training": {"momentum": 0.5, "local_steps": 20},
    "optimizer": {"options": {"momentum": 0.5}, "learning_rate": 0.05},
    "audit": {"threshold": 0.01, "cycles": 2, "references": 2},
    "network": {"checkpoint_every": 0},
}


@pytest.fixture(params=["format-1"])
def stored(request, tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / request.param, tmp_path / "stored")


def test_an_unfinished_run_resumes_with_its_clients_ledgers(stored):
    summary = InMemory(stored / "unfinished", data=stored / "data.npz", **SETTINGS).run()
    assert_each_round_once(stored / "unfinished" / "out", SETTINGS["rounds"])
    assert len(summary.audits) == 2
    assert all(client.withdrawn for client in summary.clients.values())


def test_a_finished_run_reports_and_predicts(stored):
    assert fedsieve("report", stored / "finished").returncode == 0
    Predictor(stored / "finished").write(stored / "data.npz", stored / "now.csv")
    with (stored / "now.csv").open() as now, (stored / "predictions.csv").open() as then:
        rows = list(zip(csv.DictReader(now), csv.DictReader(then), strict=False))
    assert len(rows) == 10
    for new, old in rows:
        assert float(new["p_0"]) == pytest.approx(float(old["p_0"]), abs=1e-5)

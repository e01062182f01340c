"""Files that each released format version wrote must still open. Never regenerate them."""

import csv
import shutil
import tomllib

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import ROOT, InMemory, assert_each_round_once, fedsieve, summary_of

from fedsieve import api
from fedsieve.client.ledger import Ledger
from fedsieve.common.data import Samples, read_dataset
from fedsieve.common.errors import InputError
from fedsieve.common.settings import SchemaSettings
from fedsieve.server.run.migrations import schema_of_format

FIRST = {
    "model": "linear",
    "clients": 3,
    "rounds": 12,
    "training": {"momentum": 0.5, "local_steps": 20},
    "optimizer": {"options": {"momentum": 0.5}, "learning_rate": 0.05},
    "audit": {"threshold": 0.01, "cycles": 2, "references": 2},
    "network": {"checkpoint_every": 0},
}
MADE_BY_RUN = ["format-1-dates", "format-1-images", "format-2", "format-2-users"]

pytestmark = pytest.mark.usefixtures("fewer_resamples")


@pytest.fixture
def stored(name, tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / name, tmp_path / "stored")


def data_in(stored):
    return next(stored.glob("data.*"))


def reopened(stored, which="unfinished"):
    """As `run --resume` would, with the clients in this process."""
    settings = tomllib.loads((stored / "settings.toml").read_text()) | {"data": data_in(stored)}
    return InMemory(stored / "work", out=stored / which, **settings)


def ledgers(out):
    return [set(load_file(p)["withdrawn"]) for p in sorted(out.rglob("ledger.safetensors"))]


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", ["format-1"])
def test_an_unfinished_run_resumes_with_its_clients_ledgers(stored):
    run = InMemory(stored / "unfinished", data=stored / "data.npz", **FIRST)
    for name in run.client_settings:
        shutil.copytree(stored / "unfinished" / name, run.client_settings[name].state)
    summary = run.run()
    assert_each_round_once(run.out, FIRST["rounds"])
    assert len(summary.audits) == 2
    assert all(client.withdrawn for client in summary.clients.values())


@pytest.mark.parametrize("name", MADE_BY_RUN)
def test_an_unfinished_run_ends_as_it_would_have(stored):
    before, out = ledgers(stored / "unfinished"), stored / "unfinished"

    def crash(event):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):  # so that it resumes from what it migrated, too
        reopened(stored).run(on_event=crash)
    now, then = reopened(stored).run(), summary_of(stored / "finished")
    assert_each_round_once(out, then["settings"]["rounds"])
    assert ledgers(out) == before
    assert {name: (c.samples, c.withdrawn, c.unknown) for name, c in now.clients.items()} == {
        name: (c["samples"], c["withdrawn"], 0) for name, c in then["clients"].items()
    }
    assert now.audits[0].leakage == then["audits"][0]["leakage"]
    metric, value = next(iter(now.metrics.items()))
    assert value == pytest.approx(then.get("metrics", then)[metric], rel=0.1)
    assert reopened(stored).run() == now
    assert b"annex-" not in (out / now.model_file).read_bytes()


@pytest.mark.parametrize("name", MADE_BY_RUN)
@pytest.mark.parametrize("which", ["finished", "unfinished"])
def test_a_change_to_one_clients_row_is_noticed(stored, which):
    path, row = data_in(stored), reopened(stored, which).parties.clients["client-1"].rows[0]
    if path.suffix == ".npz":
        with np.load(path) as file:
            np.savez(path, x=file["x"], y=file["y"] ^ (np.arange(len(file["y"])) == row))
    else:
        lines = path.read_text().splitlines()
        start, _, label = lines[row - 1].rpartition(",")
        lines[row - 1] = f"{start},{int(label != '1')}"
        path.write_text("\n".join(lines))
    with pytest.raises(InputError, match="the content of data has changed"):
        reopened(stored, which).run()


@pytest.mark.parametrize("name", ["format-1-dates"])
def test_the_command_resumes_a_run_whose_dates_were_categories(stored):
    flags = ["--config", "settings.toml", "--out", "unfinished", "--resume"]
    result = fedsieve("run", *flags, cwd=stored)
    assert result.returncode == 3, result.stdout
    predicted = api.Predictor(stored / "unfinished")(stored / "data.csv").argmax(axis=1)
    labels = [int(row["label"]) for row in rows_of(stored / "data.csv")]
    assert np.mean(predicted == labels) > 0.75


@pytest.mark.parametrize("name", ["format-1", *MADE_BY_RUN])
def test_a_finished_run_reports_and_predicts(stored):
    assert api.report(stored / "finished").verdict == summary_of(stored / "finished")["verdict"]
    api.Predictor(stored / "finished").write(data_in(stored), stored / "now.csv")
    now, then = rows_of(stored / "now.csv"), rows_of(stored / "predictions.csv")
    assert len(then) >= 10
    key = "p_0" if "p_0" in then[0] else "prediction"
    for new, old in zip(now, then, strict=False):
        assert float(new[key]) == pytest.approx(float(old[key]), abs=1e-5)


@pytest.mark.parametrize("name", ["format-1-images"])
def test_an_old_ledger_refuses_a_file_in_which_it_cannot_find_its_withdrawals(stored):
    run = reopened(stored)
    own = run.parties.holdings.schema.encode(run.parties.clients["client-1"])
    (path,) = run.client_settings["client-1"].state.glob("*/ledger.safetensors")
    with pytest.raises(InputError, match="Restore the file"):
        Ledger(path, Samples.of(own.x.round(1), own.y))
    assert len(Ledger(path, own).own) == len(own)
    assert not Ledger(path, Samples.of(own.x.round(1), own.y)).own


def test_day_numbers_stay_numbers_in_a_run_that_began_with_them(tmp_path):
    rows = "".join(f"{45_000 + 3 * row},{row % 2}\n" for row in range(60))
    (tmp_path / "visits.csv").write_text(f"visit date,label\n{rows}")
    data = read_dataset(tmp_path / "visits.csv")
    (column,) = schema_of_format(2, data, data.labels, SchemaSettings()).columns
    assert column.kind == "number"

"""A new user's first steps: `fedsieve new`, its README, and the Python API."""

import csv
import re
import subprocess
import sys

import numpy as np
import pytest
from support import BIN, ROOT, blobs, fedsieve, save_blobs, summary_of

from fedsieve import api


@pytest.mark.slow
def test_a_new_project_works_as_its_readme_says(tmp_path):
    assert fedsieve("new", "My-Task", cwd=tmp_path).returncode == 0
    project = tmp_path / "My-Task"
    local, containers, _ = re.findall(r"```sh\n(.*?)```", (project / "README.md").read_text(), re.S)
    script = f'PATH="{BIN}:$PATH"\n{local}{containers.splitlines()[0]}\nflwr build'
    subprocess.run(["sh", "-ec", script], cwd=project, check=True, timeout=300)
    summary = summary_of(project / "runs" / "first")
    assert (summary["verdict"], summary["settings"]["loss"]) == ("passed", "task:loss")
    with (project / "predictions.csv").open() as file:
        predicted = [int(row["prediction"]) for row in csv.DictReader(file)]
    assert np.mean(predicted == np.load(project / "data.npz")["arms"]) > 0.95
    assert "never overwritten" in fedsieve("new", project).stdout

    flags = ["--data", "data.npz", "--out", "p.csv"]
    assert (
        "pass --model task:model" in fedsieve("predict", "runs/first", *flags, cwd=project).stdout
    )


@pytest.mark.slow
def test_the_python_guide_runs_as_in_a_notebook(tmp_path):
    x, y = blobs(1000)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    code = "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    )
    check = "assert summary.accuracy > 0.95\n"
    check += "np.testing.assert_allclose(probabilities, plain.softmax(1).detach(), atol=1e-5)"
    subprocess.run(
        [sys.executable, "-c", f"{code}\n{check}"], cwd=tmp_path, check=True, timeout=300
    )


def test_ratings_are_predicted_as_numbers_and_audited_per_user(tmp_path):
    rng = np.random.default_rng(0)
    users, items = rng.integers(400, size=8000), rng.integers(50, size=8000)
    ratings = 3 + rng.normal(size=400)[users] / 2 + rng.normal(size=50)[items]
    with (tmp_path / "ratings.csv").open("w") as file:
        rows = zip(users, items, ratings.round(2), strict=True)
        csv.writer(file).writerows([("User ID", "item_id", "Stars"), *rows])
    settings = {
        "label": "stars",
        "clients": 3,
        "rounds": 120,
        "audit": {"cycles": 1, "folds": False},
    }
    summary = api.run(tmp_path / "out", data=tmp_path / "ratings.csv", attack="scale", **settings)
    assert summary.accuracy is None
    assert summary.metrics["rmse"] < 0.5 * ratings.std()
    assert summary.audits[0].sources["shadow"].sealed < 140
    predicted = api.Predictor(tmp_path / "out", history=tmp_path / "ratings.csv")(
        tmp_path / "ratings.csv"
    )
    assert np.abs(predicted - ratings).mean() == pytest.approx(summary.metrics["mae"], abs=0.08)


QUIET_RUN = """
import logging, sys
from fedsieve import api
events, handlers = [], list(logging.getLogger("fedsieve").handlers)
given = {"clients": 2, "rounds": 5, "audit": {"cycles": 1}}
summary = api.run("out", data="data.npz", on_event=events.append, **given)
assert [type(e) for e in events if not isinstance(e, api.Logged)] == [
    api.Started, api.Stage, *[api.RoundLine] * 5, *[api.Stage] * 5, api.CycleAudit
]
assert any("f = 0" in e.text for e in events if isinstance(e, api.Logged))
assert summary.audits[0] in events
assert logging.getLogger("fedsieve").handlers == handlers
assert not {"fedsieve.lab", "fedsieve.cli"} & set(sys.modules)
"""


def test_run_is_silent_reports_through_events_and_needs_no_lab(tmp_path):
    save_blobs(tmp_path / "data.npz", 300)
    command = [sys.executable, "-c", QUIET_RUN]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.stderr, result.returncode) == ("", "", 0)
    assert (tmp_path / "out" / "report.html").exists()

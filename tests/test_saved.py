"""`fedsieve audit`, on models that were trained here and elsewhere."""

import csv
import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import blobs, fedsieve, leaky

from fedsieve.api.auditing import audit_model
from fedsieve.common.data import Schema
from fedsieve.common.data.dataset import MEMBER
from fedsieve.common.errors import InputError
from fedsieve.server.run.saved import SavedModel

pytestmark = pytest.mark.usefixtures("fewer_resamples")


def network(schema=None):
    return torch.nn.Sequential(torch.nn.Linear(40, 200), torch.nn.ReLU(), torch.nn.Linear(200, 4))


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A model that plain PyTorch trained until it knew its members by heart."""
    folder = tmp_path_factory.mktemp("foreign")
    members, others, strangers = (blobs(3000, seed=s, noise=0.6) for s in range(3))
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        x, y = map(torch.from_numpy, members)
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    save_file(model.state_dict(), folder / "model.safetensors")
    torch.save(model.state_dict(), folder / "model.pt")

    def save(name, *parts, **more):
        x, y = map(np.concatenate, zip(*parts, strict=True))
        np.savez(folder / f"{name}.npz", x=x, y=y, **more)

    save("members", members)
    save("test", blobs(9000, seed=3, noise=0.6))
    save("shadow", members, (others[0][:900], others[1][:900]))
    save("unseen", strangers, others, **{MEMBER: np.arange(6000) < 3000})
    return folder


def audit(foreign, out, saved="model.safetensors", **flags):
    paths = {key: foreign / f"{name}.npz" for key, name in flags.items()}
    given = paths | {"model": "test_saved:network", "rounds": 400, "training.batch_size": 512}
    given |= {"optimizer.name": "adam", "optimizer.learning_rate": 0.02}
    return audit_model(foreign / saved, out, foreign / "cache", None, given)


def test_known_and_unknown_membership_agree(foreign, tmp_path):
    known = audit(foreign, tmp_path / "known", shadow="shadow", members="members")
    unknown = audit(foreign, tmp_path / "unknown", shadow="shadow", test="test")
    assert known.verdict == unknown.verdict == "leaking"
    assert unknown.prior == pytest.approx(known.prior, abs=0.1)
    assert unknown.auc.value == pytest.approx(known.auc.value, abs=0.1)
    assert known.calibration_error < 0.03
    assert sum(found.members for found in known.classes.values()) == 3000
    assert list(known.true_positives) == ["0.01"]  # 900 non-members cannot measure 0.1%
    for name in ("known", "unknown"):
        with (tmp_path / name / "shadow.csv").open() as file:
            posteriors = np.array([float(row["posterior"]) for row in csv.DictReader(file)])
        assert posteriors[:3000].mean() > posteriors[3000:].mean() + 0.1


def test_samples_that_the_model_never_saw_pass_and_references_are_cached(foreign, tmp_path):
    first = audit(foreign, tmp_path / "first", shadow="unseen")
    stamps = [path.stat().st_mtime_ns for path in (foreign / "cache").iterdir()]
    assert first == audit(foreign, tmp_path / "second", shadow="unseen")
    assert stamps == [path.stat().st_mtime_ns for path in (foreign / "cache").iterdir()]
    assert first.verdict == "passed"


@pytest.mark.parametrize(
    ("flags", "named"),
    [({"saved": "model.pt", "members": "members"}, "loads no pickle"), ({}, "say who is a member")],
)
def test_what_is_missing_is_named(foreign, tmp_path, flags, named):
    with pytest.raises(InputError, match=named):
        audit(foreign, tmp_path / "out", shadow="shadow", **flags)


def test_a_run_is_audited_with_its_own_recipe(tmp_path):
    run = leaky(tmp_path, audit={"enabled": False})
    run.run()
    held, (x, y) = run.parties.clients["client-1"], blobs(300, seed=7, noise=0.6)
    np.savez(tmp_path / "shadow.npz", x=[*held.x, *x], y=[*held.labels.astype(int), *y])
    flags = ["--shadow", "shadow.npz", "--members", "client-1.npz", "--targets", "client-2.npz"]
    result = fedsieve("audit", "out", *flags, "--out", "audit", cwd=tmp_path)
    assert result.returncode == 3, result.stdout
    assert "Verdict: leaking" in result.stdout
    assert "Limits: mean leakage 0.06, and 4% of members" in result.stdout
    record = json.loads((tmp_path / "audit" / "audit.json").read_text())
    assert record["settings"]["optimizer"]["name"] == "adam"
    with (tmp_path / "audit" / "targets.csv").open() as file:
        assert np.mean([float(row["posterior"]) for row in csv.DictReader(file)]) > record["prior"]


@pytest.mark.parametrize("prefix", ["_module.", "module._orig_mod."])
def test_weights_from_a_wrapped_model_are_read(foreign, tmp_path, prefix):
    weights = load_file(foreign / "model.safetensors")
    save_file({prefix + k: v.bfloat16() for k, v in weights.items()}, tmp_path / "m.safetensors")
    model = SavedModel.read(tmp_path / "m.safetensors").build(
        "test_saved:network", Schema(classes=[], shape=(40,), mean=[0], scale=[1])
    )
    torch.testing.assert_close(model.state_dict(), weights, rtol=0.01, atol=0)


NETS = """
from torch import nn
import layers
def build(schema):
    return nn.Sequential(nn.Linear(40, 200), layers.activation(), nn.Linear(200, 4))
"""


@pytest.mark.parametrize("changed", ["layers.py", "nets.py", None])
def test_cached_references_last_only_as_long_as_the_models_code(
    foreign, tmp_path, monkeypatch, changed
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "nets.py").write_text(NETS)
    (tmp_path / "layers.py").write_text("from torch.nn import ReLU as activation\n")

    def stamps(out):
        for module in ("nets", "layers"):
            monkeypatch.delitem(sys.modules, module, raising=False)
        flags = {"shadow": foreign / "unseen.npz", "model": "nets:build", "rounds": 5}
        audit_model(foreign / "model.safetensors", tmp_path / out, tmp_path / "cache", None, flags)
        return {path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}

    before = stamps("first")
    if changed:
        with (tmp_path / changed).open("a") as file:
            file.write("from torch.nn import Tanh as activation\n")
    assert len(stamps("second") & before) == (0 if changed else len(before))

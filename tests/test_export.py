"""ONNX files, run by onnxruntime on raw values, against `predict`."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from support import InMemory, fedsieve, leaky

from fedsieve import api

QUICK = {"clients": 3, "rounds": 40, "audit": {"enabled": False}}
JOBS = ["Self-emp (inc)", "HS grad", "Ärztin", "a|b", ""]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_table_is_taken_as_it_is_written(tmp_path, task):
    rng = np.random.default_rng(0)
    pay, job = 1e9 + rng.lognormal(8, size=900).round(), rng.integers(5, size=900)
    days = rng.integers(18_000, 20_000, 900)
    amount = np.log(pay - 1e9) + job + rng.normal(size=900)
    table = pd.DataFrame(
        {
            "prediction": np.where(rng.random(900) < 0.1, np.nan, pay),
            "job title": np.take(JOBS, job),
            "since": days.astype("datetime64[D]"),
            "y": amount if task == "regression" else np.where(amount > 12, "high", "low"),
        }
    )
    table.to_csv(data := tmp_path / "data.csv", index=False)
    InMemory(tmp_path, data=data, label="y", task=task, **QUICK).run()
    api.export(tmp_path / "out", tmp_path / "model.onnx")

    jobs = [f" {name.upper()} " for name in table["job title"]]
    inputs = {"prediction": table.prediction.to_numpy(), "job title": jobs, "since": days * 1.0}
    *chosen, found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    predictor = api.Predictor(tmp_path / "out")
    np.testing.assert_allclose(found, predictor(data), atol=1e-4)
    predictor.write(data, tmp_path / "found.csv")
    for classes in chosen:
        assert predictor.decision.threshold != 0.5
        assert classes.tolist() == pd.read_csv(tmp_path / "found.csv").prediction.tolist()


def test_images_are_scaled_inside(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=200)
    x = (rng.integers(100, size=(200, 20, 24, 3)) + 60 * np.eye(3)[y, None, None]).astype(np.uint8)
    np.savez(data := tmp_path / "data.npz", x=x, y=y)
    InMemory(tmp_path, data=data, **QUICK).run()
    result = fedsieve("export", tmp_path / "out", "--out", path := tmp_path / "model.onnx")
    assert result.stdout.startswith(f"Wrote {path}. In onnxruntime")
    assert b"site-packages" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    for part in (x, x[:1]):
        _, found = session.run(None, {"x": part.astype(np.float32)})
        np.testing.assert_allclose(found, api.Predictor(tmp_path / "out")(part), atol=1e-4)


def test_a_model_that_failed_its_audit_is_not_exported(tmp_path):
    assert not leaky(tmp_path, audit={"cycles": 1}).run().released
    with pytest.raises(api.InputError, match="did not pass"):
        api.export(tmp_path / "out", tmp_path / "model.onnx")

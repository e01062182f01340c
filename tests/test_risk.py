"""Thresholds, calibration and class weights, on a rare class whose true risk is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score, f1_score
from support import InMemory

from fedsieve import api
from fedsieve.common.protocol.notes import Validation
from fedsieve.common.task.decision import Advice, Decision
from fedsieve.server.federation.deciding import decide


def loans(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3))
    risk = expit(x @ [1, 0.5, 0] - 3.5)
    fate = np.where(rng.random(count) < risk, "default", "repaid")
    return pd.DataFrame(x, columns=list("abc")).assign(fate=fate), risk


def trained(folder, **settings):
    for name, seed in {"data": 0, "test": 1}.items():
        loans(12_000, seed)[0].to_csv(folder / f"{name}.csv", index=False)
    files = {name: folder / f"{name}.csv" for name in ("data", "test")}
    given = {"label": "fate", "clients": 3, "rounds": 200, "audit": {"enabled": False}}
    summary = InMemory(folder, **files, **given, **settings).run()
    api.Predictor(folder / "out").write(files["test"], folder / "found.csv", keep=["fate"])
    return summary, pd.read_csv(folder / "found.csv")


@pytest.mark.parametrize("weights", [{}, {"Default": 10}])
def test_a_rare_class_is_found_and_its_risk_can_be_believed(tmp_path, weights):
    summary, found = trained(tmp_path, class_weights=weights)
    risk, is_default = loans(12_000, 1)[1], found.fate == "default"
    f1 = f1_score(is_default, found.prediction == "default")
    assert f1 > max(f1_score(is_default, risk > cut) for cut in np.arange(0.05, 0.5, 0.02)) - 0.03
    assert np.abs(found.p_default - risk).mean() < 0.015
    assert (summary.decision.shift > 1) == bool(weights)  # the weights did move the logits
    assert summary.metrics["f1"] == pytest.approx(f1)
    precision = average_precision_score(is_default, found.p_default)
    assert summary.metrics["average_precision"] == pytest.approx(precision, abs=1e-4)


def test_a_given_threshold_is_kept(tmp_path):
    _, found = trained(tmp_path, decision_threshold=0.97)
    assert ((found.prediction == "repaid") == (found.p_repaid > 0.97)).all()


def test_a_weight_for_an_unknown_class_is_refused(tmp_path):
    with pytest.raises(api.InputError, match="'fraud', which is not one of the classes"):
        trained(tmp_path, class_weights={"fraud": 3})


def test_a_liar_cannot_take_the_decision_beyond_the_honest_advice():
    honest = Advice(rate=0.05, scale=1, shift=0, gain=0, cuts=(3, -1.5))
    lie = Advice(rate=1, scale=10, shift=30, gain=1000, cuts=(30, 30))
    told = [Validation(samples=500, advice=honest)] * 4 + [Validation(samples=2**39, advice=lie)]
    assert decide(told, 1, None) == Decision(threshold=round(expit(-1.5), 4))

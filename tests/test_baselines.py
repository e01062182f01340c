"""Our baselines against ByzFL's."""

import importlib
import importlib.util
import sys

import numpy as np
import pytest
import torch

from fedsieve.server import Baseline, History

PEERS = {
    "mean": lambda byzfl, f: byzfl.Average(),
    "median": lambda byzfl, f: byzfl.Median(),
    "trimmed-mean": lambda byzfl, f: byzfl.TrMean(f),
    "geometric-median": lambda byzfl, f: byzfl.GeometricMedian(),
    "multi-krum": lambda byzfl, f: byzfl.MultiKrum(f),
    "centred-clipping": lambda byzfl, f: byzfl.CenteredClipping(),
    "arc": lambda byzfl, f: byzfl.ARC(f),
    "nnm": lambda byzfl, f: byzfl.NNM(f),
}


@pytest.fixture(scope="module")
def byzfl():
    spec = importlib.util.find_spec("byzfl")
    if spec is None:
        pytest.skip("needs `pip install --no-deps byzfl`")
    # The package's own __init__ is not run: it imports torchvision, which its rules do not need.
    sys.modules["byzfl"] = importlib.util.module_from_spec(spec)
    return importlib.import_module("byzfl.aggregators")


@pytest.mark.parametrize(("count", "faulty"), [(7, 1), (20, 4), (11, 5)])
@pytest.mark.parametrize(
    "recipe", [*list(PEERS)[:6], "arc+mean", "arc+nnm+trimmed-mean", "arc+nnm+geometric-median"]
)
def test_a_baseline_equals_byzfls(byzfl, recipe, count, faulty):
    rng, history = np.random.default_rng(count), History(np.zeros((count, 0)))
    theirs = [PEERS[name](byzfl, faulty) for name in recipe.split("+")]
    for _ in range(3):
        rows = rng.normal(size=(count, 50)) * rng.lognormal(2, 1, size=(count, 1))
        expected = rows.copy()
        for step in theirs:
            expected = step(expected)
        selection = Baseline(recipe, faulty)(torch.from_numpy(rows), history=history)
        np.testing.assert_allclose(selection.mean, expected, atol=1e-9)
        history = selection.history


def test_fltrust_by_hand():
    rows, anchor = torch.tensor([[10.0, 0], [3, 4], [-1, 0]]), torch.tensor([2.0, 0])
    selection = Baseline("fltrust", 1)(rows, anchor=anchor)
    expected = 2 * (1 * np.array([1, 0]) + 0.6 * np.array([0.6, 0.8])) / 1.6
    np.testing.assert_allclose(selection.mean, expected, rtol=1e-6)
    assert selection.trusted.tolist() == [True, True, False]

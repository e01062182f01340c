"""The clients' counts, and the verdict that they give. Scores here are simulated."""

import numpy as np
import pytest
from scipy.stats import norm

from fedsieve.common.membership.ranks import EDGES, RankCounts
from fedsieve.common.settings import AuditSettings
from fedsieve.server.audit import leakage
from fedsieve.server.audit.clients import judge_client, judge_together
from fedsieve.server.audit.combined import combine

SETTINGS = AuditSettings()


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(leakage, "_RESAMPLES", 20)


def holdout(rng, units, shift=0.0, memorised=0.0):
    member = rng.random((1, units)) > 0.2
    exposed = shift + 6 * (rng.random(units) < memorised)
    return RankCounts.of(rng.normal(size=units) + member * exposed, member, rng)


def folds(rng, units, shift=0.0, own=0.7):
    """`own` is how much of a score's spread belongs to its unit, and so comes in every model."""
    member = np.concatenate(
        [rng.integers(4, size=units) != np.arange(4)[:, None] for _ in range(4)]
    )
    noise = own * rng.normal(size=units) + np.sqrt(1 - own**2) * rng.normal(size=member.shape)
    return RankCounts.of(noise + shift * member, member, rng)


def verdict(reports, rng):
    clients = {f"site-{i}": judge_client(r, len(reports), SETTINGS) for i, r in enumerate(reports)}
    pooled = judge_together(reports, max(1, len(reports) // 5), SETTINGS, rng)
    return combine(None, "holdout", pooled, clients, None)


def claim(members, others, size):
    """A liar's counts: each side all in one bin, or even where that is None."""
    even = np.diff(EDGES, prepend=0, append=1)
    sides = (even if at is None else np.eye(len(even))[at] for at in (members, others))
    return RankCounts(
        **dict(
            zip(
                ("members", "others"),
                (np.ceil(size * s).astype(int).tolist() for s in sides),
                strict=True,
            )
        )
    )


@pytest.mark.parametrize(
    ("clients", "units", "measure"),
    [(5, 1200, holdout), (50, 500, holdout), (5, 300, folds), (50, 40, folds)],
)
def test_a_model_that_does_not_leak_is_seldom_held_back(clients, units, measure):
    rng = np.random.default_rng(0)
    reports = (verdict([measure(rng, units) for _ in range(clients)], rng) for _ in range(100))
    assert sum(report.verdict != "passed" for report in reports) <= 5


@pytest.mark.parametrize("measure", [holdout, folds])
def test_the_upper_bounds_cover_the_truth(measure):
    rng, shift, settings = np.random.default_rng(1), 0.4, AuditSettings(cycles=1)
    trials = [
        judge_together([measure(rng, 400, shift) for _ in range(5)], 1, settings, rng)
        for _ in range(60)
    ]
    assert sum(trial.upper < norm.cdf(shift / 2) - 0.5 for trial in trials) <= 6
    assert sum(trial.tail.upper < norm.sf(norm.isf(0.01) - shift) for trial in trials) <= 6


def test_a_unit_counts_again_only_as_far_as_its_scores_differ():
    rng = np.random.default_rng(2)
    assert sum(folds(rng, 500, own=1).others) == pytest.approx(500, rel=0.05)
    assert sum(folds(rng, 500, own=0).others) == pytest.approx(2000, rel=0.2)


def test_under_ten_units_on_a_side_give_no_counts():
    member = np.arange(100)[None] >= 9
    assert RankCounts.of(np.zeros((1, 100)), member, np.random.default_rng(0)) is None


LIES = [(None, None), (0, -1), (-1, 0), (-1, None), (None, -1), (20, 20)]


@pytest.mark.parametrize("lie", LIES)
@pytest.mark.parametrize("size", [10, 10**9])
@pytest.mark.parametrize("leak", [{"shift": 0.6}, {"memorised": 0.08}])
def test_no_lie_passes_a_leak_of_the_others(lie, size, leak):
    rng = np.random.default_rng(3)
    reports = [*(holdout(rng, 2000, **leak) for _ in range(8)), *[claim(*lie, size)] * 2]
    assert not verdict(reports, rng).is_cleared


@pytest.mark.parametrize("lie", LIES)
@pytest.mark.parametrize("size", [10, 10**9])
def test_a_liar_stands_in_no_way_but_its_own(lie, size):
    rng = np.random.default_rng(4)
    report = verdict([*(holdout(rng, 2000) for _ in range(8)), *[claim(*lie, size)] * 2], rng)
    assert report.is_cleared
    assert set(report.standing("at risk", "over")) <= {"site-8", "site-9"}


def test_one_clients_leak_is_not_lost_among_the_others():
    rng = np.random.default_rng(5)
    report = verdict([holdout(rng, 2000, memorised=0.2 * (i == 3)) for i in range(5)], rng)
    assert (report.verdict, report.standing("over")) == ("leaking", ["site-3"])
    assert "site-3" in report.reason

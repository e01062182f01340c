import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import roc_curve

from fedsieve.common import posterior
from fedsieve.common.scores import likelihood_ratio
from fedsieve.common.settings import AuditSettings
from fedsieve.server.audit import leakage
from fedsieve.server.audit.calibration import out_of_fold_posteriors
from fedsieve.server.audit.prior import estimate_prior
from fedsieve.server.audit.references import sample_shadow
from fedsieve.server.audit.verdict import bound_leakage, judge


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(0, 2**31), st.integers(1, 6), st.integers(1, 20), st.floats(0.01, 0.99))
def test_posterior_matches_the_formula(seed, references, targets, prior):
    rng = np.random.default_rng(seed)
    loss, others = rng.exponential(size=targets), rng.exponential(size=(references, targets))
    t = others.mean(axis=0) - loss + np.log(prior / (1 - prior))
    np.testing.assert_allclose(posterior(loss, others, prior=prior), 1 / (1 + np.exp(-t)))


def test_posterior_averages_draws_and_survives_extremes():
    assert posterior([[1.0], [3.0]], [[2.0]], prior=0.3) == pytest.approx([0.3])
    assert posterior([1e6, 0], [[0, 1e6]]).tolist() == [0, 1]


@pytest.mark.parametrize(
    "arguments", [([1], [[1]], 0), ([1], [[1]], 1), ([1, 2], [[1]]), ([1], [1]), ([np.nan], [[1]])]
)
def test_posterior_refuses_bad_input(arguments):
    with pytest.raises(ValueError, match=r"prior|expected|NaN"):
        posterior(*arguments)


def test_likelihood_ratio_uses_only_the_chosen_references():
    p, references = np.array([[0.9, 0.5]]), np.array([[0.2, 0.1], [0.4, 0.7]])
    use = np.array([[True, True], [True, False]])
    score = likelihood_ratio(-np.log(p), -np.log(references), use)
    np.testing.assert_allclose(score, np.log([0.9 / 0.3, 0.5 / 0.1]))


def bounds_of(members, others, *, holders=None, faulty=0, prior=0.5, **options):
    return bound_leakage(
        members,
        np.zeros(len(members), dtype=int) if holders is None else holders,
        others,
        faulty=faulty,
        prior=prior,
        settings=AuditSettings(**options),
        rng=np.random.default_rng(abs(hash(members.sum()))),
    )


@pytest.mark.parametrize("prior", [0.2, 0.5])
def test_mean_leakage_is_the_best_advantage_rescaled(prior):
    rng = np.random.default_rng(0)
    member = rng.random(8000) < prior
    scores = rng.normal(size=8000) + 0.8 * member
    false_positives, true_positives, _ = roc_curve(member, scores)
    expected = 2 * prior * (1 - prior) * (true_positives - false_positives).max()
    measured = bounds_of(scores[member], scores[~member], prior=prior).leakage
    assert measured == pytest.approx(expected, abs=0.004)


def test_out_of_fold_posteriors_are_close_to_the_true_ones():
    rng = np.random.default_rng(1)
    member = rng.random(6000) < 0.3
    scores = rng.normal(size=6000) + member
    true = 1 / (1 + 0.7 / 0.3 * norm.pdf(scores) / norm.pdf(scores - 1))
    assert np.abs(out_of_fold_posteriors(scores, member, 0.3, rng) - true).mean() < 0.03


@pytest.mark.parametrize("shift", [0, 0.3, 1.5])
def test_bounds_cover_the_true_leakage(shift, monkeypatch):
    monkeypatch.setattr(leakage, "_RESAMPLES", 300)
    rng, true = np.random.default_rng(2), 0.5 * (2 * norm.cdf(shift / 2) - 1)
    trials = [
        bounds_of(rng.normal(shift, size=300), rng.normal(size=300), cycles=1) for _ in range(100)
    ]
    # Each bound may miss 5 times in 100; more than 9 would happen by luck 3% of the time.
    assert sum(bounds.upper < true for bounds in trials) <= 9
    assert sum(bounds.lower > true for bounds in trials) <= 9


@pytest.mark.parametrize(
    ("shift", "count", "verdict"),
    [(0, 4000, "passed"), (1, 1000, "leaking"), (0, 100, "inconclusive")],
)
@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_verdicts(shift, count, verdict, statistic):
    rng = np.random.default_rng(3)
    bounds = bounds_of(rng.normal(shift, size=count), rng.normal(size=count), statistic=statistic)
    report = judge(bounds, 2 * count, AuditSettings())
    assert report.verdict == verdict
    assert report.calls_for_retraining == (verdict == "leaking")
    assert ("sealed samples, not 200" in report.reason) == (verdict == "inconclusive")


def test_the_four_statistics():
    values = np.array([0.1, 0.0, 0.5, 0.2, 0.1])
    expected = {"mean": 0.18, "median": 0.1, "max": 0.5, "min": 0}
    assert leakage.all_statistics(values) == pytest.approx(expected)


def test_f_holders_can_neither_hide_nor_fake_leakage():
    rng, holders = np.random.default_rng(4), np.arange(5000) % 5
    others, noise = rng.normal(size=5000), rng.normal(size=5000)

    def verdict(members, faulty):
        bounds = bounds_of(members, others, holders=holders, faulty=faulty)
        return judge(bounds, 10_000, AuditSettings()).verdict

    unlearned = noise + np.where(holders < 2, -5, 0.6)
    assert verdict(unlearned, 0) == "passed"
    assert verdict(unlearned, 2) != "passed"
    overfitted = noise + np.where(holders < 2, 5, 0)
    assert verdict(overfitted, 0) == "leaking"
    assert verdict(overfitted, 2) != "leaking"


def test_a_handful_of_samples_gives_no_bounds():
    assert bounds_of(np.zeros(5), np.zeros(500)) is None


@pytest.mark.parametrize("prior", [0.2, 0.5, 0.8])
def test_the_prior_is_estimated_where_the_model_leaks(prior):
    rng = np.random.default_rng(5)
    member = rng.random(6000) < prior
    errors = rng.exponential(np.where(member, 0.05, 1))
    assert estimate_prior(errors, rng.exponential(size=6000)).prior == pytest.approx(prior, abs=0.1)


def test_the_prior_is_not_identified_where_it_does_not():
    rng = np.random.default_rng(6)
    assert estimate_prior(rng.exponential(size=6000), rng.exponential(size=6000)) is None


def test_shadow_sampling():
    labels, rng = np.repeat([0, 1], [90, 10]), np.random.default_rng(0)

    def sample(**options):
        return sample_shadow(labels, np.arange(100) + 2, AuditSettings(**options), rng)

    assert (sample(sampling="halves", references=6).sum(axis=0) == 3).all()
    assert (sample(sampling="stratified", references=9)[:, 90:].sum(axis=1) == 5).all()
    at_random = sample(sampling="random", references=9)
    assert (at_random.sum(axis=1) == 50).all()
    assert len(set(at_random[:, 90:].sum(axis=1))) > 1
    listed = sample(sampling="list", reference_rows=[[2, 3], [101]])
    assert np.argwhere(listed).tolist() == [[0, 0], [0, 1], [1, 99]]

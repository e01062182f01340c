import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve

from fedsieve.common import posterior
from fedsieve.common.data import Samples
from fedsieve.common.membership.calibration import out_of_fold_posteriors
from fedsieve.common.scores import SCORES, Errors, likelihood_ratio
from fedsieve.common.settings import AuditSettings
from fedsieve.server.audit import Shadow, leakage, rates
from fedsieve.server.audit.evidence import Evidence
from fedsieve.server.audit.figures import calibration_error
from fedsieve.server.audit.prior import estimate_prior
from fedsieve.server.audit.sampling import sample_shadow, sample_shareable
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
        Evidence(
            members, others, np.zeros(len(members), dtype=int) if holders is None else holders
        ),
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
    found = out_of_fold_posteriors(scores, member, 0.3, rng)
    assert np.abs(found - true).mean() < 0.03
    assert calibration_error(found, member, 0.3) < 0.03
    assert calibration_error(found / 2, member, 0.3) == pytest.approx(0.15, abs=0.02)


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
    true = norm.sf(norm.isf(0.01) - shift)
    assert sum(bounds.tail.upper < true for bounds in trials) <= 9
    assert sum(bounds.tail.lower > true for bounds in trials) <= 9


@pytest.mark.parametrize(
    ("shift", "count", "verdict"),
    [(0, 4000, "passed"), (1, 1000, "leaking"), (0, 100, "inconclusive")],
)
@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_verdicts(shift, count, verdict, statistic):
    rng = np.random.default_rng(3)
    bounds = bounds_of(rng.normal(shift, size=count), rng.normal(size=count), statistic=statistic)
    report = judge(bounds, 2 * count, 0.5, AuditSettings())
    assert report.verdict == verdict
    assert report.calls_for_retraining == (verdict == "leaking")
    assert ("samples, not 200" in report.reason) == (verdict == "inconclusive")


def test_the_four_statistics():
    values = np.array([0.1, 0.0, 0.5, 0.2, 0.1])
    expected = {"mean": 0.18, "median": 0.1, "max": 0.5, "min": 0}
    assert leakage.all_statistics(values) == pytest.approx(expected)


def test_f_holders_can_neither_hide_nor_fake_leakage():
    rng, holders = np.random.default_rng(4), np.arange(5000) % 5
    others, noise = rng.normal(size=5000), rng.normal(size=5000)

    def verdict(members, faulty):
        bounds = bounds_of(members, others, holders=holders, faulty=faulty)
        return judge(bounds, 10_000, 0.5, AuditSettings(tail=1)).verdict

    unlearned = noise + np.where(holders < 2, -5, 0.6)
    assert verdict(unlearned, 0) == "passed"
    assert verdict(unlearned, 2) != "passed"
    overfitted = noise + np.where(holders < 2, 5, 0)
    assert verdict(overfitted, 0) == "leaking"
    assert verdict(overfitted, 2) != "leaking"


def test_a_handful_of_samples_gives_no_bounds():
    assert bounds_of(np.zeros(5), np.zeros(500)) is None


def estimated(prior, shift):
    rng = np.random.default_rng(5)
    member, known = rng.random(6000) < prior, rng.random(6000) < 0.5
    shadow, outsiders, held_out = rng.normal(size=(3, 6000))
    return estimate_prior(shadow + shift * member, outsiders, held_out + shift * known, known)


@pytest.mark.parametrize("prior", [0.2, 0.5, 0.8])
def test_the_prior_is_estimated_where_the_model_leaks(prior):
    assert estimated(prior, 2).prior == pytest.approx(prior, abs=0.1)


@pytest.mark.parametrize("shift", [0, 0.5])
def test_the_prior_is_not_identified_where_members_reach_into_the_tail(shift):
    assert estimated(0.8, shift) is None


def shadow_of(labels, given=None, **options):
    rows = np.arange(len(labels)) + 2
    return Shadow.arrange(Samples.of(rows, labels), rows, given, AuditSettings(**options), 0)


@pytest.mark.parametrize("membership", ["given", "unknown"])
def test_shared_references_see_nothing_that_a_client_may_hold(membership):
    held = np.arange(1000) % 2 == 0
    shadow = shadow_of(
        held.astype(int), held if membership == "given" else None, membership=membership
    )
    seen = sample_shareable(shadow, AuditSettings(membership=membership), np.random.default_rng(0))
    assert not seen[:, held].any()
    assert seen.any() == (membership == "given")


def test_shadow_sampling():
    labels, rng = np.repeat([0, 1], [90, 10]), np.random.default_rng(0)

    def sample(**options):
        return sample_shadow(shadow_of(labels), AuditSettings(**options), rng)

    assert (sample(sampling="halves", references=6).sum(axis=0) == 3).all()
    assert (sample(sampling="stratified", references=9)[:, 90:].sum(axis=1) == 5).all()
    at_random = sample(sampling="random", references=9)
    assert (at_random.sum(axis=1) == 50).all()
    assert len(set(at_random[:, 90:].sum(axis=1))) > 1
    listed = sample(sampling="list", reference_rows=[[2, 3], [101]])
    assert np.argwhere(listed).tolist() == [[0, 0], [0, 1], [1, 99]]


def test_auc_and_true_positives_match_scikit_learn():
    rng = np.random.default_rng(7)
    member = rng.random(5000) < 0.4
    scores = rng.normal(size=5000) + member
    coarse = scores.round()
    assert rates.auc(coarse[member], coarse[~member], 0.95).value == pytest.approx(
        roc_auc_score(member, coarse)
    )
    false, true, _ = roc_curve(member, scores, drop_intermediate=False)
    found = rates.true_positives(scores[member], scores[~member], 0.01, 0.95, rng)
    assert found.value == pytest.approx(true[false <= 0.01].max())


@pytest.mark.parametrize(
    ("memorised", "verdicts"), [(0, {"passed"}), (0.05, {"leaking", "inconclusive"})]
)
def test_a_few_memorised_samples_fail_though_the_mean_is_low(memorised, verdicts, monkeypatch):
    monkeypatch.setattr(leakage, "_RESAMPLES", 100)
    rng, holders = np.random.default_rng(8), np.arange(2600) % 5
    for _ in range(50):
        members = rng.normal(size=2600) + 10 * (rng.random(2600) < memorised)
        bounds = bounds_of(members, rng.normal(size=2600), holders=holders, faulty=1)
        report = judge(bounds, 5200, 0.5, AuditSettings())
        assert report.leakage < report.threshold
        assert report.verdict in verdicts


def test_a_holder_who_unlearns_cannot_hide_the_tail():
    rng, holders = np.random.default_rng(9), np.arange(60_000) % 3
    members = rng.normal(size=60_000) + 10 * (rng.random(60_000) < 0.04) - 20 * (holders == 0)
    others = rng.normal(size=60_000)
    assert bounds_of(members, others, holders=holders, faulty=0).tail.upper < 0.04
    assert bounds_of(members, others, holders=holders, faulty=1).tail.upper > 0.04


def test_tied_scores_tell_nothing():
    bounds = bounds_of(np.zeros(3000), np.zeros(3000))
    assert judge(bounds, 6000, 0.5, AuditSettings()).verdict == "passed"


def simulated_errors(references, count=400):
    """Samples of varied difficulty, on which a model is more confident if it saw them."""
    rng = np.random.default_rng(10)
    seen = rng.random((references // 2 + 1, count)) < 0.5
    member, seen = seen[0], np.concatenate([seen[1:], ~seen[1:]])
    difficulty = rng.normal(size=count)

    def errors(saw):
        return np.logaddexp(0, 2 * difficulty - 2 * saw + rng.normal(size=saw.shape))

    traces = np.stack([errors(seen) for _ in range(3)], axis=1)
    return member, Errors(errors(member[None]), traces, seen, np.ones_like(seen))


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("name", [name for name in SCORES if name != "loss"])
def test_references_make_every_score_beat_the_plain_loss(name, offline):
    member, errors = simulated_errors(8, 3000)
    if offline:
        errors = Errors(errors.trained, errors.traces, errors.seen, ~errors.seen)
    plain, found = (roc_auc_score(member, SCORES[n].compute(errors)) for n in ("loss", name))
    assert found > plain + 0.03 > 0.7


@pytest.mark.parametrize("references", [8, 64])
def test_lira_matches_sacroml(references, tmp_path):
    from sacroml.attacks.likelihood_attack import LIRAAttack

    _, errors = simulated_errors(references, 50)
    logits = -errors.references - np.log(1 - np.exp(-errors.references))
    outside, inside = (
        {i: logits[chosen[:, i], i].tolist() for i in range(50)}
        for chosen in (~errors.seen, errors.seen)
    )
    peer = LIRAAttack(str(tmp_path), mode="online-carlini", fix_variance=references < 64)
    theirs, _ = peer._compute_scores(np.zeros(50, int), np.exp(-errors.trained).T, outside, inside)
    np.testing.assert_allclose(SCORES["lira"].compute(errors), np.array(theirs)[:, 1], atol=1e-6)


@pytest.mark.usefixtures("fewer_resamples")
@pytest.mark.parametrize(
    ("statistic", "memorised", "shift", "truth"),
    [
        ("max", 0.005, 0, 0.5),
        ("min", 1, 0, 0.5),
        ("min", 0.3, 0, 0.088),
        ("median", 1, 0, 0.5),
        ("median", 0, 1, 0.182),  # P − ½ = tanh((s − ½) / 2) / 2, where |s − ½| has median 0.76
    ],
)
def test_each_statistics_upper_bound_holds_the_truth(statistic, memorised, shift, truth):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        members = rng.normal(shift, size=2000) + 100 * (rng.random(2000) < memorised)
        bounds = bounds_of(members, rng.normal(size=2000 + 7 * seed + 13), statistic=statistic)
        assert truth <= bounds.upper + 1e-9

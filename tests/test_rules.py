import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsieve.server import History, Rank, Sieve, Threshold
from fedsieve.server.rules.consensus import _held_out_gains

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
seeds = st.integers(0, 2**31)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def honest(seed, count=16, size=200):
    """The true gradient, and noisy copies of it."""
    truth = torch.from_numpy(normal(seed, size))
    return truth, truth + 0.5 * torch.from_numpy(normal(seed + 1, count, size))


@quick
@given(seeds, st.integers(1, 12), st.integers(1, 30), st.floats(0.1, 7))
def test_threshold_matches_numpy(seed, count, size, limit):
    rows = normal(seed, count, size)
    deviations = np.linalg.norm(rows - rows.mean(axis=0, dtype=np.float64), axis=1)
    trusted = deviations < limit
    selection = Threshold(max_deviation=limit)(torch.from_numpy(rows))
    np.testing.assert_allclose(selection.deviations, deviations, atol=1e-9)
    np.testing.assert_array_equal(selection.trusted, trusted)
    expected = rows[trusted].mean(axis=0) if trusted.any() else np.zeros(size)
    np.testing.assert_allclose(selection.mean, expected, atol=1e-6)


@quick
@given(seeds, st.integers(3, 12), st.integers(2, 30), st.integers(1, 14))
def test_rank_matches_numpy(seed, count, size, keep):
    rows = normal(seed, count, size)
    deviations = np.linalg.norm(rows - rows.mean(axis=0, dtype=np.float64), axis=1)
    kept = np.argsort(deviations)[:keep]
    selection = Rank(keep=keep)(torch.from_numpy(rows))
    assert set(np.flatnonzero(selection.trusted)) == set(kept)
    np.testing.assert_allclose(selection.mean, rows[kept].mean(axis=0), atol=1e-6)


def test_another_distance():
    rows = torch.tensor([[0.0, 0], [3, 4], [0, 2]])
    selection = Rank(keep=1, distance=lambda row, mean: (row - mean).abs().sum())(rows)
    assert selection.deviations.tolist() == [3, 4, 1]


@pytest.mark.parametrize("anchored", [False, True])
def test_decoy_beats_rank_but_not_sieve(anchored):
    truth, rows = honest(0)
    poison = -100 * truth
    # One decoy drags the first mean to `poison`, where three colluders are waiting.
    decoy = 17 * poison - rows.sum(dim=0)
    gradients = torch.cat([rows, torch.stack([decoy, poison, poison, poison])])

    fooled = Rank(keep=16)(gradients)
    assert fooled.trusted[17:].all()
    assert fooled.mean @ truth < 0

    sieved = Sieve(max_faulty=4)(gradients, anchor=honest(0, 17)[1][16] if anchored else None)
    assert sieved.trusted.tolist() == [True] * 16 + [False] * 4
    assert torch.dist(sieved.mean, rows.mean(dim=0)) < 0.02 * truth.norm()
    assert set(sieved.reasons.values()) == {"outlier"}


def test_anchor_exposes_colluders_who_hide_in_the_noise():
    truth, rows = honest(2)
    hidden = rows.mean(dim=0) - 0.8 * rows.std(dim=0)
    gradients = torch.cat([rows, hidden.expand(4, -1)])
    assert Sieve(4)(gradients).trusted[16:].all()
    assert Sieve(4)(gradients, anchor=truth).trusted[16:].sum() <= 1


@quick
@given(
    seeds,
    st.integers(1, 4),
    st.integers(1, 8),
    st.sampled_from([1e-30, 1, 30, 1e20, 3e37, float("inf"), float("nan")]),
    st.booleans(),
)
def test_sieve_bounds_what_any_f_rows_can_do(seed, faulty, spare, scale, anchored):
    truth, rows = honest(seed, faulty + spare, 20)
    gradients = torch.cat([scale * torch.from_numpy(normal(seed + 2, faulty, 20)), rows])
    before = gradients.clone()
    selection = Sieve(faulty)(gradients, anchor=truth if anchored else None)
    assert selection.trusted.sum() == len(rows)
    assert selection.mean.norm() <= rows.norm(dim=1).max() * 1.001
    if not scale <= 1:
        assert not selection.trusted[:faulty].any()
    torch.testing.assert_close(gradients, before, equal_nan=True, rtol=0, atol=0)


@quick
@given(seeds, st.booleans())
def test_sieve_mean_is_made_of_trusted_rows_only(seed, anchored):
    truth, rows = honest(seed, 10, 40)
    selection = Sieve(3)(rows, anchor=truth if anchored else None)
    weights = np.linalg.lstsq(rows.double().T, selection.mean.double())[0]
    np.testing.assert_allclose(weights[~selection.trusted], 0, atol=1e-5)
    assert (weights[selection.trusted] > 0).all()


@pytest.mark.parametrize("rule", [Sieve(1), Rank(keep=9)])
def test_a_large_common_offset_does_not_hide_an_outlier(rule):
    rows = torch.from_numpy(normal(0, 10, 500))
    rows[3] *= 6
    selection = rule(rows + 1e5)
    assert np.flatnonzero(~selection.trusted).tolist() == [3]
    np.testing.assert_allclose(selection.deviations, rule(rows).deviations, rtol=0.1)


def test_honest_clients_are_not_called_outliers():
    assert set(Sieve()(honest(0, 20)[1]).reasons.values()) == {"left out by rank"}


def test_default_f():
    assert [int((~Sieve()(honest(0, n)[1]).trusted).sum()) for n in (3, 9, 10, 20)] == [1, 1, 2, 4]
    with pytest.warns(UserWarning, match="under three"):
        assert Sieve()(honest(0, 2)[1]).trusted.all()


@pytest.mark.parametrize("rule", [Sieve(1), Rank(keep=2), Threshold(1)])
def test_nothing_trusted_gives_zero(rule):
    selection = rule(torch.full((3, 4), torch.nan))
    assert not selection.trusted.any()
    assert selection.mean.tolist() == [0] * 4


def test_misuse_is_named():
    with pytest.raises(ValueError, match="quorum of 9"):
        Sieve(4)(torch.ones(8, 3))
    with pytest.raises(ValueError, match="anchor has shape"):
        Sieve()(torch.ones(5, 3), anchor=torch.ones(4))
    with pytest.raises(ValueError, match=r"\(n, d\)"):
        Rank(1)(torch.ones(5))
    history = History(np.zeros((5, Sieve.history_columns)))
    with pytest.raises(ValueError, match="takes the anchor as `classes`"):
        Sieve()(torch.ones(5, 3), anchor=torch.ones(3), history=history)
    with pytest.raises(ValueError, match="needs a history"):
        Sieve()(torch.ones(5, 3), classes=torch.ones(2, 3))


@quick
@given(seeds, st.integers(1, 3), st.sampled_from([0, -1, 1e3, 3e37, float("nan")]), st.booleans())
def test_with_a_history_sieve_stays_pure_and_bounded(seed, faulty, scale, anchored):
    history = History(np.zeros((10, Sieve.history_columns)))
    for step in range(5):
        truth, rows = honest(seed + step, 10, 20)
        rows[:faulty] *= scale
        before, classes = history.clients.copy(), truth[None] if anchored else ()
        selection = Sieve(faulty)(rows, classes=classes, history=history)
        np.testing.assert_array_equal(history.clients, before)
        assert selection.trusted.sum() >= 10 - faulty
        assert selection.mean.norm() <= max(*rows[faulty:].norm(dim=1), truth.norm())
        history = selection.history
        assert np.isfinite(history.clients).all()
    if scale != 0:
        assert not selection.trusted[:faulty].any()


@quick
@given(seeds)
def test_held_out_gains_match_least_squares(seed):
    rows, classes = np.split(normal(seed, 11, 30).astype(float), [8])
    absent = np.array([[1, 4], [7, 0]])
    gains, of_classes = _held_out_gains(np.linalg.inv(rows @ rows.T), classes @ rows.T, absent)
    for index, client in np.ndindex(2, 8):
        others = np.delete(rows, [*absent[index], client], axis=0)
        consensus = np.linalg.lstsq(others, np.ones(len(others)))[0]
        assert gains[index, client] == pytest.approx(rows[client] @ consensus)
        assert of_classes[index, :, client] == pytest.approx(classes @ consensus)


def skewed_rounds(seed, mixes, forge=lambda rows: rows):
    """Twenty rounds with clients who are mixes of five classes. Gives the last selection."""
    rng = np.random.default_rng(seed)
    classes = rng.normal(size=(5, 400))
    classes += 0.1 * rng.normal(size=400) - mixes.mean(axis=0) @ classes
    history = History(np.zeros((len(mixes), Sieve.history_columns)))
    for _ in range(20):
        rows = forge(mixes @ classes + 0.05 * rng.normal(size=(len(mixes), 400)))
        selection = Sieve(3)(torch.tensor(rows), history=history, classes=torch.tensor(classes))
        history = selection.history
    return selection


@pytest.mark.parametrize("seed", range(5))
def test_colluders_who_cancel_the_mean_are_found_among_skewed_clients(seed):
    def cancel(rows):
        rows[:3] -= rows.sum(axis=0) / 3
        return rows

    selection = skewed_rounds(seed, np.random.default_rng(seed).dirichlet([0.3] * 5, 15), cancel)
    assert list(selection.reasons) == [0, 1, 2]
    assert "cancels what the others agree on" in selection.reasons.values()


@pytest.mark.parametrize("seed", range(5))
def test_the_only_holder_of_a_class_keeps_its_trust(seed):
    mixes = np.pad(np.random.default_rng(seed).dirichlet([0.5] * 4, 15), [(0, 0), (0, 1)])
    mixes[0] = np.eye(5)[4]
    selection = skewed_rounds(seed, mixes)
    assert selection.trusted.all()
    assert not selection.trust

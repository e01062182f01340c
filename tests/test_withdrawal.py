import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsieve.client.ledger import Ledger
from fedsieve.client.withdrawal import choose_withdrawals
from fedsieve.common.data import Samples

NONE = np.empty(0, dtype=np.int64)


def numbered(values, labels):
    return Samples.of(np.array(values, dtype=np.float32)[:, None], np.array(labels))


def revise(ledger, score, *, share, budget, requested=NONE):
    scores = score(ledger.training_set())
    chosen = choose_withdrawals(ledger, scores, requested=requested, share=share, budget=budget)
    ledger.record(ledger.own[:0], chosen)


def by_value(samples):
    return samples.x[:, 0]


def test_the_leakiest_go_first_with_their_copies(tmp_path):
    ledger = Ledger(tmp_path / "ledger", numbered([*range(18), 17, 17], [0] * 20))
    revise(ledger, by_value, share=0.2, budget=0.5)
    assert by_value(ledger.training_set()).tolist() == list(range(16))


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.integers(0, 2**31), st.integers(1, 80), st.floats(0, 0.5), st.floats(0, 1))
def test_no_server_can_exceed_the_budget_or_empty_a_class(
    tmp_path_factory, seed, count, budget, share
):
    rng = np.random.default_rng(seed)
    values = rng.integers(count, size=count)
    own = numbered(values, np.minimum(values % 11, 3))
    ledger = Ledger(tmp_path_factory.mktemp("client") / "ledger", own)
    for requested in (NONE, own.ids, NONE):
        revise(
            ledger, lambda s: rng.random(len(s)), share=share, budget=budget, requested=requested
        )
    left = ledger.training_set()
    assert count - len(left) == sum(ledger.counts().withdrawn) <= budget * count + 1e-6
    assert (2 * np.bincount(left.y, minlength=4) >= np.bincount(own.y, minlength=4)).all()


def test_planted_samples_are_spared_once_own_ones_are(tmp_path):
    ledger = Ledger(tmp_path / "ledger", numbered(range(0, 40, 2), [0] * 20))
    ledger.record(numbered(range(1, 40, 2), [0] * 20), NONE)
    revise(ledger, by_value, share=0.5, budget=0.1)
    assert sorted(by_value(ledger.training_set())) == list(range(36))


def test_the_ledger_outlives_the_process_and_a_reordered_file(tmp_path):
    own = numbered(range(10), [0] * 10)
    revise(Ledger(tmp_path / "ledger", own), by_value, share=0.2, budget=0.5)
    reopened = Ledger(tmp_path / "ledger", own[::-1])
    assert sorted(by_value(reopened.training_set())) == list(range(8))
    reopened.record(own[8:], NONE)  # nor can a server plant them back
    assert len(reopened.training_set()) == 8


def test_after_a_withdrawal_only_known_rows_are_trained_on(tmp_path):
    values = np.arange(20) + 0.25 * (np.arange(20) % 2)
    Ledger(tmp_path / "ledger", numbered(values[:5], [0] * 5)).record(numbered([0], [0])[:0], NONE)
    ledger = Ledger(tmp_path / "ledger", numbered(values, [0] * 20))
    assert len(ledger.training_set()) == 20  # nothing was withdrawn yet, so it may still grow
    revise(ledger, by_value, share=0.2, budget=0.5)
    rounded = Ledger(tmp_path / "ledger", numbered(values.round(1), [0] * 20))
    assert by_value(rounded.training_set()).tolist() == list(range(0, 16, 2))
    assert (rounded.counts().samples, rounded.counts().unknown) == (20, 10)
    revise(rounded, by_value, share=0.1, budget=0.5)
    restored = Ledger(tmp_path / "ledger", numbered(values, [0] * 20))
    assert set(by_value(restored.training_set())) == set(values[:16]) - {14}

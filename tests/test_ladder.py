"""Which remedy follows which audits, with made-up audits whose best answer is known."""

import pytest

from fedsieve.common.protocol.notes import ClientCounts, Plan
from fedsieve.common.settings import ServerSettings
from fedsieve.server.audit.rates import Interval
from fedsieve.server.federation.ladder import Ladder
from fedsieve.server.run.records import CycleAudit, Progress


def climbed(least_noise, merit_of, *, may_be_linear, has_skill=False, verdict_at_last="passed"):
    """The remedy that the run ends with, where leakage falls in step with the noise."""
    progress = Progress(
        plan=Plan(folds=4, repeats=2, cross_validates=True),
        holders=list("abcde"),
        counts={name: ClientCounts(samples=200, withdrawn=[0]) for name in "abcde"},
        units=1000,
        gradient_norm=1,
    )
    ladder = Ladder(
        ServerSettings(),
        progress,
        is_automatic=True,
        has_probabilities=False,
        is_own_model=False,
        may_be_linear=may_be_linear,
        samples_are_dear=True,
    )
    while remedy := ladder.next() if progress.audits else progress.remedy:
        leakage = min(0.25, 0.04 * least_noise / (remedy.noise + 1e-9))
        verdict = "passed" if leakage <= 0.04 else "inconclusive"
        progress.remedy = remedy
        progress.audits.append(
            CycleAudit(
                **{"verdict": verdict, "reason": "", "statistic": "mean", "threshold": 0.06},
                **{"leakage": leakage, "upper": leakage + 0.02, "chance": 0.01, "tail_limit": 0.04},
                tail=Interval(value=0.01, lower=0, upper=0.02),
                is_cleared=verdict == "passed",
                cycle=len(progress.audits),
                remedy=remedy,
                merit=merit_of(remedy),
                skill=2 * merit_of(remedy) - 1 if has_skill else None,
            )
        )
    chosen = ladder.conclude()
    assert chosen.verdict == verdict_at_last
    return chosen.remedy


@pytest.mark.parametrize("least", [0.5, 1, 1.8, 2.5, 4, 7])
def test_the_noise_that_is_released_is_near_the_least_that_passes(least):
    remedy = climbed(least, lambda remedy: 0.9 - 0.05 * remedy.noise, may_be_linear=False)
    assert least <= remedy.noise <= 1.4 * least
    assert not remedy.is_linear


@pytest.mark.parametrize("gain", [0.03, -0.2])
def test_the_linear_model_is_released_only_if_it_is_the_better(gain):
    def merit_of(remedy):
        return 0.9 - 0.05 * remedy.noise + gain * remedy.is_linear

    assert climbed(2.5, merit_of, may_be_linear=True).is_linear == (gain > 0)


@pytest.mark.parametrize(("left", "verdict"), [(0.52, "inconclusive"), (0.7, "passed")])
def test_a_model_that_the_noise_has_ruined_is_not_released(left, verdict):
    def merit_of(remedy):
        return left if remedy.noise else 0.9

    assert climbed(2.5, merit_of, may_be_linear=True, has_skill=True, verdict_at_last=verdict).noise

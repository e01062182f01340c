"""Runs one audit: scores the shadow set, calibrates the scores and reaches a verdict."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from fedsieve.common.data import Samples
from fedsieve.common.data.samples import Ids
from fedsieve.common.membership.calibration import Bins, out_of_fold_posteriors, posteriors
from fedsieve.common.scores import Floats, Mask
from fedsieve.common.seeds import generator
from fedsieve.common.settings import AuditSettings
from fedsieve.common.storage.spreadsheet import write_csv
from fedsieve.server.audit import figures
from fedsieve.server.audit.evidence import Evidence
from fedsieve.server.audit.leakage import Gauge, all_statistics
from fedsieve.server.audit.prior import Estimate, estimate_prior, unmixed, unmixed_figures
from fedsieve.server.audit.references import References
from fedsieve.server.audit.scoring import Scored, Scorer
from fedsieve.server.audit.shadow import NOBODY, Shadow
from fedsieve.server.audit.verdict import (
    MIN_PER_SIDE,
    AuditReport,
    bound_leakage,
    judge,
    needed,
    undecided,
)


@dataclass(frozen=True)
class Findings:
    report: AuditReport
    posteriors: Floats | None = None
    """Of every unit of the shadow set."""
    target_posteriors: Floats | None = None
    estimate: Estimate | None = None

    def write_targets(self, folder: Path) -> None:
        if self.target_posteriors is not None:
            rows = enumerate(self.target_posteriors.tolist())
            write_csv(folder / "targets.csv", [("sample", "posterior"), *rows])


class Auditor:
    """`outsiders` are samples known not to be members; `targets` are any others to be judged."""

    def __init__(
        self,
        shadow: Shadow,
        settings: AuditSettings,
        references: References,
        *,
        outsiders: Samples,
        targets: Samples | None = None,
    ) -> None:
        self._shadow = shadow
        self._settings = settings
        self._targets = targets
        self._classes = references.schema.classes if shadow.labels.any() else []
        self._rng = generator(references.method.seed, "verdict")
        self._scorer = Scorer(shadow, settings, references, outsiders, targets)

    def audit(
        self,
        draws: Sequence[nn.Module],
        *,
        faulty: int = 0,
        left_out: Collection[int] = (),
        withdrawn: Ids | None = None,
        estimate: Estimate | None = None,
    ) -> Findings:
        """Audit the model whose parameter distribution is `draws`.

        `left_out` are holders whose samples say nothing, `withdrawn` the members that have left
        the training set, and `estimate` the prior that an earlier audit estimated.
        """
        shadow, settings, rng = self._shadow, self._settings, self._rng
        scored = self._scorer.score(draws)
        if shadow.member is None:
            return self._audit_unknown(scored, estimate)
        member, usable = shadow.member, ~np.isin(shadow.holder, list(left_out))
        members, others = shadow.sealed & member & usable, shadow.sealed & ~member
        prior, scores, judged = float(member.mean()), scored.shadow, members | others
        bounds = bound_leakage(
            Evidence(scores[members], scores[others], shadow.holder[members]),
            faulty=faulty if (shadow.holder != NOBODY).any() else 0,
            prior=prior,
            settings=settings,
            rng=rng,
        )
        if bounds is None:
            count = needed(prior, settings)
            reason = (
                f"too few sealed samples: {members.sum()} members at trusted holders and "
                f"{others.sum()} non-members. Measuring takes {MIN_PER_SIDE} of each, with f "
                f"holders set aside, and passing takes about {count} in all"
            )
            known = {"prior": prior, "needed": count, "sealed": int(judged.sum())}
            return Findings(undecided(reason, settings).model_copy(update=known))

        rates = figures.attack_figures(scores[members], scores[others], settings.confidence, rng)
        report = judge(bounds, int(judged.sum()), prior, settings).model_copy(update=dict(rates))
        posterior = posteriors(scores, scores[judged], member[judged], prior)
        posterior[judged] = out_of_fold_posteriors(scores[judged], member[judged], prior, rng)
        report.calibration_error = figures.calibration_error(
            posterior[judged], member[judged], prior
        )
        report.histograms = {
            "members": figures.histogram(posterior[members]),
            "non-members": figures.histogram(posterior[others]),
        }
        report.classes = figures.by_class(
            scores[judged],
            np.abs(posterior - prior)[judged],
            member[judged],
            shadow.labels[judged],
            self._classes,
            settings.confidence,
        )
        if withdrawn is not None and (left := members & ~np.isin(shadow.keys, withdrawn)).any():
            bins = Bins.of(scores[left | others])
            report.remaining_leakage = Gauge(prior, report.statistic, rng).measure(
                bins.counts(scores[left]), bins.counts(scores[others])
            )
        known_scores = scored.offline[judged], member[judged]
        return self._findings(report, posterior, judged, scored, known_scores)

    def _audit_unknown(self, scored: Scored, estimate: Estimate | None) -> Findings:
        """Held-out references calibrate the posteriors, but the verdict does not rest on them.

        They leak more or less than the trained model does. So it compares the shadow set with
        the outsiders, under the trained model itself.
        """
        settings, sealed, rng = self._settings, self._shadow.sealed, self._rng
        known = self._scorer.held_out()
        estimate = estimate or estimate_prior(scored.offline, scored.outsiders, *known)
        mixture = scored.offline[sealed]
        evidence = Evidence.of_one_holder(mixture, scored.outsiders)
        apart = bound_leakage(evidence, faulty=0, prior=0.5, settings=settings, rng=rng)
        if estimate is None or apart is None:
            reason = "the prior cannot be identified: the model leaks little, or samples are few"
            report = undecided(reason, settings)
            return Findings(report.model_copy(update={"prior_source": "estimated"}))

        rates = figures.attack_figures(mixture, scored.outsiders, settings.confidence, rng)
        report = judge(unmixed(apart, estimate), int(sealed.sum()), estimate.prior, settings)
        report = report.model_copy(update=dict(unmixed_figures(rates, estimate)))
        report.prior_source = "estimated"
        posterior = posteriors(scored.offline, *known, estimate.prior)
        report.histograms = {"shadow": figures.histogram(posterior[sealed])}
        return self._findings(report, posterior, sealed, scored, known, estimate)

    def _findings(
        self,
        report: AuditReport,
        posterior: Floats,
        judged: Mask,
        scored: Scored,
        known: tuple[Floats, Mask],
        estimate: Estimate | None = None,
    ) -> Findings:
        """`known` holds scores of known membership, from references that did not see the sample."""
        prior = report.prior
        assert prior is not None
        report.statistics = all_statistics(np.abs(posterior[judged] - prior))
        if not self._targets:
            return Findings(report, posterior, None, estimate)
        of_targets = posteriors(scored.targets, *known, prior)[self._targets.units.index]
        # A target that is also in the shadow set was seen by references, and is judged already.
        position = {key: i for i, key in enumerate(self._shadow.keys.tolist())}
        for index, key in enumerate(self._targets.keys.tolist()):
            if key in position:
                of_targets[index] = posterior[position[key]]
        report.target_statistics = all_statistics(np.abs(of_targets - prior))
        return Findings(report, posterior, of_targets, estimate)

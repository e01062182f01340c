"""Runs one audit: scores the shadow set, calibrates the scores and reaches a verdict."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import nn

from fedsieve.common.data import Samples
from fedsieve.common.data.samples import Ids
from fedsieve.common.errors import RunError
from fedsieve.common.plugins import resolve
from fedsieve.common.scores import SCORES, Floats, Mask
from fedsieve.common.seeds import generator
from fedsieve.common.settings import AuditSettings
from fedsieve.common.task import cross_entropy, errors_of
from fedsieve.server.audit.calibration import Bins, out_of_fold_posteriors, posteriors
from fedsieve.server.audit.leakage import Gauge, all_statistics
from fedsieve.server.audit.prior import Estimate, estimate_prior
from fedsieve.server.audit.references import halves, sample_shadow
from fedsieve.server.audit.shadow import NOBODY, Shadow
from fedsieve.server.audit.verdict import (
    MIN_PER_SIDE,
    AuditReport,
    Bounds,
    bound_leakage,
    judge,
    undecided,
)

Trainer = Callable[[Samples, str], nn.Module]
"""Gives the reference model of this name, trained on these samples."""


@dataclass(frozen=True)
class Findings:
    report: AuditReport
    posteriors: Floats | None = None
    """Of every shadow sample."""
    target_posteriors: Floats | None = None
    estimate: Estimate | None = None


class Auditor:
    """`outsiders` are samples known not to be members; `targets` are any others to be judged."""

    def __init__(
        self,
        shadow: Shadow,
        settings: AuditSettings,
        train: Trainer,
        *,
        outsiders: Samples,
        targets: Samples | None = None,
        seed: int = 0,
    ) -> None:
        self._shadow = shadow
        self._settings = settings
        self._train = train
        self._outsiders = outsiders
        self._targets = targets
        self._seed = seed
        self._error = resolve(settings.error, {"loss": cross_entropy}, "error function")
        self._score = resolve(settings.score, SCORES, "score")
        self._seen = sample_shadow(
            shadow.samples.y, shadow.rows, settings, generator(seed, "references")
        )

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
        shadow = self._shadow
        errors = self._errors(draws, shadow.samples)
        if shadow.member is None:
            return self._audit_unknown(draws, errors, estimate)
        rng, scores = generator(self._seed, "verdict"), self._score(errors, self._reference_errors)
        member, usable = shadow.member, ~np.isin(shadow.holder, list(left_out))
        members, others = shadow.sealed & member & usable, shadow.sealed & ~member
        prior = float(member.mean())
        bounds = bound_leakage(
            scores[members],
            shadow.holder[members],
            scores[others],
            faulty=faulty if (shadow.holder != NOBODY).any() else 0,
            prior=prior,
            settings=self._settings,
            rng=rng,
        )
        if bounds is None:
            reason = (
                f"too few sealed samples: {members.sum()} members at trusted holders and "
                f"{others.sum()} non-members. It takes {MIN_PER_SIDE} of each, with f holders "
                "set aside"
            )
            return Findings(undecided(reason, self._settings).model_copy(update={"prior": prior}))

        judged = members | others
        report = judge(bounds, int(judged.sum()), self._settings)
        posterior = posteriors(scores, scores[judged], member[judged], prior)
        posterior[judged] = out_of_fold_posteriors(scores[judged], member[judged], prior, rng)
        if withdrawn is not None:
            remaining = members & ~np.isin(shadow.samples.ids, withdrawn)
            if remaining.any():
                bins = Bins.of(scores[remaining | others])
                report.remaining_leakage = Gauge(prior, report.statistic, rng).measure(
                    bins.counts(scores[remaining]), bins.counts(scores[others])
                )
        known = self._score(errors, self._reference_errors, self._unseen)[judged], member[judged]
        return self._findings(report, prior, posterior, judged, draws, known)

    def _audit_unknown(
        self, draws: Sequence[nn.Module], errors: Floats, estimate: Estimate | None
    ) -> Findings:
        """Held-out references calibrate the posteriors, but the verdict does not rest on them.

        They leak more or less than the trained model does. So it compares the shadow set with
        the outsiders, under the trained model itself.
        """
        sealed, rng = self._shadow.sealed, generator(self._seed, "verdict")
        outsider_errors = self._errors(draws, self._outsiders)
        estimate = estimate or estimate_prior(errors.mean(axis=0), outsider_errors.mean(axis=0))
        # No reference saw an outsider, so the shadow samples use only those that did not see them.
        scores = self._score(errors, self._reference_errors, self._unseen)
        outsider_scores = self._score(
            outsider_errors,
            self._errors(self._references, self._outsiders),
            self._unseen[:, rng.integers(len(scores), size=len(self._outsiders))],
        )
        apart = bound_leakage(
            scores[sealed],
            self._shadow.holder[sealed],
            outsider_scores,
            faulty=0,
            prior=0.5,
            settings=self._settings,
            rng=rng,
        )
        if estimate is None or apart is None:
            reason = "the prior cannot be identified: the model leaks little, or samples are few"
            report = undecided(reason, self._settings)
            return Findings(report.model_copy(update={"prior_source": "estimated"}))

        # At a prior of ½, `apart` is half the distance D of the mixture from the outsiders. The
        # members' own distance is D / α, which makes the leakage 2 (1 − α) D.
        scale, doubt = 4 * (1 - estimate.prior), 8 * estimate.standard_error
        bounds = Bounds(
            leakage=scale * apart.leakage,
            lower=max(0, scale - doubt) * apart.lower,
            upper=(scale + doubt) * apart.upper,
            chance=scale * apart.chance,
        )
        report = judge(bounds, int(sealed.sum()), self._settings)
        report.prior_source = "estimated"
        known = self._held_out
        posterior = posteriors(scores, *known, estimate.prior)
        found = self._findings(report, estimate.prior, posterior, sealed, draws, known)
        return replace(found, estimate=estimate)

    def _findings(
        self,
        report: AuditReport,
        prior: float,
        posterior: Floats,
        judged: Mask,
        draws: Sequence[nn.Module],
        known: tuple[Floats, Mask],
    ) -> Findings:
        """`known` holds scores of known membership, from references that did not see the sample."""
        report.prior = prior
        report.statistics = all_statistics(np.abs(posterior[judged] - prior))
        if not self._targets:
            return Findings(report, posterior)
        scores = self._score(
            self._errors(draws, self._targets), self._errors(self._references, self._targets)
        )
        of_targets = posteriors(scores, *known, prior)
        # A target that is also a shadow sample has been seen by references, and is judged already.
        position = {sample: i for i, sample in enumerate(self._shadow.samples.ids.tolist())}
        for index, sample in enumerate(self._targets.ids.tolist()):
            if sample in position:
                of_targets[index] = posterior[position[sample]]
        report.target_statistics = all_statistics(np.abs(of_targets - prior))
        return Findings(report, posterior, of_targets)

    @cached_property
    def _references(self) -> list[nn.Module]:
        samples = self._shadow.samples
        return [self._train(samples[seen], f"reference-{i}") for i, seen in enumerate(self._seen)]

    @cached_property
    def _reference_errors(self) -> Floats:
        return self._errors(self._references, self._shadow.samples)

    @cached_property
    def _unseen(self) -> Mask:
        """For each shadow sample, the references that did not see it, or all if every one did."""
        return np.asarray(~self._seen | self._seen.all(axis=0))

    @cached_property
    def _held_out(self) -> tuple[Floats, Mask]:
        """Scores and membership with two further references, in turn, as the trained model."""
        samples = self._shadow.samples
        member = halves(samples.y, generator(self._seed, "held out"))
        models = [self._train(samples[seen], f"held-out-{i}") for i, seen in enumerate(member)]
        scores = [
            self._score(errors[None], self._reference_errors, self._unseen)
            for errors in self._errors(models, samples)
        ]
        return np.concatenate(scores), member.ravel()

    def _errors(self, models: Sequence[nn.Module], samples: Samples) -> Floats:
        errors = np.stack([errors_of(model, samples, self._error) for model in models])
        if not np.isfinite(errors).all():
            raise RunError("a model's errors are not finite: lower the learning rate")
        return errors

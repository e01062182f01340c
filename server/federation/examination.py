"""Audits one cycle's model, on the server's shadow set and at the clients."""

from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from pydantic import BaseModel

from fedsieve.common.protocol.messages import ASSESS, CALIBRATE, VALIDATE
from fedsieve.common.protocol.notes import Assessment, ClientReport, Scoring, Shifts, Validation
from fedsieve.common.protocol.weights import CHANGING, FlatModel
from fedsieve.common.scores import Mask
from fedsieve.common.seeds import generator
from fedsieve.common.storage.files import Arrays, prefixed
from fedsieve.common.task.decision import Decision
from fedsieve.common.task.quality import Quality
from fedsieve.server.audit import Auditor, References, Shadow
from fedsieve.server.audit.auditor import Findings
from fedsieve.server.audit.clients import judge_client, judge_together
from fedsieve.server.audit.combined import CombinedReport, combine
from fedsieve.server.audit.for_clients import client_score, shared_references
from fedsieve.server.audit.shadow import NOBODY
from fedsieve.server.federation.class_rates import shift_logits
from fedsieve.server.federation.context import RunContext, mostly_unheard
from fedsieve.server.federation.cycle import Cycle
from fedsieve.server.federation.deciding import decide
from fedsieve.server.federation.folds import train_folds
from fedsieve.server.federation.revisions import Membership
from fedsieve.server.federation.roster import Roster
from fedsieve.server.run.records import CycleAudit

Answer = TypeVar("Answer", bound=BaseModel)

_MAX_RATE_GAP = 0.3
_NO_REFERENCES = (
    "the attack had no reference models, and would miss a leak: give the server a shadow set, or "
    "allow folds"
)


@dataclass
class Examination:
    context: RunContext
    cycle: Cycle
    membership: Membership
    roster: Roster

    def __post_init__(self) -> None:
        self.findings: Findings | None = None
        """The shadow set's."""
        self.unheard = set(
            mostly_unheard(self.context.progress.cycle_tallies, list(self.context.progress.counts))
        )
        self._unmeasured: set[str] = set()
        """Clients whom the model has heard, but whom the fold models that stand for it have not."""
        self.decision = Decision()
        self._references: list[Arrays] = []
        self._seen: Mask | None = None

    def audit(self) -> CycleAudit:
        context, progress = self.context, self.context.progress
        shadow, training = self.membership.shadow, self.cycle.training
        if shadow.samples:
            self.findings = self._audit_shadow(shadow)
        if context.plan.folds:
            self._references, unheard = train_folds(context, training, self.roster)
            if context.plan.cross_validates:
                self._unmeasured = unheard - self.unheard
        elif shadow.samples:
            self._references, self._seen = shared_references(
                shadow,
                context.holdings.anchor,
                references_for(context, self.cycle, shadow),
                context.settings.audit,
            )
        self._restore_class_rates()
        self._decide()
        wants_norm = context.is_automatic and not progress.cycle
        wanted = {
            "wants_norm": wants_norm,
            "wants_linear_norm": wants_norm and context.may_be_linear,
        }
        reports = self._ask(ASSESS, ClientReport, **wanted)
        pooled = self._pooled_quality(reports)
        if not progress.cycle:
            self._note_first_findings(reports, pooled)
        quality, schema = self.cycle.quality(self.decision) or pooled, context.holdings.schema
        return CycleAudit(
            **dict(self._verdict(reports)),
            **(quality.model_dump(include={"metrics", "recall", "risk"}) if quality else {}),
            cycle=progress.cycle,
            decision=self.decision,
            remedy=progress.remedy,
            method=training.method.model_copy(update={"seed": 0, "device": "cpu"}),
            merit=best.merit if (best := pooled or quality) else 0,
            skill=quality.skill(schema.target[1]) if quality and not schema.is_opaque else None,
        )

    def metrics(self) -> dict[str, float] | None:
        """For a run with no audit. The clients keep their own figures for their reports."""
        self._decide()
        pooled = self._pooled_quality(self._ask(ASSESS, ClientReport))
        return quality.metrics if (quality := self.cycle.quality(self.decision) or pooled) else None

    def validations(self) -> dict[str, Validation]:
        return self._ask(VALIDATE, Validation)

    def scoring(self) -> tuple[Scoring, Arrays]:
        """What a client needs to score its samples."""
        arrays = prefixed("trained", FlatModel(self.cycle.model).export(CHANGING))
        for index, weights in enumerate(self._references):
            arrays |= prefixed(f"reference-{index}", weights)
        note = Scoring(
            run=self.context.run,
            references=len(self._references),
            plan=self.context.plan.model_copy(update={"origin": None}),
            score=client_score(self.context.settings.audit),
        )
        return note, arrays | ({} if self._seen is None else {"seen": self._seen})

    def _ask(self, kind: str, answer: type[Answer], **more: bool) -> dict[str, Answer]:
        note, arrays = self.scoring()
        question = Assessment(
            **dict(note), cycle=self.context.progress.cycle, decision=self.decision, **more
        )
        return self.roster.ask(kind, question, partial(self.membership.scoring_for, arrays), answer)

    def _audit_shadow(self, shadow: Shadow) -> Findings:
        context, progress = self.context, self.context.progress
        left_out = [i for i, name in enumerate(progress.holders) if name in self.unheard]
        withdrawn = [i for told in progress.counts.values() for i in told.withdrawn_shadow]
        planted = context.settings.audit.membership == "planted"
        findings = auditor_for(context, self.cycle, shadow).audit(
            self.cycle.draws(),
            faulty=self.cycle.training.settings.faulty,
            left_out=left_out,
            withdrawn=np.array(withdrawn, dtype=np.int64) if planted else None,
            estimate=progress.estimate,
        )
        findings.write_targets(context.store.folder)
        progress.estimate = findings.estimate
        return findings

    def _restore_class_rates(self) -> None:
        progress, flat = self.context.progress, FlatModel(self.cycle.model)
        if not progress.cycle or not (bias := self.context.adjustable_bias(flat.model)):
            return
        answers = self._ask(CALIBRATE, Shifts)
        sized = [(shifts, progress.counts[name].samples) for name, shifts in answers.items()]
        models = [flat.export(["trainable"]), *self._references]
        shift_logits(models, bias, sized, progress.class_rates, self.context.settings.faulty)
        flat.load(models[0])

    def _decide(self) -> None:
        settings = self.context.settings
        if len(self.context.holdings.schema.classes) == 2:
            # DP-SGD's claim would not cover what the clients advise.
            told = {} if settings.remedy.name == "dp-sgd" else self.validations()
            self.decision = decide(told.values(), settings.faulty, settings.decision_threshold)

    def _pooled_quality(self, reports: dict[str, ClientReport]) -> Quality | None:
        parts = [report.quality for report in reports.values() if report.quality]
        faulty = self.context.settings.faulty
        return Quality.pooled(parts, faulty) if len(parts) > 2 * faulty else None

    def _note_first_findings(
        self, reports: dict[str, ClientReport], pooled: Quality | None
    ) -> None:
        progress, classes = self.context.progress, self.context.holdings.schema.classes
        progress.gradient_norm = _usual([report.gradient_norm for report in reports.values()])
        progress.linear_norm = _usual([report.linear_norm for report in reports.values()])
        if pooled and classes and pooled.risk.keys() >= set(classes):
            rates = np.array([pooled.risk[name] for name in classes]) + 1e-9
            progress.class_rates = (rates / rates.sum()).tolist()
            own = (report.quality.risk for report in reports.values() if report.quality)
            gaps = [np.abs(rates - [risk.get(name, 0) for name in classes]).sum() for risk in own]
            progress.classes_are_shared = bool(np.median(gaps) < _MAX_RATE_GAP)

    def _verdict(self, reports: dict[str, ClientReport]) -> CombinedReport:
        context, settings = self.context, self.context.settings.audit
        left_out = context.progress.remedy.left_out
        silent = {*left_out, *self._unmeasured}
        counts = {n: r.counts for n, r in reports.items() if r.counts and n not in silent}
        pooled = judge_together(
            [found for name, found in counts.items() if name not in self.unheard],
            self.cycle.training.settings.faulty,
            settings,
            generator(context.holdings.setup.secret, "clients"),
        )
        report = combine(
            self.findings.report if self.findings else None,
            "folds" if context.plan.cross_validates else "holdout",
            pooled,
            {name: judge_client(found, len(counts), settings) for name, found in counts.items()},
            context.start.doubt or (None if self._references else _NO_REFERENCES),
        )
        report.holders_left_out = sorted(self.unheard.difference(left_out))
        return report


def _usual(norms: list[float | None]) -> float | None:
    given = list(filter(None, norms))
    return float(np.median(given)) if 2 * len(given) > len(norms) else None


def auditor_for(context: RunContext, cycle: Cycle, shadow: Shadow) -> Auditor:
    held, references = context.holdings, references_for(context, cycle, shadow)
    return Auditor(
        shadow, context.settings.audit, references, outsiders=held.test, targets=held.targets
    )


def references_for(context: RunContext, cycle: Cycle, shadow: Shadow) -> References:
    settings, progress = context.settings, context.progress
    # The median, since a hostile client may claim any count.
    counts = [told.samples - told.spared for told in progress.counts.values()]
    own = int(len(progress.holders) * np.median(counts or [0]))
    return References(
        context.store.state,
        cycle.training.method,
        context.holdings.schema,
        clients=settings.clients_per_round or settings.clients,
        members=max(1, own + shadow.count_of(shadow.holder != NOBODY)),
        base=cycle.model,
        own_training=context.app.train if context.app else None,
        start=context.start.for_references(context.first_model),
    )

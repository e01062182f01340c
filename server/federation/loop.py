"""The whole job: train, audit, apply a remedy and retrain, until there is a verdict."""

import datetime
import hashlib
import logging
import time
from pathlib import Path

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from torch import nn

from fedsieve.common.errors import InputError, RunError
from fedsieve.common.models import MODELS
from fedsieve.common.protocol.messages import CHECKPOINT, pack
from fedsieve.common.protocol.notes import VERSION, Checkpoint, Offer, Revision
from fedsieve.common.protocol.weights import CHANGING, FlatModel, as_array
from fedsieve.common.settings import ServerSettings
from fedsieve.common.storage.files import Arrays, encode_stored, read_stored, write_atomically
from fedsieve.common.storage.model_file import ModelNote, RunVerdict, encode_model
from fedsieve.common.storage.states import join_state, split_state
from fedsieve.common.task.decision import Decision
from fedsieve.common.task.rehearsal import rehearse
from fedsieve.server.federation.context import RunContext
from fedsieve.server.federation.events import Listener, Stage, Started
from fedsieve.server.federation.examination import Examination, auditor_for
from fedsieve.server.federation.folds import models_per_round
from fedsieve.server.federation.ladder import Ladder
from fedsieve.server.federation.own_app import OwnApp, cycle_for
from fedsieve.server.federation.planning import make_plan, note_sizes
from fedsieve.server.federation.release import deliver
from fedsieve.server.federation.remedy import check_remedy, privacy_spent, treatment_at
from fedsieve.server.federation.revisions import Membership, revise_open_samples
from fedsieve.server.federation.roster import Roster
from fedsieve.server.federation.stopping import CHECKS
from fedsieve.server.run.holdings import Holdings
from fedsieve.server.run.records import Progress, Remedy, Summary, count_round
from fedsieve.server.run.statement import remedy_words
from fedsieve.server.run.store import ROUNDS, RunStore

log = logging.getLogger(__name__)

_MAX_CHECKPOINT_SHARE = 0.05
_MAX_NOTE_BYTES = 2**17


class Federation:
    """Conducts one run over any Flower Grid. `open_run` makes it, and explains its arguments."""

    def __init__(
        self,
        settings: ServerSettings,
        holdings: Holdings,
        store: RunStore,
        on_event: Listener,
        *,
        needs_everyone: bool,
        app: OwnApp | None,
    ) -> None:
        progress, arrays = (Progress(), Arrays()) if store.finished() else store.restore()
        self._context = RunContext(settings, holdings, store, progress, on_event, app)
        self._settings, self._store, self._progress = settings, store, progress
        self._needs_everyone = needs_everyone
        self._membership = Membership(holdings.shadow, progress.holders, store.state)
        training = self._context.training()
        if samples := holdings.test or holdings.shadow.samples:
            rehearse(training.task, training.model, samples, settings.training.batch_size)
        self._cycle = cycle_for(training, app)
        if progress.training:
            self._cycle.load_state_dict(join_state(progress.training, arrays))
        flat = FlatModel(self._offered_model())
        if progress.frozen not in (None, frozen := flat.frozen_hashes()):
            raise InputError(f"cannot resume {store.folder}: the frozen weights have changed")
        progress.frozen = frozen
        if holdings.shadow.samples:  # now, so that a bad setting fails before training
            auditor_for(self._context, self._cycle, holdings.shadow)
        check_remedy(settings, holdings)
        size = self._gradient_bytes(flat.model)
        if self._context.may_be_linear:
            size = max(size, self._gradient_bytes(self._context.first_model(is_linear=True)))
        self.max_reply_bytes = _MAX_NOTE_BYTES + max(size, 24 * len(holdings.shadow.samples))
        """Room for a round's gradients and buffers, or counts that list every shadow sample."""

    def conduct(self, grid: Grid) -> Summary:
        """Train, audit and retrain with the Grid's clients. An ended run just gives its summary."""
        summary = self._store.finished() or self._reach_verdict(grid)
        self._store.discard_state()
        deliver(self._context, summary, grid)
        return summary

    def _reach_verdict(self, grid: Grid) -> Summary:
        context, settings, progress = self._context, self._settings, self._progress
        context.on_event(Started(self._store.folder, settings, context.holdings))
        if not settings.faulty:
            log.warning("With f = 0, no hostile client can be outvoted. That takes 3 clients.")
        if context.start.doubt and settings.audit.enabled:
            log.warning("This run cannot pass its audit: %s.", context.start.doubt)
        roster = self._enrol(grid)
        while True:
            self._train(roster)
            examination = Examination(context, self._cycle, self._membership, roster)
            if not settings.audit.enabled:
                metrics = examination.metrics()
                return self._finish("skipped", metrics, self._cycle.model, examination.decision)
            log.info("Auditing the model of cycle %d", progress.cycle + 1)
            progress.audits.append(audit := examination.audit())
            context.on_event(audit)
            ladder = self._ladder()
            if context.start.doubt or not (remedy := ladder.next()):
                break
            if audit.verdict == "passed":  # a cheaper remedy may not be found
                weights = FlatModel(self._cycle.model).export(CHANGING)
                content = encode_stored(audit.remedy, weights)
                write_atomically(self._passed_path(audit.cycle), content, mode=0o600)
            self._revise(examination, remedy)
        model = self._cycle.model
        if (chosen := ladder.conclude()) is not audit:
            log.info("The model of cycle %d is the best that passed", chosen.cycle + 1)
            if chosen.remedy.is_linear != audit.remedy.is_linear:
                model = context.first_model(is_linear=chosen.remedy.is_linear)
            FlatModel(model).load(read_stored(self._passed_path(chosen.cycle), Remedy)[1])
            progress.audits.sort(key=lambda audit: audit is chosen)
        return self._finish(chosen.verdict, chosen.metrics, model, chosen.decision)

    def _gradient_bytes(self, model: nn.Module) -> int:
        layout = FlatModel(model).layout_of(CHANGING, 32).values()
        size = sum(dtype.itemsize * shape[0] for dtype, shape in layout)
        return size * (
            models_per_round(self._context, model) if self._settings.audit.enabled else 1
        )

    def _offered_model(self) -> nn.Module:
        is_replaced = self._progress.remedy.is_linear
        return self._context.first_model() if is_replaced else self._cycle.model

    def _ladder(self) -> Ladder:
        context, schema = self._context, self._context.holdings.schema
        return Ladder(
            self._settings,
            self._progress,
            is_automatic=context.is_automatic,
            has_probabilities=bool(schema.classes or schema.is_opaque) and not schema.recommends,
            is_own_model=self._settings.model not in MODELS,
            may_be_linear=context.may_be_linear,
            samples_are_dear=context.plan.cross_validates and not context.holdings.shadow.samples,
        )

    def _enrol(self, grid: Grid) -> Roster:
        """Wait for the clients, and settle who holds the planted samples and what is held out."""
        context, settings, progress = self._context, self._settings, self._progress
        flat, shadow = FlatModel(self._offered_model()), context.holdings.shadow
        offer = Offer(
            run=context.run,
            model=settings.model,
            loss=settings.loss,
            tensors=flat.describe(),
            data_schema=context.holdings.schema,
            frozen=progress.frozen or {},
        )

        def offered(lacks: str) -> RecordDict:
            frozen = zip(FlatModel(self._offered_model()).frozen().items(), lacks, strict=False)
            return pack(
                offer, {f"frozen/{n}": as_array(t) for (n, t), flag in frozen if flag == "1"}
            )

        roster = Roster(
            grid,
            offered,
            self._membership.content_for,
            progress,
            faulty=settings.faulty,
            deadline=settings.network.deadline,
            needs_everyone=self._needs_everyone,
        )
        present = roster.gather(
            expected=settings.clients, wait=settings.network.join_wait, known=progress.holders
        )
        if not progress.plan:
            progress.holders[:] = progress.holders or present
            counts = [progress.counts[name] for name in progress.holders]
            progress.plan = make_plan(settings, counts, shadow, context.start.origin)
            note_sizes(settings, progress, shadow)
            if not progress.round:  # how it trains follows from the sizes
                self._cycle = cycle_for(context.training(), context.app)
            self._milestone()
        if settings.audit.membership == "planted":
            secret = context.holdings.setup.secret
            self._membership.shadow = shadow.planted_at(len(progress.holders), secret)
        first = treatment_at("", context.first_method(), progress)
        planting = Revision(run=context.run, number=0, plan=progress.plan, treatment=first)
        self._membership.plant(planting, later=progress.cycle)
        return roster

    def _train(self, roster: Roster) -> None:
        settings, progress, cycle = self._settings, self._progress, self._cycle
        roster.require(revisions=progress.cycle + 1)
        roster.restrict(progress.remedy.left_out, cycle.training.settings.faulty)
        roster.gather(wait=settings.network.deadline)
        self._context.on_event(Stage(progress.cycle, cycle.rounds, progress.round))
        due = time.monotonic() + settings.network.checkpoint_every
        while (number := progress.round + 1) <= cycle.rounds:
            line = cycle.play(number, roster)
            self._store.append(line)
            progress.round = number
            progress.unchanged_rounds += line.unchanged is not None
            count_round(progress.tallies, line)
            count_round(progress.cycle_tallies, line)
            self._context.on_event(line)
            self._consider_stopping(roster)
            if number >= cycle.rounds:
                self._checkpoint()  # the momentum is not needed again
            elif cycle.can_pause and (start := time.monotonic()) >= due:
                self._announce_checkpoint(roster)
                self._checkpoint()
                now = time.monotonic()
                pause = min((now - start) / _MAX_CHECKPOINT_SHARE, 600)
                due = now + max(settings.network.checkpoint_every, pause)
        if not any(tally.trusted for tally in progress.cycle_tallies.values()):
            raise RunError(f"no round changed the model. {self._store.folder / ROUNDS} says why.")

    def _consider_stopping(self, roster: Roster) -> None:
        """Later cycles stop where the first did."""
        context, progress, cycle = self._context, self._progress, self._cycle
        if (
            progress.cycle
            or progress.round % max(1, cycle.rounds // CHECKS)
            or not context.may_stop
        ):
            return
        told = Examination(context, cycle, self._membership, roster).validations()
        is_last = progress.round >= cycle.rounds
        if best := cycle.stopping.stop_at(progress.round, cycle.model, told, is_last=is_last):
            log.info("The holdouts fared worse after round %d, so its model is kept", best)
            progress.stop_at = best
            cycle.end_at(best)

    def _revise(self, examination: Examination, remedy: Remedy) -> None:
        progress, membership, findings = self._progress, self._membership, examination.findings
        audit, (note, scoring), moves = progress.audits[-1], examination.scoring(), None
        if not remedy.withdraw:
            note.references, scoring = 0, {}
        elif findings and findings.posteriors is not None and not remedy.withdraw_at:
            moves = revise_open_samples(
                membership.shadow,
                findings.posteriors,
                findings.report,
                membership.changes,
                self._settings.audit,
            )
        progress.earlier_rounds += progress.round
        progress.cycle, progress.round, progress.cycle_tallies = progress.cycle + 1, 0, {}
        progress.remedy = remedy
        self._cycle = cycle_for(self._context.training(), self._context.app)
        method = self._cycle.training.method
        change = membership.revise(
            Revision(
                **dict(note),
                number=progress.cycle,
                share=min(1, remedy.withdraw),
                treatment=treatment_at("", method, progress),
                is_linear=remedy.is_linear,
            ),
            scoring,
            share_at=remedy.withdraw_at,
            treatments={name: treatment_at(name, method, progress) for name in remedy.bound_at},
            moves=moves,
            unheard=examination.unheard,
        )
        audit.shadow_admitted = int(change.admitted.sum())
        audit.shadow_withdrawn = int(change.withdrawn.sum())
        self._milestone()
        has_passed = self._ladder().best() is not None
        aim = "in search of a cheaper remedy" if has_passed else "with this remedy"
        log.info("Retraining %s: %s", aim, remedy_words(remedy))

    def _finish(
        self,
        verdict: RunVerdict,
        metrics: dict[str, float] | None,
        model: nn.Module,
        decision: Decision,
    ) -> Summary:
        context, settings, progress = self._context, self._settings, self._progress
        plan, schema = context.plan, context.holdings.schema
        spared = bool(plan.holdout) and not plan.cross_validates and not context.start.doubt
        is_linear = bool(progress.audits) and progress.audits[-1].remedy.is_linear
        note = ModelNote(
            model="linear" if is_linear else settings.model,
            data_schema=schema,
            verdict=verdict,
            spared_holdouts=spared,
            decision=decision,
        )
        content = encode_model(note, model)
        epsilons, privacy = privacy_spent(settings, progress)
        summary = Summary(
            verdict=verdict,
            metrics=metrics,
            audits=progress.audits,
            clients=progress.client_summaries(epsilons),
            rounds=progress.earlier_rounds + progress.round,
            unchanged_rounds=progress.unchanged_rounds,
            privacy=privacy,
            has_test_data=bool(context.holdings.test),
            date=datetime.date.today(),
            release=VERSION,
            sha256=hashlib.sha256(content).hexdigest(),
            plan=plan,
            decision=decision if len(schema.classes) == 2 else None,
            settings=self._store.manifest.public_settings,
        )
        self._store.finish(summary, content)
        return summary

    def _announce_checkpoint(self, roster: Roster) -> None:
        """Have the clients store the momentum that goes with this state."""
        content, ttl = pack(Checkpoint(run=self._context.run)), self._settings.network.deadline
        roster.send_and_receive([Message(content, n, CHECKPOINT, ttl=ttl) for n in roster.names()])

    def _checkpoint(self) -> None:
        arrays: Arrays = {}
        self._progress.training = split_state(self._cycle.state_dict(), arrays)
        self._store.checkpoint(self._progress, arrays)

    def _milestone(self) -> None:
        """Clients are about to act on this state for good, so no checkpoint may lie before it."""
        self._checkpoint()
        self._checkpoint()

    def _passed_path(self, cycle: int) -> Path:
        return self._store.state / f"passed-{cycle}.safetensors"

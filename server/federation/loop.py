"""The whole job: train, audit, revise membership and retrain, until there is a verdict."""

import logging
import time
from pathlib import Path

import numpy as np
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsieve.common.errors import InputError, RunError
from fedsieve.common.protocol.messages import CHECKPOINT, Checkpoint, Offer, Revision, pack
from fedsieve.common.protocol.weights import CHANGING, FlatModel, as_array
from fedsieve.common.scores import Mask
from fedsieve.common.settings import ServerSettings
from fedsieve.common.storage.files import Arrays, encode_stored, read_stored, write_atomically
from fedsieve.common.storage.model_file import encode_model
from fedsieve.common.storage.states import join_state, split_state
from fedsieve.server.audit import Auditor, References
from fedsieve.server.audit.auditor import Findings
from fedsieve.server.audit.for_clients import arrays_for_scoring, client_score
from fedsieve.server.audit.shadow import NOBODY
from fedsieve.server.federation.cycle import Cycle, GradientCycle
from fedsieve.server.federation.events import Listener, Started
from fedsieve.server.federation.own_app import OwnApp, OwnAppCycle
from fedsieve.server.federation.remedy import check_remedy, privacy_spent
from fedsieve.server.federation.revisions import Change, revise_open_samples, share_to_withdraw
from fedsieve.server.federation.roster import Roster
from fedsieve.server.run.holdings import Holdings
from fedsieve.server.run.records import (
    CycleAudit,
    ModelNote,
    Progress,
    RunVerdict,
    Summary,
    Tally,
    count_round,
)
from fedsieve.server.run.store import ROUNDS, RunStore

log = logging.getLogger(__name__)

_MAX_CHECKPOINT_SHARE = 0.05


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
        self._app = app
        self._on_event = on_event
        self._needs_everyone = needs_everyone
        self._settings = settings
        self._holdings = holdings
        self._shadow = holdings.shadow
        self._store = store
        self._run = store.manifest.run
        self._progress, arrays = (Progress(), Arrays()) if store.finished() else store.restore()
        self._cycle = self._new_cycle()
        if self._progress.training:
            self._cycle.load_state_dict(join_state(self._progress.training, arrays))
        frozen = FlatModel(self._cycle.model).frozen_hashes()
        if self._progress.frozen not in (None, frozen):
            raise InputError(f"cannot resume {store.folder}: the frozen weights have changed")
        self._progress.frozen = frozen
        self._changes: list[Change] = []
        self._auditor()  # now, so that a bad setting fails before training
        check_remedy(settings, holdings)

    @property
    def max_reply_bytes(self) -> int:
        """Room for a gradient with its buffers, or counts that list every shadow sample."""
        layout = FlatModel(self._cycle.model).layout_of(CHANGING, 32)
        size = sum(dtype.itemsize * shape[0] for dtype, shape in layout.values())
        return 2**16 + max(size, 24 * len(self._shadow.samples))

    @property
    def has_ended(self) -> bool:
        return self._store.finished() is not None

    def conduct(self, grid: Grid) -> Summary:
        """Train, audit and retrain with the Grid's clients. An ended run just gives its summary."""
        if summary := self._store.finished():
            self._store.discard_state()
            return summary
        settings, progress = self._settings, self._progress
        self._on_event(Started(self._store.folder, settings, self._holdings))
        if not settings.faulty:
            log.warning("With f = 0, no hostile client can be outvoted. That takes 3 clients.")
        roster = self._enrol(grid)
        while True:
            self._train(roster)
            if not settings.audit.enabled:
                break
            findings = self._audit()
            if (
                not findings.report.calls_for_retraining
                or progress.cycle + 1 == settings.audit.cycles
            ):
                self._assess(roster, findings)
                break
            self._revise(findings)
        return self._finish()

    def _new_cycle(self) -> Cycle:
        given = self._settings, self._holdings, self._run, self._progress.cycle
        return OwnAppCycle(*given, self._app) if self._app else GradientCycle(*given)

    def _enrol(self, grid: Grid) -> Roster:
        """Wait for the clients, and decide who holds the planted samples."""
        settings, progress = self._settings, self._progress
        offer = Offer(
            run=self._run,
            model=settings.model,
            loss=settings.loss,
            tensors=FlatModel(self._cycle.model).describe(),
            data_schema=self._holdings.schema,
            frozen=progress.frozen or {},
        )

        def offered(lacks: str) -> RecordDict:
            frozen = zip(FlatModel(self._cycle.model).frozen().items(), lacks, strict=False)
            return pack(
                offer, {f"frozen/{n}": as_array(t) for (n, t), flag in frozen if flag == "1"}
            )

        roster = Roster(
            grid,
            offered,
            lambda number, name: self._content(self._changes[number], name),
            progress,
            faulty=settings.faulty,
            deadline=settings.network.deadline,
            needs_everyone=self._needs_everyone,
        )
        present = roster.gather(
            expected=settings.clients, wait=settings.network.join_wait, known=progress.holders
        )
        if not progress.holders:
            progress.holders = present
            self._milestone()
        if settings.audit.membership == "planted":
            self._shadow = self._shadow.planted_at(
                len(progress.holders), self._holdings.setup.secret
            )
        self._changes = [Change.planting(self._run, self._shadow)] + [
            Change(*read_stored(self._change_path(n + 1), Revision)) for n in range(progress.cycle)
        ]
        return roster

    def _train(self, roster: Roster) -> None:
        settings, progress = self._settings, self._progress
        roster.require(revisions=progress.cycle + 1)
        roster.gather(wait=settings.network.deadline)
        due = time.monotonic() + settings.network.checkpoint_every
        for number in range(progress.round + 1, settings.rounds + 1):
            line = self._cycle.play(number, roster)
            self._store.append(line)
            progress.round = number
            progress.unchanged_rounds += line.unchanged is not None
            count_round(progress.tallies, line)
            count_round(progress.cycle_tallies, line)
            self._on_event(line)
            if number == settings.rounds:
                self._checkpoint()  # the momentum is not needed again
            elif self._cycle.can_pause and (start := time.monotonic()) >= due:
                self._announce_checkpoint(roster)
                self._checkpoint()
                now = time.monotonic()
                pause = min((now - start) / _MAX_CHECKPOINT_SHARE, 600)
                due = now + max(settings.network.checkpoint_every, pause)
        if not any(tally.trusted for tally in progress.cycle_tallies.values()):
            raise RunError(f"no round changed the model. {self._store.folder / ROUNDS} says why.")

    def _audit(self) -> Findings:
        progress, left_out = self._progress, self._distrusted_holders()
        log.info("Auditing the model of cycle %d", progress.cycle + 1)
        withdrawn = [i for told in progress.counts.values() for i in told.withdrawn_shadow]
        planted = self._settings.audit.membership == "planted"
        findings = self._auditor().audit(
            self._cycle.draws(),
            faulty=self._settings.faulty,
            left_out=left_out,
            withdrawn=np.array(withdrawn, dtype=np.int64) if planted else None,
            estimate=progress.estimate,
        )
        if planted:
            findings.report.holders_left_out = [progress.holders[index] for index in left_out]
        findings.write_targets(self._store.folder)
        progress.estimate = findings.estimate
        progress.audits.append(
            CycleAudit(**dict(findings.report), cycle=progress.cycle, metrics=self._cycle.metrics())
        )
        self._on_event(progress.audits[-1])
        return findings

    def _distrusted_holders(self) -> list[int]:
        """Those who were mostly suspect or away: the model has hardly seen their samples."""
        tallies = self._progress.cycle_tallies
        usual = np.median([tally.asked for tally in tallies.values()])
        held = (tallies.get(name, Tally()) for name in self._progress.holders)
        return [index for index, tally in enumerate(held) if 2 * tally.trusted < usual]

    def _revise(self, findings: Findings) -> None:
        settings, progress = self._settings, self._progress
        assert findings.posteriors is not None
        admit, withdraw = revise_open_samples(
            self._shadow, findings.posteriors, findings.report, self._changes, settings.audit
        )
        share = share_to_withdraw(findings.report, settings.audit)
        change = self._change(findings, share, admit, withdraw)
        note = change.note
        content = encode_stored(note, change.arrays)
        write_atomically(self._change_path(note.number), content, mode=0o600)
        self._changes.append(change)
        progress.audits[-1].shadow_admitted = int(change.admitted.sum())
        progress.audits[-1].shadow_withdrawn = int(withdraw.sum())
        progress.cycle, progress.round, progress.cycle_tallies = note.number, 0, {}
        self._cycle = self._new_cycle()
        self._milestone()
        log.info(
            "Asking the clients to withdraw their leakiest %.0f%%, and retraining", 100 * share
        )

    def _assess(self, roster: Roster, findings: Findings) -> None:
        """Each client's owner gets to see what the last model gives away of their samples."""
        if findings.posteriors is not None:
            nothing = np.zeros_like(self._shadow.sealed)
            change = self._change(findings, 0, nothing, nothing)
            roster.assess(lambda name: self._content(change, name))

    def _change(self, findings: Findings, share: float, admit: Mask, withdraw: Mask) -> Change:
        settings, progress, distrusted = self._settings, self._progress, self._distrusted_holders()
        trained, anchor = self._cycle.model, self._holdings.anchor
        scoring = arrays_for_scoring(
            trained, self._shadow, anchor, findings, self._references(), settings.audit
        )
        note = Revision(
            run=self._run,
            number=progress.cycle + 1,
            share=share,
            references=len(scoring["seen"]),
            score=client_score(settings.audit),
        )
        holders = [index for index in range(len(progress.holders)) if index not in distrusted]
        return Change.after_audit(
            note, admit=admit, withdraw=withdraw, holders=holders, scoring=scoring
        )

    def _finish(self) -> Summary:
        settings, progress = self._settings, self._progress
        epsilons, privacy = privacy_spent(settings, progress)
        verdict: RunVerdict = progress.audits[-1].verdict if progress.audits else "skipped"
        summary = Summary(
            verdict=verdict,
            metrics=self._cycle.metrics(),
            audits=progress.audits,
            clients=progress.client_summaries(epsilons),
            rounds=(progress.cycle + 1) * settings.rounds,
            unchanged_rounds=progress.unchanged_rounds,
            privacy=privacy,
            settings=self._store.manifest.public_settings,
        )
        note = ModelNote(model=settings.model, data_schema=self._holdings.schema, verdict=verdict)
        self._store.finish(summary, encode_model(note, self._cycle.model))
        return summary

    def _announce_checkpoint(self, roster: Roster) -> None:
        """Have the clients store the momentum that goes with this state."""
        content, ttl = pack(Checkpoint(run=self._run)), self._settings.network.deadline
        roster.send_and_receive([Message(content, n, CHECKPOINT, ttl=ttl) for n in roster.names()])

    def _checkpoint(self) -> None:
        arrays: Arrays = {}
        self._progress.training = split_state(self._cycle.state_dict(), arrays)
        self._store.checkpoint(self._progress, arrays)

    def _milestone(self) -> None:
        """Clients are about to act on this state for good, so no checkpoint may lie before it."""
        self._checkpoint()
        self._checkpoint()

    def _content(self, change: Change, name: str) -> RecordDict:
        holders = self._progress.holders
        held_by = np.max([earlier.arrays["holder"] for earlier in self._changes], axis=0)
        holder = holders.index(name) if name in holders else None
        return change.content_for(holder, held_by, self._shadow)

    def _change_path(self, number: int) -> Path:
        return self._store.state / f"revision-{number}.safetensors"

    def _auditor(self) -> Auditor:
        held, settings = self._holdings, self._settings.audit
        return Auditor(
            self._shadow, settings, self._references(), outsiders=held.test, targets=held.targets
        )

    def _references(self) -> References:
        settings, progress = self._settings, self._progress
        # The median, since a hostile client may claim any count.
        counts = [progress.counts[name].samples for name in progress.holders]
        own = int(len(counts) * np.median(counts or [0]))
        planted = self._shadow.count_of(self._shadow.holder != NOBODY)
        return References(
            self._store.state,
            settings.method(progress.cycle, self._holdings.setup.secret),
            self._holdings.schema,
            clients=settings.clients_per_round or settings.clients,
            members=max(1, own + planted),
            base=self._cycle.model,
            own_training=self._app.train if self._app else None,
        )

"""Chooses the next remedy from the audits so far. docs/audit.md explains the order."""

import math
from dataclasses import dataclass

import numpy as np

from fedsieve.common.settings import ServerSettings
from fedsieve.server.federation.class_rates import has_rare_class
from fedsieve.server.federation.revisions import share_to_withdraw
from fedsieve.server.run.records import CycleAudit, Progress, Remedy

_BOUNDS = (0.7, 1.0)
# Where units are many, fewer of them are hard, and so less noise hides them.
_FIRST_NOISE, _FIRST_NOISE_RANGE = 55, (0.25, 4)
_NOISE_STEPS, _AIM_BEYOND = (1.4, 2.5), 1.15
_LEAST_NOISE, _MOST_NOISE = 0.1, 12
_NEGLIGIBLE_COST, _USUAL_COST = 0.005, 0.05
_TURNS = 3
# Two levels of noise that are nearer than this leave nothing to gain between them.
_FINEST_STEP = 1.35
# These measure an audit's excess: how many times its figures must shrink.
_ROOM, _NEAR_MISS, _HOPELESS, _HELPED = 0.9, 1.3, 2.5, 1.25
_OWN_REMEDIES = 2
_CLEAR_SKILL, _LEAST_KEPT = 0.2, 0.25
_USELESS = "no useful model passed: this one did, but the remedy left it little better than a guess"


@dataclass(frozen=True)
class Ladder:
    settings: ServerSettings
    progress: Progress
    is_automatic: bool
    """Whether it may change the training, and not only the membership."""
    has_probabilities: bool
    """Whether a loss may be that of a label's probability, so that bounding it can help."""
    is_own_model: bool
    """Noise comes with an optimizer of its own, which a user's model may not take to."""
    may_be_linear: bool
    samples_are_dear: bool
    """Withdrawal cannot be undone, and costs most where samples are fewest."""

    def next(self) -> Remedy | None:
        """None once a model is as good as can be had, or no step would change anything."""
        last, best = self._audits[-1], self.best()
        if last.is_cleared and not best:
            return self._for_single_clients() if self.settings.audit.cycles > 1 else None
        if len(self._audits) - self._cycles_for_single_clients() >= self.settings.audit.cycles:
            return None
        if best:
            return self._cheaper(best)
        if not last.calls_for_retraining:
            return None
        if self._withdrawal_can_help():
            return self._with(withdraw=share_to_withdraw(last, self.settings.audit))
        if not self.is_automatic:
            return self._with() if last.cycle < self.settings.remedy.after else None
        is_gentle_first = self.has_probabilities and (self.is_own_model or last.excess < _NEAR_MISS)
        if is_gentle_first and not last.remedy.noise and (bounded := self._next_bound()):
            return bounded
        return self._more_noise(self._linear_leads()) or self._next_bound()

    def conclude(self) -> CycleAudit:
        """The audit that the run ends with. A pass is taken back if the remedy ruined the model."""
        chosen, first = self.best() or self._audits[-1], self._audits[0].skill or 0
        is_ruined = chosen.skill is not None and chosen.skill < _LEAST_KEPT * first
        if chosen.verdict == "passed" and first > _CLEAR_SKILL and is_ruined:
            chosen.verdict, chosen.reason = "inconclusive", _USELESS
        return chosen

    @property
    def _audits(self) -> list[CycleAudit]:
        return self.progress.audits

    def best(self) -> CycleAudit | None:
        return max(
            filter(_is_releasable, self._audits), key=lambda audit: audit.merit, default=None
        )

    def _last_plain(self) -> CycleAudit:
        return [a for a in self._audits if not a.remedy.noise and not a.remedy.bound][-1]

    def _with(self, **changes: object) -> Remedy:
        return self.progress.remedy.model_copy(update={"withdraw": 0, "withdraw_at": []} | changes)

    def _withdrawal_can_help(self) -> bool:
        last, wanted = self._audits[-1], self.settings.audit.withdraw
        rooms = sorted(told.room / max(1, told.samples) for told in self.progress.counts.values())
        changed = sum(bool(told.withdrawn[-1:] != [0]) for told in self.progress.counts.values())
        is_stuck = last.remedy.withdraw and changed <= self.settings.faulty
        if not wanted or is_stuck or not rooms[-1 - min(self.settings.faulty, len(rooms) - 1)]:
            return False
        if wanted != "exposed" or not self.is_automatic:
            return True
        is_cheap = last.excess < _NEAR_MISS and not has_rare_class(self.progress.class_rates)
        if (self.samples_are_dear and not is_cheap) or last.remedy.noise or last.remedy.bound:
            return False
        is_first = not any(audit.remedy.withdraw for audit in self._audits)
        return is_first or share_to_withdraw(last, self.settings.audit) <= float(np.median(rooms))

    def _linear_leads(self) -> bool:
        """Whether noise promises more with a linear model. Few samples favour that."""
        linear, full = self._noised(is_linear=True), self._noised(is_linear=False)
        if linear:
            plain = self._last_plain().merit
            return linear[0].merit > (full[0].merit if full else plain - _USUAL_COST * abs(plain))
        # It may pass and be useless, so the model itself must still get its turns.
        has_turns = self.settings.audit.cycles - len(self._audits) > _TURNS
        is_little = bool(self.progress.plan and self.progress.plan.cross_validates)
        return self.may_be_linear and is_little and has_turns and not full

    def _noised(self, is_linear: bool) -> list[CycleAudit]:
        """From the least noise to the most."""
        tried = (a for a in self._audits if a.remedy.noise and a.remedy.is_linear == is_linear)
        return sorted(tried, key=lambda audit: audit.remedy.noise)

    def _noise(self, level: float, is_linear: bool) -> Remedy | None:
        if not self.progress.gradient_norm or level > _MOST_NOISE:
            return None
        return self._with(bound=0, noise=float(level), is_linear=is_linear)

    def _more_noise(self, is_linear: bool) -> Remedy | None:
        if tried := self._noised(is_linear):
            step = np.clip(_AIM_BEYOND * tried[-1].excess, *_NOISE_STEPS)
            return self._noise(tried[-1].remedy.noise * step, is_linear)
        level = np.clip(_FIRST_NOISE / math.sqrt(self.progress.units), *_FIRST_NOISE_RANGE)
        return self._noise(level, is_linear)

    def _next_bound(self, to_beat: float = -math.inf) -> Remedy | None:
        tried = [audit for audit in self._audits if audit.remedy.bound]
        if len(tried) >= len(_BOUNDS):
            return None
        if tried:  # a stronger bound is worth a cycle only if the last one helped, and came close
            last, most = tried[-1], min(_HOPELESS, self._last_plain().excess / _HELPED)
            if last.verdict != "inconclusive" or last.excess > most or last.merit < to_beat:
                return None
        return self._with(noise=0, is_linear=False, bound=_BOUNDS[len(tried)])

    def _cheaper(self, best: CycleAudit) -> Remedy | None:
        """A model has passed. Try whatever else might pass at less cost."""
        worthwhile = best.merit + _NEGLIGIBLE_COST * abs(best.merit)
        # Where the plain model overfits, one with too little noise is the better yardstick.
        if all(
            a.merit <= worthwhile
            for a in (self._last_plain(), *self._noised(best.remedy.is_linear))
        ):
            return None
        leads = self._linear_leads()
        forms = [leads, not leads] if self.may_be_linear else [False]
        steps = [self._better_noise(is_linear, best, worthwhile) for is_linear in forms]
        if self.has_probabilities:
            steps.insert(best.remedy.is_linear and not leads, self._next_bound(best.merit))
        return next(filter(None, steps), None)

    def _better_noise(self, is_linear: bool, best: CycleAudit, worthwhile: float) -> Remedy | None:
        """Closes in on the least noise that passes, while its merit may be over `worthwhile`."""
        if not (tried := self._noised(is_linear)):
            level = best.remedy.noise
            return self._noise(level, is_linear) if level else self._more_noise(is_linear)
        passing = next((i for i, audit in enumerate(tried) if _is_releasable(audit)), None)
        if passing is None:
            return self._more_noise(is_linear) if tried[-1].merit > worthwhile else None
        level = tried[passing].remedy.noise
        if passing:
            failed = tried[passing - 1]
            is_wide = level > _FINEST_STEP * failed.remedy.noise and failed.merit > worthwhile
            return (
                self._noise(math.sqrt(level * failed.remedy.noise), is_linear) if is_wide else None
            )
        if tried[0] is best and level > _LEAST_NOISE and best.excess < _ROOM:
            step = np.clip(1 / (_AIM_BEYOND * best.excess + 1e-9), *_NOISE_STEPS)
            return self._noise(level / step, is_linear)
        return None

    def _for_single_clients(self) -> Remedy | None:
        """A client's word governs only its own data: only its own training changes."""
        last, now = self._audits[-1], self.progress.remedy
        flagged, done = last.standing("at risk", "over"), self._cycles_for_single_clients()
        asked = {name for audit in self._audits for name in audit.remedy.withdraw_at}
        roomy = [n for n in flagged if n not in asked and self.progress.counts[n].room]
        if done < _OWN_REMEDIES:
            if roomy and self.settings.audit.withdraw and not self.samples_are_dear:
                exposed = max(
                    max(2 * last.clients[n].leakage, last.clients[n].found) for n in roomy
                )
                return self._with(withdraw=exposed, withdraw_at=roomy)
            if self.is_automatic and (new := [n for n in flagged if n not in now.bound_at]):
                return self._with(bound_at=[*now.bound_at, *new])
        left_out = [*now.left_out, *last.standing("over")]
        origin = self.progress.plan.origin if self.progress.plan else None
        is_in_first_weights = origin and not origin.passed
        if (
            not last.standing("over")
            or is_in_first_weights
            or 2 * len(left_out) >= len(self.progress.counts)
        ):
            return None
        return self._with(left_out=left_out)

    def _cycles_for_single_clients(self) -> int:
        """They follow only where the pooled evidence has passed, so they are no further tries."""
        count = 0
        for audit in self._audits[:-1]:
            if audit.is_cleared and not audit.standing("at risk", "over"):
                break
            count += audit.is_cleared
        return count


def _is_releasable(audit: CycleAudit) -> bool:
    return audit.verdict == "passed" and not audit.standing("at risk")

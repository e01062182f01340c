"""Scores the shadow set and any other samples, against references trained on parts of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedsieve.common.data import Samples
from fedsieve.common.models import Factors
from fedsieve.common.plugins import resolve
from fedsieve.common.scores import SCORES, Errors, Floats, Mask, Score, unseen
from fedsieve.common.seeds import generator
from fedsieve.common.settings import AuditSettings
from fedsieve.common.task.evaluation import batches_of
from fedsieve.server.audit.rates import auc
from fedsieve.server.audit.references import Probe, References
from fedsieve.server.audit.sampling import folds, sample_shadow
from fedsieve.server.audit.shadow import Shadow


@dataclass(frozen=True)
class Scored:
    """Each has an entry for each unit. A user's is the mean over their records."""

    shadow: Floats
    offline: Floats
    """The shadow set's again, from only the references that did not see it, as for the rest."""
    outsiders: Floats
    targets: Floats


class Scorer:
    def __init__(
        self,
        shadow: Shadow,
        settings: AuditSettings,
        references: References,
        outsiders: Samples,
        targets: Samples | None,
    ) -> None:
        nothing = shadow.samples[:0]
        self._shadow = shadow
        self._references = references
        self._parts = (
            shadow.samples,
            outsiders if shadow.member is None else nothing,
            targets or nothing,
        )
        self._probe = Probe(
            sum(self._parts, nothing), references.task(settings.error), settings.error
        )
        score = resolve(settings.score, SCORES, "score")
        self._score = score if isinstance(score, Score) else Score.of_final(score)
        self._seen = sample_shadow(shadow, settings, self._generator("references"))

    def score(self, draws: Sequence[nn.Module]) -> Scored:
        trained = np.stack([self._probe.errors(model) for model in draws])
        offline = self._offline(trained)
        scores, *_ = self._by_unit(self._score.compute(replace(offline, use=offline.use | True)))
        best = Scored(scores, *self._by_unit(self._score.compute(offline)))
        member = self._shadow.member
        if self._score is SCORES["trace"] and member is not None and 0 < member.mean() < 1:
            for plain in map(self._by_unit, self._plain_scores(trained, draws[-1])):
                bare, found = (auc(s[member], s[~member], 0.95) for s in (plain[0], best.shadow))
                if bare.lower > max(found.value, 0.5):
                    best = Scored(plain[0], *plain)
        return best

    def _plain_scores(self, trained: Floats, model: nn.Module) -> Iterator[Floats]:
        """What needs no references, which could drown it if they were trained unlike the model."""
        yield -trained.mean(axis=0)
        if isinstance(model, Factors):  # whoever holds the file can look an id up in it
            batches = batches_of(self._probe.task, model, self._probe.samples)
            yield -torch.cat([model.unseen_ids(b[0]) for b in batches]).double().numpy(force=True)

    def held_out(self) -> tuple[Floats, Mask]:
        """Scores and membership with two further references, in turn, as the trained model."""
        member = folds(self._shadow.labels, 2, self._generator("held out"))
        traces = (self._trace(seen, f"held-out-{i}") for i, seen in enumerate(member))
        scores = [self._by_unit(self._score.compute(self._offline(t[-1:])))[0] for t in traces]
        return np.concatenate(scores), member.ravel()

    def _offline(self, trained: Floats) -> Errors:
        seen = self._seen[:, self._shadow.samples.units.index]
        # No reference saw the rest, but their scores must be as noisy as the shadow set's.
        rest = trained.shape[1] - seen.shape[1]
        use = unseen(np.hstack([seen, self._generator("like").choice(seen, rest, axis=1)]))
        return Errors(trained, self._traces, np.pad(seen, [(0, 0), (0, rest)]), use)

    @cached_property
    def _traces(self) -> Floats:
        return np.stack([self._trace(seen, f"reference-{i}") for i, seen in enumerate(self._seen)])

    def _trace(self, seen: Mask, name: str) -> Floats:
        return self._references.trace(self._shadow.samples_of(seen), name, self._probe)

    def _by_unit(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """For the shadow set, the outsiders and the targets."""
        pieces = np.split(values, np.cumsum([len(part) for part in self._parts[:-1]]))
        shadow, outsiders, targets = (
            part.units.mean(piece) for part, piece in zip(self._parts, pieces, strict=True)
        )
        return shadow, outsiders, targets

    def _generator(self, purpose: str) -> np.random.Generator:
        return generator(self._references.method.seed, purpose)

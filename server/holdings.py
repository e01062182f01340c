"""The data that the server holds: shadow, anchor, test and target samples, none in two roles."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedsieve.common.data import Dataset, Samples, Schema, read_labelled
from fedsieve.common.data.dataset import MEMBER
from fedsieve.common.data.samples import Units
from fedsieve.common.errors import InputError
from fedsieve.common.seeds import generator
from fedsieve.common.settings import ServerSettings
from fedsieve.server.audit import Shadow

log = logging.getLogger(__name__)

_MAX_ANCHOR_SHARE = 0.1


@dataclass(frozen=True)
class Holdings:
    schema: Schema
    shadow: Shadow
    anchor: Samples
    test: Samples
    targets: Samples | None

    @classmethod
    def read(cls, settings: ServerSettings) -> Self:
        if not settings.shadow or not settings.test:
            raise InputError("the server needs data of its own: give both --shadow and --test")
        return cls.of(
            settings,
            read_labelled(settings.shadow, settings),
            read_labelled(settings.test, settings),
        )

    @classmethod
    def of(
        cls,
        settings: ServerSettings,
        shadow: Dataset,
        test: Dataset,
        classes: Iterable[str | int] = (),
    ) -> Self:
        """The classes are `settings.classes`, or else those of the server's data and `classes`."""
        membership = settings.audit.membership
        if (membership == "given") != (shadow.member is not None):
            raise InputError(
                f"audit.membership is {membership!r}, but {shadow.source} "
                f"{'has no' if shadow.member is None else 'has a'} {MEMBER} array or column. "
                "They go together when it is 'given'."
            )
        labels = np.concatenate([shadow.require_labels(), test.require_labels()])
        schema = Schema.fit(shadow, [*np.unique(labels), *classes], settings)
        samples, tests = schema.encode(shadow), schema.encode(test)

        kept = samples.first_copies()
        kept = kept[~np.isin(samples.ids[kept], tests.ids)]
        if len(kept) < len(samples):
            log.info(
                "Set aside %d shadow samples that repeat another shadow or test sample",
                len(samples) - len(kept),
            )
        if len(kept) < 4:
            raise InputError(f"{shadow.source} has under 4 samples that are not test samples")
        size = min(settings.rule.anchor_size, int(_MAX_ANCHOR_SHARE * len(kept)))
        units = Units.of(samples.keys[kept])
        place = np.argsort(generator(settings.seed, "anchor").permutation(len(units)))[units.index]
        order = np.argsort(place, kind="stable")
        # A user who gives a record to the anchor leaves the shadow set.
        taken = np.isin(place, place[order[:size]])
        anchor, kept = kept[order[:size]], kept[~taken]

        given = None if shadow.member is None else shadow.member[kept]
        targets = settings.audit.targets
        return cls(
            schema=schema,
            shadow=Shadow.arrange(
                samples[kept], shadow.rows[kept], given, settings.audit, settings.seed
            ),
            anchor=samples[anchor],
            test=tests,
            targets=schema.encode(read_labelled(targets, settings)) if targets else None,
        )

    def fingerprints(self) -> dict[str, str]:
        """What shows, when a run is resumed, that its data has not changed."""
        member = self.shadow.member
        shadow = self.shadow.samples.ids.tobytes() + (b"" if member is None else member.tobytes())
        return {
            "shadow": fingerprint(shadow + self.anchor.ids.tobytes()),
            "test": fingerprint(self.test.ids.tobytes()),
        }


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

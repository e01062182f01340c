"""The data that the server holds: shadow, anchor, test and target samples, none in two roles."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data import Dataset, Samples, Schema, read_labelled
from fedsieve.common.data.dataset import MEMBER
from fedsieve.common.data.samples import Units
from fedsieve.common.errors import InputError
from fedsieve.common.seeds import generator
from fedsieve.common.settings import ServerSettings
from fedsieve.server.audit import Shadow
from fedsieve.server.run.setup import Setup

log = logging.getLogger(__name__)

_MAX_ANCHOR_SHARE = 0.1


@dataclass(frozen=True)
class Holdings:
    setup: Setup
    schema: Schema
    shadow: Shadow
    anchor: Samples
    test: Samples
    targets: Samples | None
    fingerprints: dict[str, str]
    """What shows, when a run is resumed, that its data has not changed."""
    history: Samples | None = None
    """For a recommender: what is known of the test data's users."""

    @classmethod
    def read(cls, settings: ServerSettings, setup: Setup) -> Self:
        shadow, test = (
            read_labelled(path, settings, dates=setup.reads_dates) if path else None
            for path in (settings.shadow, settings.test)
        )
        return cls.of(settings, setup, shadow, test)

    @classmethod
    def of(
        cls,
        settings: ServerSettings,
        setup: Setup,
        shadow: Dataset | None,
        test: Dataset | None,
        classes: Iterable[str | int] = (),
    ) -> Self:
        """The classes are `settings.classes`, or else those of the server's data and `classes`.

        Without shadow data, `setup` must have the schema already.
        """
        if shadow is None:
            if settings.audit.targets or settings.audit.membership != "planted":
                raise InputError("audit.targets and audit.membership need a shadow set")
            schema = setup.schemas["training"]
            tests = schema.encode(test) if test else schema.no_samples()
            nothing = Shadow.empty(schema)
            return cls(setup, schema, nothing, nothing.samples, tests, None, _of_test(tests))
        membership = settings.audit.membership
        if (membership == "given") != (shadow.member is not None):
            raise InputError(
                f"audit.membership is {membership!r}, but {shadow.source} "
                f"{'has no' if shadow.member is None else 'has a'} {MEMBER} array or column. "
                "They go together when it is 'given'."
            )
        labels = np.concatenate([part.require_labels() for part in (shadow, test) if part])
        schema = setup.schema_for("training", shadow, [*np.unique(labels), *classes], settings)
        samples = schema.encode(shadow)
        tests = schema.encode(test) if test else samples[:0]
        fingerprints = _of_test(tests)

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
        place = np.argsort(generator(setup.secret, "anchor").permutation(len(units)))[units.index]
        order = np.argsort(place, kind="stable")
        # A user who gives a record to the anchor leaves the shadow set.
        taken = np.isin(place, place[order[:size]])
        anchor, kept = kept[order[:size]], kept[~taken]

        given = None if shadow.member is None else shadow.member[kept]
        arranged = Shadow.arrange(
            samples[kept], shadow.rows[kept], given, settings.audit, setup.secret
        )
        targets = None
        if path := settings.audit.targets:
            targets = schema.encode(read_labelled(path, settings, dates=schema.reads_dates))
        if setup.is_discreet:
            fingerprints["shadow"] = fingerprint(samples.ids, shadow.member)
            # Clients are sent shadow samples, with the hashes that tell their users apart.
            arranged = replace(arranged, samples=arranged.samples.aliased(setup.secret))
            targets = targets and targets.aliased(setup.secret)
        else:
            parts = arranged.samples.ids, arranged.member, samples.ids[anchor]
            fingerprints["shadow"] = fingerprint(*parts)
        if (public := setup.public(schema, shadow)) != schema and test:
            log.warning("This run's schema named rare values. Its model will not know them.")
            tests = public.encode(test)
        return cls(setup, public, arranged, samples[anchor], tests, targets, fingerprints)


def _of_test(tests: Samples) -> dict[str, str]:
    return {"test": fingerprint(tests.ids)}


def fingerprint(*arrays: NDArray[Any] | None) -> str:
    content = b"".join(array.tobytes() for array in arrays if array is not None)
    return hashlib.sha256(content).hexdigest()[:16]

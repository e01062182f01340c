"""Shares one dataset out among a server and its clients."""

import hashlib
import logging
import operator
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data import Dataset, Schema, read_labelled
from fedsieve.common.data.cells import are_dates
from fedsieve.common.data.columns import Column
from fedsieve.common.data.dataset import canonical
from fedsieve.common.data.disclosure import FEWEST_SHARING
from fedsieve.common.data.media import decoded, usual_shape
from fedsieve.common.data.partitions import deal
from fedsieve.common.data.profiles import merged_schema, profile_of
from fedsieve.common.data.samples import Samples, Units
from fedsieve.common.errors import InputError
from fedsieve.common.protocol.notes import Plan
from fedsieve.common.scores import Floats, Mask
from fedsieve.common.seeds import derive_seed, generator
from fedsieve.common.settings import ColumnKind, RunSettings
from fedsieve.common.task.presets import with_presets
from fedsieve.server.audit import Shadow
from fedsieve.server.federation.planning import holdouts_suffice
from fedsieve.server.run.holdings import Holdings, fingerprint
from fedsieve.server.run.migrations import upgrade_settings
from fedsieve.server.run.origin import going_on_from
from fedsieve.server.run.setup import Setup
from fedsieve.server.run.store import setup_of

log = logging.getLogger(__name__)

_TEST_SHARE, _MAX_TEST = 0.15, 10_000
_SHADOW_SHARE, _MAX_SHADOW = 0.35, 6_000
_DELIBERATE_OVERLAP, _FEWEST_UNITS = 0.1, 20
_SHADOW_SETTINGS = {
    *("membership", "plant", "sealed", "references", "sampling", "reference_rows", "draws"),
    *("score", "error", "targets", "admit", "folds"),
}


@dataclass(frozen=True)
class Parties:
    settings: RunSettings
    shadow: Dataset | None
    test: Dataset | None
    clients: dict[str, Dataset]
    holdings: Holdings

    @property
    def attackers(self) -> list[str]:
        count = (self.settings.attackers or 1) if self.settings.attack else 0
        return list(self.clients)[len(self.clients) - count :]

    def choices_of(self, client: str) -> dict[str, Any]:
        """The settings that a client chooses for itself."""
        attack = {"attack": self.settings.attack} if client in self.attackers else {}
        own: dict[str, Any] = {"task": self.settings.task} if self.settings.own_task else {}
        # The same at every client, so that a row is held out wherever it is dealt.
        own["holdout_key"] = f"{derive_seed(self.holdings.setup.secret, 'holdout'):x}"
        if init := self.settings.init:
            own["earlier_states"] = sorted(
                (init if init.is_dir() else init.parent).glob("clients/*")
            )
        shared = self.settings.model_dump(include={"model", "loss", "device", "budget"})
        return shared | own | attack


def share_out(settings: RunSettings, out: Path | None = None, *, as_files: bool = False) -> Parties:
    """Set aside whichever of shadow and test data was not given. A unit stays together.

    Clients that bring a file each keep all of it, unless a shadow set is given. If `out` holds a
    run, the parties are those that it began with. `as_files` is for a server that reads its own.
    """
    stored = setup_of(out) if out else None
    setup = stored or Setup()
    settings = going_on_from(upgrade_settings(settings, setup.began_in, setup.began_with), setup)
    read = partial(read_labelled, settings=settings, dates=setup.reads_dates)
    paths = settings.data if isinstance(settings.data, list) else [settings.data]
    files = list(map(read, paths))
    shadow, test = (read(path) if path else None for path in (settings.shadow, settings.test))
    if files[0].media:  # once, since decoding is slow
        shape = usual_shape(shadow or files[0], settings.image_size)
        known = setup.schemas.get("training")
        decode = partial(
            decoded, shape=shape, keep_depth=known.keeps_depth if known else setup.is_discreet
        )
        files = list(map(decode, files))
        shadow, test = (part and decode(part) for part in (shadow, test))
    data = reduce(operator.add, files)
    labels = np.unique(np.concatenate([p.require_labels() for p in (data, shadow, test) if p]))
    # Only for telling copies: the run's own schema must hold nothing of the clients' data.
    # Pixels need no scaling for that, and it is slow.
    rough = settings.model_copy(update={"standardise": data.x.ndim == 2})
    provisional = setup.schema_for("splitting", files[0], labels, rough)
    samples = reduce(operator.add, map(provisional.encode, files))
    if not stored:
        # Repeatable, yet the seed alone, which is often 0, gives nothing away.
        setup.secret = derive_seed(
            settings.seed, "secret", hashlib.sha512(samples.ids.tobytes()).hexdigest()
        )
    keep_all = len(files) > 1 and not shadow and setup.is_discreet
    # With so few possible rows, equal ones are different people, and make no shadow set.
    is_coarse = not provisional.user and len(samples.units) < _FEWEST_UNITS and setup.is_discreet
    wanted = (not test and not keep_all), (not shadow and not keep_all and not is_coarse)
    if settings.time and not wanted[0]:
        raise InputError("`time` chooses the test data, but this run sets none aside")
    times = _times(data, settings.time) if settings.time else None
    apart = replace(samples, ids=np.arange(len(samples))) if is_coarse else samples
    for_test, for_shadow, place = _set_aside(settings, apart, provisional, times, *wanted)
    own = ~for_test & ~for_shadow
    if shadow:
        held = np.isin(provisional.encode(shadow).keys, samples.keys[own])
        settings, shadow = _resolve_overlap(settings, shadow, held)
    shadow, test = shadow or data[for_shadow] or None, test or data[for_test] or None
    if not shadow and "training" not in setup.schemas:
        setup.schemas["training"] = _surveyed(settings, files, provisional)
    holdings = Holdings.of(_with_task(settings, provisional), setup, shadow, test, labels)
    if (
        shadow
        and for_shadow.any()
        and not as_files
        and _needs_no_shadow(settings, setup, place[own])
    ):
        # The clients' own evidence will decide, and they can use every row but the anchor's.
        own[for_shadow] = ~np.isin(holdings.schema.encode(shadow).keys, holdings.anchor.keys)
        holdings = replace(holdings, shadow=Shadow.empty(holdings.schema))
    if holdings.schema.recommends and len(files) == 1:
        holdings = replace(holdings, history=holdings.schema.encode(data[~for_test]))
    for part in files if holdings.schema.columns else ():
        holdings.schema.features(part)  # so that a misfit is reported before any client starts

    owner = np.repeat(range(len(files)), list(map(len, files)))[own]
    if len(files) == 1:
        rng = generator(settings.seed, "partition")
        owner = deal(data[own], place[own], settings.partition, settings.clients, rng)
    clients = {
        f"client-{i + 1}": data[np.flatnonzero(own)[owner == i]] for i in range(settings.clients)
    }
    for (name, part), path in zip(clients.items(), paths if len(paths) > 1 else (), strict=False):
        if not part:
            raise InputError(
                f"{path} has too few samples: none is left once the server has its part"
            )
        log.info("%s holds %s", name, path)
    holdings.fingerprints["data"] = fingerprint(samples.ids)
    return Parties(with_presets(settings, holdings.schema), shadow, test, clients, holdings)


def _with_task(settings: RunSettings, provisional: Schema) -> RunSettings:
    """A part of the data might show less plainly what the labels are."""
    task = "classification" if provisional.classes else "regression"
    return settings if provisional.is_opaque else settings.model_copy(update={"task": task})


def _surveyed(settings: RunSettings, files: list[Dataset], provisional: Schema) -> Schema:
    """As a server would find it by asking, but with every class that any file has."""
    if provisional.is_opaque:
        return provisional
    known = _with_task(settings, provisional).model_copy(update={"classes": provisional.classes})
    described = [part for part in files if len(part) >= FEWEST_SHARING] or files
    return merged_schema([profile_of(part, known) for part in described], known, settings.faulty)


def _needs_no_shadow(settings: RunSettings, setup: Setup, units: NDArray[np.int64]) -> bool:
    """Whether there is no audit or the clients would need folds, and no setting asks for one."""
    if not setup.is_discreet or settings.audit.model_fields_set & _SHADOW_SETTINGS:
        return False
    if not settings.audit.enabled:
        return True
    each = [len(np.unique(units)) // settings.clients] * settings.clients
    return not holdouts_suffice(settings, each, Plan(holdout=settings.audit.holdout))


def _set_aside(
    settings: RunSettings,
    samples: Samples,
    schema: Schema,
    times: Floats | None,
    test: bool,
    shadow: bool,
) -> tuple[Mask, Mask, NDArray[np.int64]]:
    """Which samples are for the test and the shadow set, and a random number for each unit."""
    units = samples.units
    tests = test * min(int(_TEST_SHARE * len(units)), _MAX_TEST)
    place = _places(units, generator(settings.seed, "split"), times, tests)
    for_test = place < tests
    if test and (schema.recommends or schema.user in [column.name for column in schema.columns]):
        # A recommender is for users whom it knows, so it is tested on some records of each.
        records = Units.of(samples.ids)
        count = min(int(_TEST_SHARE * len(records)), _MAX_TEST)
        for_test = _places(records, generator(settings.seed, "test"), times, count) < count
        place, tests = _places(units, generator(settings.seed, "split"), None, 0), 0
    aside = tests + shadow * min(int(_SHADOW_SHARE * len(units)), _MAX_SHADOW)
    if len(units) - aside < settings.clients or ((test or shadow) and len(units) < _FEWEST_UNITS):
        raise InputError(
            f"the data has {len(units)} different {'users' if schema.user else 'samples'}: too few "
            f"for {settings.clients} clients and the server"
        )
    return for_test, (place < aside) & ~for_test, place


def _places(
    units: Units, rng: np.random.Generator, times: Floats | None, latest: int
) -> NDArray[np.int64]:
    """For each sample, its unit's place in a random order. So many of the `latest` come first."""
    place = rng.permutation(len(units))
    if times is not None:
        place[np.lexsort((place, -units.mean(times)))[:latest]] -= len(units)
        place = np.argsort(np.argsort(place))
    return place[units.index]


def _times(data: Dataset, name: str) -> Floats:
    if (name := canonical(name)) not in data.columns:
        raise InputError(f"{data.source} has no column {name!r}, which `time` names")
    kind: ColumnKind = "date" if are_dates(data.present(name)) else "number"
    times = Column.fit(name, data, kind).encode(data, str)[:, 0]
    for sample in np.flatnonzero(np.isnan(times))[:1]:
        raise InputError(f"{data.place(sample)}: no {name}, so it cannot be put in order")
    return times


def _resolve_overlap(
    settings: RunSettings, shadow: Dataset, held: Mask
) -> tuple[RunSettings, Dataset]:
    """A shadow sample that a client holds is a member, and must never pass for a non-member."""
    membership = settings.audit.membership
    if membership == "unknown":
        return settings, shadow
    if membership == "planted" and shadow.member is None and held.mean() < _DELIBERATE_OVERLAP:
        if held.any():
            log.info("Set aside %d shadow samples that the clients already hold", held.sum())
        return settings, shadow[~held]
    if shadow.member is None:
        log.info("The clients already hold %d shadow samples, so none are planted", held.sum())
        shadow = replace(shadow, member=held)
    audit = settings.audit.model_copy(update={"membership": "given"})
    return settings.model_copy(update={"audit": audit}), shadow

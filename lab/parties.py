"""Shares one dataset out among a server and its clients."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedsieve.common.data import Dataset, Schema, read_labelled
from fedsieve.common.errors import InputError
from fedsieve.common.scores import Mask
from fedsieve.common.seeds import generator
from fedsieve.common.settings import RunSettings
from fedsieve.lab.partitions import deal
from fedsieve.server.holdings import Holdings, fingerprint

log = logging.getLogger(__name__)

_TEST_SHARE, _MAX_TEST = 0.15, 10_000
_SHADOW_SHARE, _MAX_SHADOW = 0.35, 6_000
_DELIBERATE_OVERLAP = 0.1


@dataclass(frozen=True)
class Parties:
    settings: RunSettings
    shadow: Dataset
    test: Dataset
    clients: dict[str, Dataset]
    holdings: Holdings
    fingerprints: dict[str, str]

    @property
    def attackers(self) -> list[str]:
        count = (self.settings.attackers or 1) if self.settings.attack else 0
        return list(self.clients)[len(self.clients) - count :]

    def choices_of(self, client: str) -> dict[str, Any]:
        """The settings that a client chooses for itself."""
        attack = {"attack": self.settings.attack} if client in self.attackers else {}
        return {"model": self.settings.model, "budget": self.settings.budget} | attack


def share_out(settings: RunSettings) -> Parties:
    """Set aside whichever of shadow and test data was not given. A unit stays together."""
    data = read_labelled(settings.data, settings)
    shadow = read_labelled(settings.shadow, settings) if settings.shadow else None
    test = read_labelled(settings.test, settings) if settings.test else None
    labels = [part.require_labels() for part in (data, shadow, test) if part]
    classes = settings.classes or np.unique(np.concatenate(labels)).tolist()
    # Only for telling copies: the run's own schema must hold nothing of the clients' data.
    provisional = Schema.fit(data, classes, settings.user)
    samples = provisional.encode(data)
    ids, distinct = samples.keys, samples.units
    place = generator(settings.seed, "split").permutation(len(distinct))[distinct.index]

    tests = 0 if test else min(int(_TEST_SHARE * len(distinct)), _MAX_TEST)
    aside = tests + (0 if shadow else min(int(_SHADOW_SHARE * len(distinct)), _MAX_SHADOW))
    if len(distinct) - aside < settings.clients or (aside and len(distinct) < 20):
        units = "users" if settings.user else "samples"
        raise InputError(
            f"{data.source} has {len(distinct)} different {units}: too few for "
            f"{settings.clients} clients and the server"
        )
    if shadow:
        held = np.isin(provisional.encode(shadow).keys, ids[place >= aside])
        settings, shadow = _resolve_overlap(settings, shadow, held)
    shadow = shadow or data[(tests <= place) & (place < aside)]
    test = test or data[place < tests]
    holdings = Holdings.of(settings, shadow, test, classes)
    holdings.schema.encode(data)  # so that a misfit is reported before any client starts
    own = np.flatnonzero(place >= aside)
    rng = generator(settings.seed, "partition")
    owner = deal(data[own], place[own], settings.partition, settings.clients, rng)
    clients = {f"client-{i + 1}": data[own[owner == i]] for i in range(settings.clients)}
    fingerprints = {"data": fingerprint(samples.ids.tobytes())} | holdings.fingerprints()
    return Parties(settings, shadow, test, clients, holdings, fingerprints)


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

"""The rule that the settings name."""

from typing import cast

from fedsieve.common.errors import InputError
from fedsieve.common.plugins import resolve
from fedsieve.common.settings import RuleSettings
from fedsieve.server.rules.baselines import Baseline
from fedsieve.server.rules.constants import SieveConstants
from fedsieve.server.rules.plain import Rank, Threshold, euclidean
from fedsieve.server.rules.selection import Rule
from fedsieve.server.rules.sieve import Sieve


def build_rule(
    settings: RuleSettings, *, clients: int, faulty: int, constants: SieveConstants | None = None
) -> Rule:
    name = settings.name
    distance = resolve(settings.distance, {"euclidean": euclidean}, "distance")
    if name == "sieve":
        return Sieve(faulty, constants=constants or SieveConstants())
    if name == "rank":
        keep = settings.keep or clients - faulty
        return Rank(keep, distance=distance, max_faulty=max(0, min(faulty, clients - keep)))
    if settings.max_deviation is not None:
        return Threshold(settings.max_deviation, distance=distance)
    if ":" in name:
        return cast(Rule, resolve(name, {}, "rule"))
    if name.endswith("fltrust") and not settings.anchor_size:
        raise InputError("the rule fltrust needs an anchor")
    try:
        return Baseline(name, faulty)
    except ValueError as error:
        raise InputError(
            f"unknown rule {name!r}: use sieve, rank, threshold or module:object; {error}"
        ) from None

"""What a run tells whoever is listening."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedsieve.common.settings import ServerSettings
from fedsieve.server.run.holdings import Holdings
from fedsieve.server.run.records import CycleAudit, RoundLine


@dataclass(frozen=True)
class Started:
    """The run is about to wait for its clients. `settings` have every default filled in."""

    folder: Path
    settings: ServerSettings
    holdings: Holdings


@dataclass(frozen=True)
class Stage:
    """A cycle's model is about to be trained, or its fold models have done another round."""

    cycle: int
    rounds: int
    done: int = 0
    is_folds: bool = False


@dataclass(frozen=True)
class Logged:
    """A line of fedsieve's log, with its `logging` level."""

    level: int
    text: str


Event = Started | Stage | RoundLine | CycleAudit | Logged
Listener = Callable[[Event], object]


def ignore(event: Event) -> None:
    """The listener of a run that has none."""

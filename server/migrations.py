"""Brings what earlier formats stored up to the present one."""

from typing import Any

from fedsieve.common.settings import S, merged
from fedsieve.server.records import Progress

# The defaults under which a run of format 1 began. It had no limit on the tail.
_FORMAT_1 = {
    "model": "mlp",
    "task": "classification",
    "audit": {"threshold": 0.05, "tail": 1, "sealed": 0.75, "score": "ratio", "withdraw": 0.05},
}


def upgrade_settings(settings: S, version: int) -> S:
    """The settings with which a run of this format goes on."""
    if version > 1:
        return settings
    return settings.model_validate(merged(_FORMAT_1, settings.model_dump(exclude_unset=True)))


def upgrade_checkpoint(progress: Progress, version: int, settings: dict[str, Any]) -> None:
    """`settings` are those that the run began with."""
    if version == 1 and progress.training and settings["rule"]["name"] == "sieve":
        strategy = dict(dict(progress.training["items"])["strategy"]["items"])
        for _, row in strategy["client_history"]["items"]:
            leads, steps, _, _, rounds, *suspicion = row
            row[:] = [leads, steps, rounds, *suspicion]

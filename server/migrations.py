"""Brings what earlier formats stored up to the present one."""

from typing import Any

from fedsieve.server.records import Progress


def upgrade_checkpoint(progress: Progress, version: int, settings: dict[str, Any]) -> None:
    """`settings` are those that the run began with."""
    if version == 1 and progress.training and settings["rule"]["name"] == "sieve":
        strategy = dict(dict(progress.training["items"])["strategy"]["items"])
        for _, row in strategy["client_history"]["items"]:
            leads, steps, _, _, rounds, *suspicion = row
            row[:] = [leads, steps, rounds, *suspicion]

"""Brings what earlier formats stored up to the present one."""

from collections.abc import Iterable
from typing import Any

from fedsieve.common.data import Dataset, Schema
from fedsieve.common.data.amounts import is_numeral
from fedsieve.common.data.kinds import unit_of
from fedsieve.common.data.labels import MAX_CLASSES
from fedsieve.common.data.media import decoded, usual_shape
from fedsieve.common.settings import ColumnKind, S, SchemaSettings, merged
from fedsieve.server.run.records import Progress, Remedy

# The defaults under which a run of format 1 began. It had no limit on the tail.
_FORMAT_1 = {
    "task": "classification",
    "audit": {"threshold": 0.05, "tail": 1, "sealed": 0.75, "score": "ratio", "withdraw": 0.05},
}
# Its clients have trained on all of their samples, so only folds can measure them.
_FORMAT_2 = {"audit": {"cycles": 4, "holdout": 0}, "remedy": {"name": "none"}}


def upgrade_settings(settings: S, version: int, began_with: dict[str, Any]) -> S:
    """The settings with which a run of this format goes on."""
    if version > 2:
        return settings
    defaults = merged(_FORMAT_2, _FORMAT_1 if version == 1 else {}) | began_with
    given = settings.model_dump(exclude_unset=True)
    if given.get("model") == "auto":
        del given["model"]
    return settings.model_validate(merged(defaults, given))


def schema_of_format(
    version: int, data: Dataset, labels: Iterable[str | int], settings: SchemaSettings
) -> Schema:
    """The schema that a run of format 1 or 2 began with. Its server did not store it."""
    if version == 1:  # it had two kinds of column, and always scaled

        def kind(values: list[str]) -> str:
            return "number" if 2 * sum(map(is_numeral, values)) >= len(values) else "category"

        kinds = {name: kind(list(data.present(name))) for name in data.columns}
        settings = settings.model_copy(update={"columns": kinds, "standardise": True})
    else:  # it read no units
        with_units: dict[str, ColumnKind] = {
            name: "category"
            for name in data.columns
            if unit_of(name, data) and len(data.present(name)) <= max(20, len(data) // 2)
        }
        settings = settings.model_copy(update={"columns": with_units | settings.columns})
    names = set(map(str, labels := list(labels)))
    if (
        settings.task == "auto"
        and len(names) <= MAX_CLASSES
        and all(n.lstrip("-").isdigit() for n in names)
    ):
        settings = settings.model_copy(update={"task": "classification"})
    if data.media:
        data = decoded(data, usual_shape(data, settings.image_size), keep_depth=False)
    schema = Schema.fit(data, labels, settings, shared=False)
    columns = [column.model_copy(update={"splits_words": False}) for column in schema.columns]
    since = dict.fromkeys(("exact_ids", "keeps_depth", "has_channels_last"), False)
    return schema.model_copy(update={"columns": columns, "reads_dates": version > 1, **since})


def upgrade_checkpoint(progress: Progress, version: int, settings: dict[str, Any]) -> None:
    """`settings` are those that the run began with."""
    if version < 3:
        progress.earlier_rounds = progress.cycle * settings["rounds"]
        for audit in progress.audits:
            audit.remedy = Remedy(withdraw=_earlier_share(progress, audit.cycle))
        progress.remedy = Remedy(withdraw=_earlier_share(progress, progress.cycle))
    if version == 1 and progress.training and settings["rule"]["name"] == "sieve":
        strategy = dict(dict(progress.training["items"])["strategy"]["items"])
        for _, row in strategy["client_history"]["items"]:
            leads, steps, _, _, rounds, *suspicion = row
            row[:] = [leads, steps, rounds, *suspicion]


def _earlier_share(progress: Progress, cycle: int) -> float:
    """What the clients withdrew before a cycle. What they were asked for was not recorded."""
    counts = progress.counts.values()
    withdrawn = sum(sum(told.withdrawn[cycle : cycle + 1]) for told in counts)
    return withdrawn / max(1, sum(told.samples for told in counts))

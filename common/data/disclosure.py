"""Keeps rare and identifying values out of a schema, which goes to every client and model user."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data.cells import is_missing
from fedsieve.common.data.columns import Column
from fedsieve.common.data.dataset import Cells, Dataset, canonical
from fedsieve.common.data.identities import exact_id, is_identifying, names_people
from fedsieve.common.data.kinds import MAX_CATEGORIES
from fedsieve.common.settings import SchemaSettings

log = logging.getLogger(__name__)

FEWEST_SHARING, _USUAL_SHARING = 5, 20
# Where most values are rare, a somewhat commoner one may be just a person who comes often.
_SHARE_AMONG_RARE = 0.05
# With several values in each, no bucket confirms a guess at one.
_VALUES_PER_BUCKET, FEWEST_BUCKETS, _MOST_BUCKETS = 4, 8, 256
_ITEM = re.compile(r"item|movie|film|product|song|track|book|article|game|video")

Owners = NDArray[np.integer[Any]]
"""A number for each row, which the rows of one person share."""


def safe_columns(
    columns: Sequence[Column], user: str | None, data: Dataset, settings: SchemaSettings
) -> list[Column]:
    """Without people's identities, and with only common values named."""
    chosen = set(map(canonical, settings.columns))
    people = [c.name for c in columns if c.name != user and _is_person(c, data, settings)]
    for name in people if not user else ():
        log.warning(
            "The column %r looks like a person's identity. Set `user` to it, so that the audit "
            "judges people and not single rows.",
            name,
        )
    owners = _owners(data, user or next(iter(people), None))
    recommends = settings.model == "factors" or _is_recommender(columns, user, people, chosen)
    kept = []
    for column in columns:
        wanted = column.name in chosen or (settings.model == "factors" and column.kind == "id")
        if column.name in people and not wanted:
            log.warning("The column %r is not a feature, since it names people", column.name)
        elif column.kind == "id" and (wanted or recommends):
            kept.append(column)
        elif column.name != user or wanted:
            personal = column.name in (user, *people)
            is_named = column.kind in ("id", "category")
            kept.append(_folded(column.name, data, owners, personal) if is_named else column)
    return kept


def without_rare_names(column: Column, data: Dataset) -> Column:
    """For a model that is being trained already: a rare value keeps its flag, but not its name."""
    if not column.categories:
        return column
    counts = _sharing(data.column(column.name), _owners(data, None))
    personal = names_people(column.name, data.present(column.name))
    named = {v for v, count in counts.items() if count >= FEWEST_SHARING and not is_identifying(v)}
    categories = [v if v in named and not personal else "" for v in column.categories]
    return column.model_copy(update={"categories": categories})


def rests_on_few(feature: NDArray[Any]) -> bool:
    """Whether its mean and scale would give away the values of a few rows. Missing is NaN."""
    if len(known := feature[np.isfinite(feature)]) < FEWEST_SHARING:
        return True
    # The median of a few is the value that nearly all share, if there is one.
    usual = np.sort(known[: 2 * FEWEST_SHARING - 1])[FEWEST_SHARING - 1]
    return bool(0 < np.count_nonzero(known != usual) < FEWEST_SHARING)


def one_row_each(data: Dataset, user: str | None, numbers: NDArray[Any]) -> NDArray[Any]:
    """Of these numbers, a row for each person. Rows that agree in all may be one person's too."""
    first = numbers[np.unique(_owners(data, user), return_index=True)[1]]
    mixed = np.nan_to_num(first) @ np.random.default_rng(0).random(first.shape[1])
    distinct = np.unique(mixed, return_index=True)[1]
    # Where most rows agree with another, they do so by chance.
    return first[distinct] if 2 * len(distinct) > len(first) else first


def _is_person(column: Column, data: Dataset, settings: SchemaSettings) -> bool:
    # Of numbers that are passed on as they are, the schema holds nothing.
    if column.kind == "date" or (column.kind == "number" and not settings.standardise):
        return False
    return names_people(column.name, data.present(column.name))


def _is_recommender(
    columns: Sequence[Column], user: str | None, people: Sequence[str], chosen: set[str]
) -> bool:
    """Only there does each id get a bucket to itself, and the audit then judges whole users."""
    items = [c.name for c in columns if c.kind == "id" and c.name not in (user, *people)]
    if not user or not items:
        return False
    mostly_ids = 2 * (len(items) + 1) > len(columns)
    return mostly_ids or any(name in chosen or _ITEM.search(name) for name in items)


def _folded(name: str, data: Dataset, owners: Owners, personal: bool) -> Column:
    counts = _sharing(data.column(name), owners)
    total = len(np.unique(owners))
    needed = float(np.clip(total // 10, FEWEST_SHARING, _USUAL_SHARING))
    if 2 * sum(count for count in counts.values() if count < needed) > sum(counts.values()):
        needed = max(needed, _SHARE_AMONG_RARE * total)
    common = [v for v, count in counts.items() if count >= needed and not is_identifying(v)]
    named = [] if personal else sorted(common, key=lambda v: -counts[v])[:MAX_CATEGORIES]
    if not (rare := len(counts) - len(named)):
        return Column(name=name, kind="category", categories=sorted(named))
    buckets = 1 << (rare // (2 * _VALUES_PER_BUCKET)).bit_length()
    buckets = int(np.clip(buckets, FEWEST_BUCKETS, _MOST_BUCKETS))
    return Column(name=name, kind="category", categories=sorted(named), buckets=buckets)


def _sharing(cells: Cells, owners: Owners) -> dict[str, int]:
    """How many owners have each value."""
    values = Cells.of("" if is_missing(cell) else canonical(cell) for cell in cells.values)
    span = int(owners.max()) + 1
    pairs = np.unique(cells.spread(values.index).astype(np.int64) * span + owners)
    counts = np.bincount(pairs // span).tolist()
    return {value: count for value, count in zip(values.values, counts, strict=True) if value}


def _owners(data: Dataset, person: str | None) -> Owners:
    rows = np.arange(len(data))
    if not person:
        return rows
    cells = data.column(person)
    nobody = cells.spread(list(map(is_missing, cells.values)))
    return np.where(
        nobody, rows, len(data) + cells.spread(Cells.of(map(exact_id, cells.values)).index)
    )

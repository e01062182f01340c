"""A schema for a server with no data: each client profiles its own, and the server merges them."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from statistics import median_low
from typing import TypeVar

import numpy as np

from fedsieve.common.data.columns import Column
from fedsieve.common.data.dataset import Dataset, canonical
from fedsieve.common.data.disclosure import FEWEST_BUCKETS, FEWEST_SHARING
from fedsieve.common.data.kinds import MAX_CATEGORIES
from fedsieve.common.data.knots import merged_knots
from fedsieve.common.data.labels import naturally
from fedsieve.common.data.schema import Schema
from fedsieve.common.errors import InputError
from fedsieve.common.settings import SchemaSettings

T = TypeVar("T", bound=Hashable)

# So few different labels are classes, and no one's own value, even where a client has a rare one.
_PLAINLY_CLASSES = 20
_MAX_BUCKETS, _MAX_FEATURES = 2**18, 2**20


def profile_of(data: Dataset, settings: SchemaSettings) -> Schema:
    """The schema of one client's data, with nothing in it that rests on a few rows."""
    if len(data) < FEWEST_SHARING:
        raise InputError(f"{data.source} has under {FEWEST_SHARING} samples, too few to describe")
    labels, counts = np.unique(data.require_labels(), return_counts=True)
    schema = Schema.fit(data, labels, settings, partial=True)
    if not schema.classes or settings.classes:
        return schema
    if len(labels) <= min(_PLAINLY_CLASSES, len(data) / FEWEST_SHARING):
        return schema
    common = set(labels[counts >= FEWEST_SHARING])
    # An empty name keeps it a classifier's.
    named = [name for name in schema.classes if name in common] or [""]
    return schema.model_copy(update={"classes": named})


def is_coherent(profile: Schema) -> bool:
    """Whether it can be merged. It comes from a client that may be hostile."""
    columns = profile.columns
    if not all(0 <= column.buckets <= _MAX_BUCKETS for column in columns):
        return False
    width = sum(column.width for column in columns)
    numbers = [*profile.mean, *profile.scale, *profile.target]
    numbers += [knot for column in columns for knot in column.knots]
    return (
        bool(profile.shape)
        and width <= _MAX_FEATURES
        and (not columns or profile.shape == (width,))
        and len({column.name for column in columns}) == len(columns)
        and len(profile.mean) == len(profile.scale) in {1, math.prod(profile.shape)}
        and all(map(math.isfinite, numbers))
        and min(*profile.scale, profile.target[1], *profile.shape) > 0
    )


def merged_schema(profiles: Sequence[Schema], settings: SchemaSettings, faulty: int) -> Schema:
    """Each name needs over `faulty` clients behind it, and each number is the clients' median."""
    layout = _usual((bool(p.columns), p.media, len(p.shape)) for p in profiles)
    alike = [p for p in profiles if (bool(p.columns), p.media, len(p.shape)) == layout]
    classifiers = [profile for profile in alike if profile.classes]
    classes = _backed((profile.classes for profile in classifiers), faulty)
    classes = sorted(set(map(canonical, map(str, settings.classes))) or classes, key=naturally)
    target = (0.0, 1.0)
    if 2 * len(classifiers) <= len(alike):
        means, scales = _pooled(np.array([[p.target] for p in alike if not p.classes]))
        classes, target = [], (means[0], scales[0])
    elif len(classes) < 2:
        raise InputError(
            f"under two classes are held by more than {faulty} of the clients: list all classes "
            "in the setting `classes`, or set task = 'regression'"
        )
    columns = _merged_columns(alike, faulty)
    shape = (sum(c.width for c in columns),) if layout[0] else _usual(p.shape for p in alike)
    if shape == (0,):
        raise InputError("the clients' tables have no feature column in common")
    mean, scale = [0.0], [1.0]
    if settings.standardise and columns:
        tables = [_scaling_by_feature(profile) for profile in alike]
        found = [_pooled_feature(key, tables) for column in columns for key in _features(column)]
        mean, scale = map(list, zip(*found, strict=True))
    elif settings.standardise:
        size = _usual(len(profile.mean) for profile in alike)
        pairs = [np.transpose([p.mean, p.scale]) for p in alike if len(p.mean) == size]
        mean, scale = _pooled(np.array(pairs))
    return Schema(
        classes=classes,
        shape=shape,
        mean=mean,
        scale=scale,
        columns=columns,
        media=layout[1],
        user=_usual(profile.user for profile in alike),
        limit=_usual(profile.limit for profile in alike),
        target=target,
        exact_ids=True,
        keeps_depth=True,
        has_channels_last=len(shape) == 3 and _usual(p.has_channels_last for p in alike),
    )


def _merged_columns(profiles: Sequence[Schema], faulty: int) -> list[Column]:
    """A column that half of the clients leave out, as a person's identity say, is left out."""
    columns = []
    for name in _backed(([c.name for c in p.columns] for p in profiles), len(profiles) // 2):
        versions = [column for p in profiles for column in p.columns if column.name == name]
        kind = _usual(column.kind for column in versions)
        versions = [column for column in versions if column.kind == kind]
        named = _backed((column.categories for column in versions), faulty)[:MAX_CATEGORIES]
        buckets = median_low(column.buckets for column in versions)
        if kind == "category" and any(
            bool(column.buckets or set(column.categories) - set(named)) for column in versions
        ):
            buckets = max(buckets, FEWEST_BUCKETS)
        columns.append(
            Column(
                name=name,
                kind=kind,
                categories=sorted(named),
                buckets=buckets,
                splits_words=kind == "text",
                pairs_words=_usual(column.pairs_words for column in versions),
                is_past=sum(column.is_past for column in versions) > faulty,
                unit=_usual(column.unit for column in versions),
                knots=merged_knots((column.knots for column in versions), faulty),
                is_discrete=sum(column.is_discrete for column in versions) > faulty,
            )
        )
    return sorted(columns, key=lambda column: (column.kind == "id", naturally(column.name)))


_Feature = tuple[str, str, str | int | None]


def _features(column: Column) -> list[_Feature]:
    """What tells each of its features from all others. Those that are never scaled have None."""
    parts: list[str | int] = [*(column.categories or range(column.width))]
    scaled = [part for part, flag in zip(parts, column.scaled, strict=False) if flag]
    return [(column.name, column.kind, p) for p in [*scaled, *[None] * column.scaled.count(False)]]


def _scaling_by_feature(profile: Schema) -> dict[_Feature, tuple[float, float]]:
    features = [feature for column in profile.columns for feature in _features(column)]
    return dict(zip(features, zip(profile.mean, profile.scale, strict=True), strict=False))


def _pooled_feature(
    feature: _Feature, tables: Sequence[dict[_Feature, tuple[float, float]]]
) -> tuple[float, float]:
    _, kind, part = feature
    if part is None:
        return 0, 1
    if kind == "category":  # a flag is only centred
        return float(np.clip(np.median([t.get(feature, (0, 1))[0] for t in tables]), 0, 1)), 1
    means, scales = _pooled(np.array([[t[feature]] for t in tables if feature in t] or [[(0, 1)]]))
    return means[0], scales[0]


def _pooled(pairs: np.ndarray[tuple[int, ...], np.dtype[np.float64]]) -> tuple[list[float], ...]:
    """From a mean and scale for each client and feature. Clients' means add to the spread."""
    means, scales = np.moveaxis(pairs, 2, 0)
    centre = np.median(means, axis=0)
    return centre.tolist(), np.median(np.hypot(scales, means - centre), axis=0).tolist()


def _usual(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


def _backed(lists: Iterable[Iterable[str]], over: int) -> list[str]:
    """The names that over so many lists have, the commonest first."""
    counts = Counter(name for names in lists for name in sorted(set(names)) if name)
    return [name for name, count in counts.most_common() if count > over]

"""Where a column's numbers lie, so that a model can bend where there is data."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fedsieve.common.scores import Floats

MAX_KNOTS = 48
_FEWEST_PER_KNOT, _MOSTLY = 10, 0.8


def knots_of(values: Floats) -> list[float]:
    """Each is the rounded mean of at least ten neighbouring values, and so is no one's own.

    A common value counts only ten times, which leaves knots for the rest of the range.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    ends = np.cumsum(weights := np.minimum(counts, _FEWEST_PER_KNOT))
    step, starts, done = max(_FEWEST_PER_KNOT, weights.sum() / MAX_KNOTS), [0], 0
    while (last := int(np.searchsorted(ends, done + step))) < len(ends):
        starts.append(last + 1)
        done = ends[last]
    if len(starts := starts[:-1]) < 2:  # what is left over joins the last group
        return []
    means = np.add.reduceat(distinct * weights, starts) / np.add.reduceat(weights, starts)
    digits = 3 - math.floor(math.log10(means[-1] - means[0]))
    return sorted({round(mean, digits) for mean in means.tolist()})


def is_discrete(values: Floats) -> bool:
    counts = np.unique(values[np.isfinite(values)], return_counts=True)[1]
    return bool(counts[counts >= _FEWEST_PER_KNOT].sum() > _MOSTLY * counts.sum())


def merged_knots(versions: Iterable[Sequence[float]], faulty: int) -> list[float]:
    """The longest lists, joined and thinned evenly. Under half of them are liars."""
    longest = sorted(versions, key=len, reverse=True)[: 2 * faulty + 1]
    knots = sorted({knot for version in longest for knot in version[:MAX_KNOTS]})
    places = np.linspace(0, len(knots) - 1, min(len(knots), MAX_KNOTS))
    return [knots[round(place)] for place in places]

"""Each feature's mean and scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsieve.common.data.disclosure import rests_on_few

# A value so many times the usual range outside it stands for something else, as 9999 may.
_FAR, _FEWEST_VALUES = 10, 20


def standardisation(
    x: NDArray[Any], used: Sequence[bool], *, shared: bool
) -> tuple[list[float], list[float]]:
    """Pixels share one scale. A table's or a vector's features have their own, if they are `used`.

    One that is `shared` with others gives no value away, and ignores far ones.
    """
    if x.ndim > 2:
        return [float(x.mean(dtype=np.float64))], [float(x.std(dtype=np.float64)) or 1.0]
    scaled = np.array(used or [True] * x.shape[1])
    mean, scale = np.zeros(x.shape[1]), np.ones(x.shape[1])
    is_flag = ((x == 0) | (x == 1)).all(axis=0)
    known = np.ma.masked_invalid(x[:, scaled].astype(np.float64))
    for index in np.flatnonzero(~is_flag[scaled]) if shared else ():
        known[far_values(known.data[:, index]), index] = np.ma.masked
    mean[scaled], scale[scaled] = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    # Standardising a rare flag would make it huge.
    scale[is_flag | (scale <= 1e-12 * np.abs(mean))] = 1
    for index in np.flatnonzero(scaled & ~is_flag) if shared else ():
        if rests_on_few(x[:, index]):  # it keeps only its order of magnitude
            largest = np.abs(np.nan_to_num(x[:, index].astype(np.float64))).max()
            mean[index], scale[index] = 0, 10 ** np.ceil(np.log10(largest or 1))
    return mean.tolist(), scale.tolist()


def far_values(numbers: NDArray[Any]) -> NDArray[np.bool_]:
    """Those that would flatten all the others. Each different value counts once."""
    distinct = np.unique(numbers[np.isfinite(numbers)])
    if len(distinct) < _FEWEST_VALUES:
        return np.zeros(len(numbers), dtype=bool)
    low, high = np.quantile(distinct, [0.05, 0.95], method="nearest")
    return np.asarray(np.abs(numbers - (low + high) / 2) > _FAR * (high - low))

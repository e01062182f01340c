"""The model for tables. docs/models.md explains it."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedsieve.common.data import Schema
from fedsieve.common.models.plain import dense_size
from fedsieve.common.scores import Floats

_HIDDEN, _DROPOUT = 128, 0.1
_MAX_PIECES, _USUAL_PIECES = 2048, 8
# Under one weight decay, a larger input is held back less. So little data gives a linear model.
_LINEAR_GAIN = 3
# Where a number has many common values, each may well have an effect of its own.
_DISCRETE_GAIN, _MANY_VALUES = 4, 12
# For an array, whose schema has none: those of standardised, bell-shaped values.
_USUAL_KNOTS = np.array([-2.2, -1.3, -0.75, -0.35, 0, 0.35, 0.75, 1.3, 2.2])


class Tabular(nn.Module):
    """A linear model, plus a curve for each number, plus a hidden layer for how they interact.

    A number is cut into pieces at its knots. A piece's ramp rises from 0 to 1 across it, and suits
    trends. Its peak falls again across the next piece, and suits effects of single values.
    """

    source: Tensor
    start: Tensor
    length: Tensor
    gain: Tensor
    peak_gain: Tensor
    has_next: Tensor
    at_mean: Tensor
    numbers: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        size, pieces = dense_size(schema), np.array(list(_pieces(schema))).reshape(-1, 6)
        source, start, length, gain, peak_gain, has_next = (
            torch.from_numpy(pieces).float().unbind(1)
        )
        fixed = {"source": source.long(), "start": start, "length": length, "gain": gain}
        fixed |= {
            "peak_gain": peak_gain,
            "has_next": has_next,
            "at_mean": (-start / length).clamp(0, 1),
        }
        for name, values in (
            fixed | {"numbers": torch.from_numpy(np.unique(pieces[:, 0])).long()}
        ).items():
            self.register_buffer(name, values.contiguous(), persistent=False)
        size += len(pieces) + len(self.numbers)
        self.hidden = nn.Sequential(nn.Linear(size, _HIDDEN), nn.ReLU(), nn.Dropout(_DROPOUT))
        self.head = nn.Linear(size + len(pieces) + _HIDDEN, schema.outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1).float()
        ramps = ((x.index_select(1, self.source) - self.start) / self.length).clamp(0, 1)
        peaks = (ramps - ramps.roll(-1, 1) * self.has_next) * self.peak_gain
        is_missing = x.index_select(1, self.numbers) == 0  # the schema gives it the very mean
        shared = [(ramps - self.at_mean) * self.gain, is_missing.to(x)]
        hidden = self.hidden(torch.cat([x, *shared], dim=1))
        outputs: Tensor = self.head(torch.cat([_LINEAR_GAIN * x, *shared, peaks, hidden], dim=1))
        return outputs


def _pieces(schema: Schema) -> Iterator[tuple[float, ...]]:
    """Each one's feature, start, length and two gains, and whether its feature has another."""
    found = list(_knots(schema))
    stride = math.ceil(sum(len(knots) - 1 for _, knots, _ in found) / _MAX_PIECES)
    for feature, every, is_discrete in found:
        count = len(knots := every[::stride]) - 1
        peak_gain = _DISCRETE_GAIN if is_discrete and count >= _MANY_VALUES else 1
        for index, (start, length) in enumerate(zip(knots, np.diff(knots), strict=False)):
            gain = min(1, math.sqrt(_USUAL_PIECES / count))  # more ramps must not mean more freedom
            yield feature, start, length, gain, peak_gain, index + 1 < count


def _knots(schema: Schema) -> Iterator[tuple[int, Floats, bool]]:
    """For each feature that has some, on its standardised scale."""
    if not schema.limit:
        return
    if not schema.columns and len(schema.shape) == 1:
        yield from ((feature, _USUAL_KNOTS, False) for feature in range(schema.shape[0]))
    feature = 0
    for column in schema.columns:
        knots = (np.array(column.knots) - schema.mean[feature]) / schema.scale[feature]
        if len(knots := np.unique(knots.clip(-schema.limit, schema.limit).round(4))) > 2:
            yield feature, knots, column.is_discrete
        feature += column.width

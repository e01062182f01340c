"""Models for the benchmarks."""

import math

from torch import nn

from fedsieve.common.data import Schema


def narrow_mlp(schema: Schema) -> nn.Module:
    """784-32-10 on Fashion-MNIST: small enough for hundreds of trials on two cores."""
    inputs, classes = math.prod(schema.shape), len(schema.classes)
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, classes))

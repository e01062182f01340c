"""The models with nothing in them but linear layers."""

import math

from torch import nn

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError


def linear(schema: Schema) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(dense_size(schema), schema.outputs))


def mlp(schema: Schema) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(dense_size(schema), 128), nn.ReLU(), nn.Linear(128, schema.outputs)
    )


def dense_size(schema: Schema) -> int:
    if schema.id_buckets:
        raise InputError("id columns need the model factors, or one of your own")
    return math.prod(schema.shape)

"""The model for ids, such as a recommender's items."""

import torch
from torch import Tensor, nn

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError

_FACTORS, _FACTOR_BUCKETS = 8, 2**13
# Pairs overfit sooner than biases do. Under one weight decay, a lower weight holds them back more.
_PAIR_WEIGHT = 0.1


class Factors(nn.Module):
    """A factorisation machine: a bias for each id, a term for each pair, and a linear rest."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        if not schema.id_buckets:
            raise InputError("the model factors needs id columns: name them in [columns]")
        self.ids = len(schema.id_buckets)
        self.biases = nn.ModuleList(nn.Embedding(n, schema.outputs) for n in schema.id_buckets)
        # Ids share factors more readily than biases, which keeps the model small.
        width = _FACTORS * schema.outputs
        self.factors = nn.ModuleList(nn.Embedding(_FACTOR_BUCKETS, width) for _ in self.biases)
        self.rest = nn.Linear(max(1, schema.shape[0] - self.ids), schema.outputs)
        for bias, factor in zip(self.biases.parameters(), self.factors.parameters(), strict=True):
            nn.init.zeros_(bias)
            nn.init.normal_(factor, std=0.05)
        nn.init.zeros_(self.rest.weight)

    def unseen_ids(self, x: Tensor) -> Tensor:
        """How many of each sample's ids were never trained on: their biases are still zero."""
        ids = x[:, -self.ids :].long().T
        biases = torch.stack([of(i) for of, i in zip(self.biases, ids, strict=True)])
        return (biases == 0).all(dim=2).sum(dim=0)

    def forward(self, x: Tensor) -> Tensor:
        return self.with_factors(x)[0]

    def with_factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the sum of each sample's ids' factors."""
        ids, rest = x[:, -self.ids :].long().T, x[:, : -self.ids]
        factors = torch.stack(
            [of(i % _FACTOR_BUCKETS) for of, i in zip(self.factors, ids, strict=True)]
        )
        pairs = (factors.sum(dim=0).square() - factors.square().sum(dim=0)) / 2
        total: Tensor = self.rest(rest if rest.shape[1] else torch.zeros_like(x[:, :1]))
        total = total + _PAIR_WEIGHT * torch.unflatten(pairs, 1, (-1, _FACTORS)).sum(dim=2)
        biases = (of(i) for of, i in zip(self.biases, ids, strict=True))
        return sum(biases, total), factors.sum(dim=0)

"""A distance: rule.name = "rank" and rule.distance = "examples.extensions.distance:manhattan" """

from torch import Tensor


def manhattan(gradient: Tensor, mean: Tensor) -> Tensor:
    return (gradient - mean).abs().sum()

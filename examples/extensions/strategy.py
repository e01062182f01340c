"""A subclass of the Strategy: strategy = "examples.extensions.strategy:SignsOnly" """

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fedsieve.server import Selection, TrustedGradient


class SignsOnly(TrustedGradient):
    """Steps by the sign of the second mean."""

    def select(self, names: Sequence[str], gradients: Tensor) -> Selection:
        selection = super().select(names, gradients)
        return replace(selection, mean=0.01 * selection.mean.sign())

"""Inner products of gradients: one pass over the data, and all that `Sieve` needs of it."""

import numpy as np
import torch
from torch import Tensor

from fedsieve.common.scores import Floats

_BLOCK_VALUES = 2**20
# float32 products carry about five good digits, so closer rows than this need float64.
_MIN_RELATIVE_SPREAD = 1e-2
_MIN_SQUARED_NORM = 1e-25


def gram_matrix(gradients: Tensor, anchors: Tensor) -> Floats:
    """`anchors`, (k, d), come last. A row that is not finite has no finite diagonal."""
    if gradients.dtype == torch.float32:
        gram = _products(gradients, anchors, torch.float32)
        if np.isfinite(gram).all() and _is_precise(gram[: len(gradients), : len(gradients)]):
            return gram
    return _products(gradients, anchors, torch.float64)


def _products(gradients: Tensor, anchors: Tensor, dtype: torch.dtype) -> Floats:
    """Block by block, so that a conversion never copies the whole input."""
    count, size = gradients.shape
    gram = gradients.new_zeros((count + len(anchors),) * 2, dtype=torch.float64)
    width = max(1, _BLOCK_VALUES // count)
    for start in range(0, size, width):
        block = gradients[:, start : start + width].detach().to(dtype)
        gram[:count, :count] += block @ block.T
        if len(anchors):
            part = anchors[:, start : start + width].detach().to(block)
            gram[:count, count:] += block @ part.T
            gram[count:, count:] += part @ part.T
    gram[count:, :count] = gram[:count, count:].T
    return gram.cpu().numpy()


def _is_precise(gram: Floats) -> bool:
    """False after an underflow, or if a common offset has cancelled the differences."""
    squares = gram.diagonal()
    if np.median(squares) < _MIN_SQUARED_NORM:
        return False
    sums = squares[:, None] + squares
    apart = sums - 2 * gram > _MIN_RELATIVE_SPREAD * sums
    return bool(np.median(apart.sum(axis=1)) >= len(gram) / 2)

"""Inner products of gradients: all that `Sieve` needs to judge them."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fedsieve.common.scores import Floats

_BLOCK_VALUES = 2**21
_FEW_ROWS, _STRIP, _BAND = 24, 2**11, 48
# float32 products carry about five good digits, so closer rows than this need float64.
_MIN_RELATIVE_SPREAD = 1e-2
_MIN_SQUARED_NORM = 1e-25


def gram_matrix(gradients: Tensor, anchors: Iterable[Tensor]) -> Floats:
    """`anchors`, in groups of (k, d), come last. Between groups, the products are left at zero.

    A row that is not finite has no finite diagonal.
    """
    dtype = torch.float32 if gradients.dtype == torch.float32 else torch.float64
    gram = _products(gradients, gradients, dtype)
    if dtype == torch.float32 and not (np.isfinite(gram).all() and _is_precise(gram)):
        gram = _products(gradients, gradients, dtype := torch.float64)
    for group in anchors:
        across, within = _products(gradients, group, dtype), _products(group, group, dtype)
        if not np.isfinite(within).all():
            across, within = (_products(rows, group, torch.float64) for rows in (gradients, group))
        earlier, gram = len(gram), np.pad(gram, (0, len(group)))
        gram[: len(across), earlier:], gram[earlier:, : len(across)] = across, across.T
        gram[earlier:, earlier:] = within
    return gram


def _products(rows: Tensor, others: Tensor, dtype: torch.dtype) -> Floats:
    """Block by block, so that a conversion never copies the whole input."""
    total = rows.new_zeros((len(rows), len(others)), dtype=torch.float64)
    size, values = rows.shape[1], _BLOCK_VALUES * (1 if rows.is_cpu else 64)
    width = _STRIP * max(1, values // len(rows) // _STRIP)
    for start, end in pairwise(sorted({*range(0, size, width), size - size % _STRIP, size})):
        block = rows[:, start:end].detach().to(dtype)
        other = block if others is rows else others[:, start:end].detach().to(block)
        if len(rows) <= _FEW_ROWS and not block.shape[1] % _STRIP:
            # BLAS is slow at one long, thin product, and quick at many short ones.
            left, right = (part.reshape(len(part), -1, _STRIP) for part in (block, other))
            total += (left.transpose(0, 1) @ right.permute(1, 2, 0)).sum(dim=0)
        elif others is rows:  # half of it is enough
            for top in range(0, len(rows), _BAND):
                total[top : top + _BAND, top:] += block[top : top + _BAND] @ block[top:].T
        else:
            total += block @ other.T
    if others is rows:
        total = total.triu() + total.triu(1).T
    return total.cpu().numpy()


def _is_precise(gram: Floats) -> bool:
    """False after an underflow, or if a common offset has cancelled the differences."""
    squares = gram.diagonal()
    if np.median(squares) < _MIN_SQUARED_NORM:
        return False
    sums = squares[:, None] + squares
    apart = sums - 2 * gram > _MIN_RELATIVE_SPREAD * sums
    return bool(np.median(apart.sum(axis=1)) >= len(gram) / 2)

"""The default rule. docs/selection.md explains each step."""

import warnings
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from fedsieve.common.scores import Floats
from fedsieve.common.settings import default_max_faulty
from fedsieve.server.rules.clipping import deviations_of, norm_limit, shrinking, size_weights
from fedsieve.server.rules.constants import SieveConstants
from fedsieve.server.rules.gram import gram_matrix
from fedsieve.server.rules.over_rounds import COLUMNS, Memory, weigh
from fedsieve.server.rules.selection import History, Judgement, Rule, Selection, check_input
from fedsieve.server.rules.single_round import best_subset

_pools = cache(ThreadpoolController)


@dataclass(frozen=True)
class Sieve(Rule):
    """Bounds every gradient's norm, then leaves out up to `max_faulty` of them.

    With a history, which the Strategy supplies, it leaves out only those against whom evidence has
    built up. A single round gives no such evidence, so without a history it leaves out exactly
    `max_faulty`: it trusts the subset whose mean lies closest to the anchor, or else removes the
    farthest gradient and takes the mean again.

    Args:
        max_faulty: f. By default max(1, n // 5), or 0 under three gradients.
        constants: The numbers that turn evidence into trust.

    >>> gradients = torch.tensor([[1.0, 0], [1, 0], [1, 0], [-50, 9]])
    >>> Sieve(max_faulty=1)(gradients).reasons
    {3: 'outlier'}
    """

    max_faulty: int | None = None
    _: KW_ONLY
    constants: SieveConstants = SieveConstants()  # noqa: RUF009  (it is frozen)
    history_columns = COLUMNS
    uses_classes = uses_sizes = True

    def __post_init__(self) -> None:
        if self.max_faulty is not None and self.max_faulty < 0:
            raise ValueError(f"max_faulty cannot be negative, got {self.max_faulty}")

    def tolerated(self, clients: int) -> int:
        return default_max_faulty(clients) if self.max_faulty is None else self.max_faulty

    def for_round(self, valid: int, asked: int, clients: int) -> Self:
        return replace(self, max_faulty=min(self.tolerated(clients), (valid - 1) // 2))

    def __call__(
        self,
        gradients: Tensor,
        *,
        anchor: Tensor | None = None,
        history: History | None = None,
        classes: Tensor | Iterable[Tensor] | None = None,
        sizes: Floats | None = None,
    ) -> Selection:
        """With a history, the anchor is used class by class: `classes` is (k, d), or in parts."""
        check_input(gradients, anchor)
        if history and anchor is not None:
            raise ValueError(
                "with a history, Sieve takes the anchor as `classes`: a gradient for each class"
            )
        if not history and classes is not None:
            raise ValueError("`classes` needs a history: in a single round, pass `anchor`")
        if classes is None:
            classes = () if anchor is None else anchor[None]
        gram = gram_matrix(gradients, [classes] if isinstance(classes, Tensor) else classes)
        return self.judge(gram, len(gradients), history, sizes).applied_to(gradients)

    def judge(
        self, gram: Floats, count: int, history: History | None = None, sizes: Floats | None = None
    ) -> Judgement:
        """From inner products alone: those of `count` gradients, followed by the anchor's."""
        usable = gram.diagonal() < 1e300  # excludes NaN, and leaves room for sums
        if not usable[count:].all():
            raise ValueError("the anchor is not finite")
        rows = np.flatnonzero(usable[:count])
        gram, products = gram[np.ix_(usable, usable)], gram[np.ix_(rows, rows)]
        # A row that is not finite is one of the faulty.
        faulty = max(0, self._faulty_among(count) - (count - len(rows)))

        trust, scales, deviations = np.zeros(count), np.zeros(count), np.full(count, np.inf)
        if not len(rows):
            return Judgement(trust, deviations, history=history)
        norms, reasons = np.sqrt(products.diagonal()), None
        limit = max(norm_limit(norms, faulty), self.constants.chance_norm)
        if history is None:
            scales[rows] = shrinking(norms, limit)
            trust[rows] = best_subset(gram, scales[rows], faulty)
        else:
            class_leads = 0.0 if history.shared is None else history.shared.numpy()
            before = Memory.of(history.clients[rows], class_leads)
            # The matrices are small, and NumPy's threads would fight torch's for the cores.
            with _pools().limit(limits=1, user_api="blas"):
                weighing = weigh(gram, limit, faulty, before, self.constants)
            history = History(history.clients.copy(), torch.tensor(weighing.memory.class_leads))
            history.clients[rows] = weighing.memory.rows()
            trust[rows], scales[rows] = weighing.trust, weighing.scales
            reasons = dict(zip(rows.tolist(), weighing.reasons, strict=True))
        deviations[rows] = deviations_of(products, scales[rows], trust[rows])
        if sizes is not None:
            clipped, alike = norms * scales[rows], self.constants.alike_sizes
            scales[rows] *= size_weights(sizes[rows], clipped, trust[rows], faulty, alike)
        return Judgement(trust, deviations, scales, reasons, history)

    def _faulty_among(self, count: int) -> int:
        if self.max_faulty is None:
            if count < 3:
                warnings.warn("under three gradients, none can be outvoted", stacklevel=4)
            return default_max_faulty(count)
        if count <= 2 * self.max_faulty:
            raise ValueError(
                f"max_faulty = {self.max_faulty} needs a quorum of {2 * self.max_faulty + 1} "
                f"gradients, got {count}"
            )
        return self.max_faulty

"""What fedsieve's Strategies share."""

from typing import Any

import numpy as np
from flwr.serverapp.strategy import Result, Strategy
from numpy.typing import NDArray

from fedsieve.common.errors import RunError
from fedsieve.server.strategy.judge import RoundReport


class ReportingStrategy(Strategy):
    report: RoundReport | None = None
    """What became of each client in the latest round."""

    def start(self, *arguments: Any, **options: Any) -> Result:
        """As Flower's, but it raises `RunError` in place of giving a result with no weights."""
        result = super().start(*arguments, **options)
        if not result.arrays and self.report:
            raise RunError(f"no round took a step. In the last, {self.report.unchanged}")
        return result


def buffer_median(rows: list[NDArray[Any]], current: NDArray[Any]) -> NDArray[Any]:
    """A trusted update may come with false buffers, so take their median, which keeps integers.

    Of two middle values, the one nearer the current value wins: one liar in two cannot move it far.
    """
    ordered = np.sort(rows, axis=0)
    low, high = ordered[(len(rows) - 1) // 2], ordered[len(rows) // 2]
    current = current.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(abs(low - current) <= abs(high - current), low, high))

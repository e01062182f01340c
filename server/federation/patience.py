"""How long a round waits for its slowest clients."""

from collections import defaultdict
from collections.abc import Iterable

_EARNED_PER_SECOND = 2
_EARNED_PER_ROUND = 0.005


class Patience:
    """Gives each client an allowance of time that it may keep all others waiting.

    It starts at one deadline, so an honest client's hiccup costs it nothing. Each round adds twice
    the time that the others took. A client that is always late, even just inside the deadline,
    thus delays a run by one deadline, and after that in proportion to the honest clients' time.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._allowance: defaultdict[int, float] = defaultdict(lambda: deadline)

    def earn(self, nodes: Iterable[int], seconds: float) -> None:
        for node in nodes:
            earned = _EARNED_PER_SECOND * seconds + _EARNED_PER_ROUND
            self._allowance[node] = min(self._deadline, self._allowance[node] + earned)

    def spend(self, nodes: Iterable[int], seconds: float) -> None:
        for node in nodes:
            self._allowance[node] = max(0, self._allowance[node] - seconds)

    def longest(self, nodes: Iterable[int]) -> float:
        return max((self._allowance[node] for node in nodes), default=0)

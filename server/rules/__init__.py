"""Selection rules: pure callables from an (n, d) tensor of gradients to a `Selection`."""

from fedsieve.server.rules.baselines import Baseline
from fedsieve.server.rules.constants import SieveConstants
from fedsieve.server.rules.plain import Rank, Threshold
from fedsieve.server.rules.selection import History, Rule, Selection
from fedsieve.server.rules.sieve import Sieve

__all__ = [
    "Baseline",
    "History",
    "Rank",
    "Rule",
    "Selection",
    "Sieve",
    "SieveConstants",
    "Threshold",
]

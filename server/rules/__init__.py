"""Selection rules: pure callables from an (n, d) tensor of gradients to a `Selection`."""

from fedsieve.server.rules.plain import Rank, Threshold
from fedsieve.server.rules.selection import Rule, Selection
from fedsieve.server.rules.sieve import Sieve

__all__ = ["Rank", "Rule", "Selection", "Sieve", "Threshold"]

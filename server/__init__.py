"""The server: the Strategy and its rules, the audit, and the loop that joins them."""

from fedsieve.server.app import server_app
from fedsieve.server.federation.opening import open_run
from fedsieve.server.federation.own_app import OwnApp
from fedsieve.server.grids import GrpcGrid, MemoryGrid
from fedsieve.server.rules import (
    Baseline,
    History,
    Rank,
    Rule,
    Selection,
    Sieve,
    SieveConstants,
    Threshold,
)
from fedsieve.server.strategy.sieved import Sieved
from fedsieve.server.strategy.trusted_gradient import TrustedGradient

__all__ = [
    "Baseline",
    "GrpcGrid",
    "History",
    "MemoryGrid",
    "OwnApp",
    "Rank",
    "Rule",
    "Selection",
    "Sieve",
    "SieveConstants",
    "Sieved",
    "Threshold",
    "TrustedGradient",
    "open_run",
    "server_app",
]

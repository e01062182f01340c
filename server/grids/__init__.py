"""Flower Grids: gRPC for client processes, and one in memory for sweeps and tests."""

from fedsieve.server.grids.grpc import GrpcGrid
from fedsieve.server.grids.memory import MemoryGrid

__all__ = ["GrpcGrid", "MemoryGrid"]

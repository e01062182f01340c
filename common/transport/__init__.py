"""Flower messages over a gRPC stream."""

"""Tools for experiments: attacks, partitions and sweeps."""

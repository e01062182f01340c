"""Random streams that depend only on their name, so that a resumed run repeats them."""

import hashlib

import numpy as np


def derive_seed(*key: int | str) -> int:
    """A 63-bit number that is the same for the same key, on any machine."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))

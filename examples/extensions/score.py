"""A membership score: audit.score = "examples.extensions.score:low_loss" """

from fedsieve.common.scores import Floats, Mask


def low_loss(losses: Floats, references: Floats, use: Mask | bool = True) -> Floats:
    """Higher means more like a member. `losses` is (draws, m), and `references` (k, m)."""
    return -losses.mean(axis=0)

"""What the server and the clients share. Importing this package does not import torch."""

from fedsieve.common.scores import posterior

__all__ = ["posterior"]

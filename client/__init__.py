"""The client: its ClientApp, its membership ledger and its connection."""

from fedsieve.client.app import client_app
from fedsieve.client.connection import connect
from fedsieve.client.training import reply_with_gradient

__all__ = ["client_app", "connect", "reply_with_gradient"]

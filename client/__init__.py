"""The client: its ClientApp, its membership ledger and its connection."""

from fedsieve.client.app import add_audit, client_app
from fedsieve.client.connection import connect
from fedsieve.client.training import reply_with_gradient

__all__ = ["add_audit", "client_app", "connect", "reply_with_gradient"]

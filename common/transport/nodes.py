"""What Flower's own runtime does for a node: give it an id, and turn exceptions into replies."""

import logging

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedsieve.common.seeds import derive_seed

log = logging.getLogger(__name__)


def node_id(name: str) -> int:
    """The same at every connection, so that replies are always taken in the same order."""
    return derive_seed("node", name)


def answer(app: ClientApp, message: Message, context: Context) -> Message:
    try:
        return app(message, context)
    except Exception as error:
        return failure(message, error)


def failure(message: Message, error: Exception) -> Message:
    """An exception's text could quote a sample, so it stays here and only its type is sent."""
    log.error("Could not answer a %s message", message.metadata.message_type, exc_info=error)
    reason = f"{type(error).__name__} (the client's log has the details)"
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)

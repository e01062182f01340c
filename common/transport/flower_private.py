"""The only uses of Flower's private state. They are why pyproject.toml bounds its version."""

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.task_identity import TaskIdentity


def act_as_server(run_id: int) -> None:
    """Flower refuses to build a `Message` until its runtime has said who is sending."""
    TaskIdentity.run_id = run_id
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    TaskIdentity.task_id = 1


def set_message_id(message: Message, message_id: str) -> None:
    """A Grid must assign ids, but `Metadata.message_id` has no setter."""
    message.metadata.__dict__["_message_id"] = message_id

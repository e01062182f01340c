"""Matches replies with the messages that asked for them, across threads."""

import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.common.constant import ErrorCode


@dataclass
class _Slot:
    asked: Metadata
    expires: float
    reply: Message | None = None


class Mailbox:
    """Holds one reply per message. A reply's sender and round come from here, not from the wire."""

    def __init__(self) -> None:
        self._slots: dict[str, _Slot] = {}
        self._changed = threading.Condition()
        self._next_sweep = 0.0

    def expect(self, message: Message) -> None:
        now, asked = time.monotonic(), message.metadata
        with self._changed:
            if now > self._next_sweep:
                # Twice the lifetime, so that a timely reply can still be collected a little late.
                self._slots = {
                    key: slot
                    for key, slot in self._slots.items()
                    if now < slot.expires + slot.asked.ttl
                }
                self._next_sweep = now + 1
            self._slots[asked.message_id] = _Slot(asked, now + asked.ttl)

    def forget(self, message_ids: Iterable[str]) -> None:
        with self._changed:
            for key in message_ids:
                self._slots.pop(key, None)

    def deliver(self, message_id: str, body: RecordDict | Error) -> None:
        with self._changed:
            if slot := self._slots.get(message_id):
                slot.reply = _reply(slot.asked, body)
                self._changed.notify_all()

    def fail(self, message_id: str, reason: str) -> None:
        self.deliver(message_id, Error(ErrorCode.NODE_UNAVAILABLE, reason))

    def collect(self, message_ids: Iterable[str]) -> list[Message]:
        with self._changed:
            slots = (self._slots.get(key) for key in message_ids)
            replies = [slot.reply for slot in slots if slot and slot.reply]
            self.forget(reply.metadata.reply_to_message_id for reply in replies)
            return replies

    def wait(self, message_ids: Collection[str], timeout: float) -> None:
        def has_reply() -> bool:
            return any(key in self._slots and self._slots[key].reply for key in message_ids)

        with self._changed:
            self._changed.wait_for(has_reply, timeout)


def _reply(asked: Metadata, body: RecordDict | Error) -> Message:
    metadata = Metadata(
        run_id=asked.run_id,
        message_id=f"re-{asked.message_id}",
        src_node_id=asked.dst_node_id,
        dst_node_id=asked.src_node_id,
        reply_to_message_id=asked.message_id,
        group_id=asked.group_id,
        created_at=time.time(),
        ttl=asked.ttl,
        message_type=asked.message_type,
    )
    reply: Message = Message(body, metadata=metadata)  # type: ignore[call-overload]
    return reply

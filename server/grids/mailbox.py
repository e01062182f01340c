"""Matches replies with the messages that asked for them, across threads."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.constant import SYSTEM_MESSAGE_TYPE

# Or a client that is always late would leave a reply in memory for every round.
_MAX_ABANDONED = 4


@dataclass
class _Slot:
    asked: Metadata
    expires: float
    reply: Message | None = None


class Mailbox:
    """Holds one reply for each message, until it is collected or the message's TTL has passed."""

    def __init__(self, run_id: int) -> None:
        self._run_id = run_id
        self._slots: dict[str, _Slot] = {}
        self._abandoned: defaultdict[int, deque[str]] = defaultdict(deque)
        self._changed = threading.Condition()
        self._next_sweep = 0.0

    def expect(self, asked: Metadata, lifetime: float) -> None:
        now = time.monotonic()
        with self._changed:
            if now > self._next_sweep:
                self._slots = {key: s for key, s in self._slots.items() if now < s.expires}
                self._next_sweep = now + 1
            self._slots[asked.message_id] = _Slot(asked, now + lifetime)

    def is_open(self, message_id: str) -> bool:
        """Whether a reply to it could still be collected."""
        slot = self._slots.get(message_id)
        return slot is not None and time.monotonic() < slot.expires

    def abandon(self, message_ids: Iterable[str]) -> None:
        """Nobody waits for these any more. Only each node's latest few can still be collected."""
        with self._changed:
            for slot in filter(None, map(self._slots.get, message_ids)):
                keys = self._abandoned[slot.asked.dst_node_id]
                keys.append(slot.asked.message_id)
                if len(keys) > _MAX_ABANDONED:
                    self._slots.pop(keys.popleft(), None)

    def deliver(self, message_id: str, reply: Message | RecordDict | Error) -> None:
        """Given only a body, the sender and the round are taken from the message that asked."""
        with self._changed:
            if slot := self._slots.get(message_id):
                if not isinstance(reply, Message):
                    reply = _reply(slot.asked, reply, sender=slot.asked.dst_node_id)
                slot.reply = reply
                self._changed.notify_all()

    def fail(self, message_id: str, reason: str) -> None:
        if slot := self._slots.get(message_id):
            error = Error(ErrorCode.NODE_UNAVAILABLE, reason)
            self.deliver(message_id, _reply(slot.asked, error, sender=SUPERLINK_NODE_ID))

    def collect(self, message_ids: Iterable[str]) -> list[Message]:
        """As on a SuperLink, a message that has expired or is not known gets an error."""
        replies = []
        with self._changed:
            for key in dict.fromkeys(message_ids):
                reply = self._slots[key].reply if self.is_open(key) else self._unavailable(key)
                if reply:
                    self._slots.pop(key, None)
                    replies.append(reply)
        return replies

    def wait(self, message_ids: Collection[str], timeout: float) -> None:
        """Until `collect` has something to give, or for at most `timeout` seconds."""
        with self._changed:
            slots = [slot for key in message_ids if (slot := self._slots.get(key))]
            if len(slots) == len(message_ids):
                now = time.monotonic()
                timeout = min([timeout, *(slot.expires - now for slot in slots)])
                self._changed.wait_for(lambda: any(slot.reply for slot in slots), timeout)

    def _unavailable(self, key: str) -> Message:
        server = SUPERLINK_NODE_ID
        asked = Metadata(self._run_id, key, server, server, "", "", 0, 0, SYSTEM_MESSAGE_TYPE)
        error = Error(ErrorCode.MESSAGE_UNAVAILABLE, "the message has expired, or is not known")
        return _reply(asked, error, sender=server)


def _reply(asked: Metadata, body: RecordDict | Error, *, sender: int) -> Message:
    now = time.time()
    metadata = Metadata(
        run_id=asked.run_id,
        message_id=f"re-{asked.message_id}",
        src_node_id=sender,
        dst_node_id=asked.src_node_id,
        reply_to_message_id=asked.message_id,
        group_id=asked.group_id,
        created_at=now,
        ttl=max(0, asked.created_at + asked.ttl - now),
        message_type=asked.message_type,
    )
    reply: Message = Message(body, metadata=metadata)  # type: ignore[call-overload]
    return reply

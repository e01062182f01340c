"""Puts one question to every client, and waits for the answers, but not for ever."""

import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsieve.common.errors import printable
from fedsieve.common.protocol.messages import NOT_READY
from fedsieve.server.grids.base import is_absence, wait_for_replies

log = logging.getLogger(__name__)

T = TypeVar("T")

SLOW_DEADLINES = 10
"""Reading or scoring a client's data may take far longer than a round."""
_RETRY_PAUSE, _REMINDER = 1.0, 30.0


def ask_all(
    grid: Grid,
    present: Callable[[], dict[int, str]],
    kind: str,
    content_for: Callable[[str], RecordDict],
    read: Callable[[Message], T],
    *,
    faulty: int,
    deadline: float,
    fewest: Callable[[], int] = lambda: 0,
) -> dict[str, T]:
    """Ask whoever is `present`, until they have all answered and are no fewer than `fewest`.

    Once all but `faulty` have, the rest get one more `deadline`. `read` raises ValueError for an
    answer that cannot be used. One who leaves and returns is asked again.
    """
    answers: dict[str, T] = {}
    settled: set[str] = set()
    pending: dict[str, str] = {}
    not_before: dict[str, float] = {}
    give_up_at, remind_at = math.inf, time.monotonic() + _REMINDER
    while True:
        now, names = time.monotonic(), present()
        owing = {node: name for node, name in names.items() if name not in settled}
        if len(settled) >= fewest():
            wait = deadline * (1 if len(owing) <= faulty else SLOW_DEADLINES)
            give_up_at = min(give_up_at, now + wait)
            if not owing or now > give_up_at:
                return dict(sorted(answers.items()))
        elif now > remind_at:
            log.warning("Waiting for clients: %d answered, %d needed", len(settled), fewest())
            remind_at = now + _REMINDER
        for node, name in owing.items():
            if name not in pending.values() and now >= not_before.get(name, 0):
                message = Message(content_for(name), node, kind, ttl=SLOW_DEADLINES * deadline)
                pending |= {key: name for key in grid.push_messages([message]) if key}
        wait_for_replies(grid, pending, 0.05)
        for reply in grid.pull_messages(list(pending)) if pending else ():
            name = pending.pop(reply.metadata.reply_to_message_id)
            not_before[name] = time.monotonic() + _RETRY_PAUSE
            if is_absence(reply) and reply.error.code != NOT_READY:
                continue
            settled.add(name)
            try:
                if reply.has_error():
                    raise ValueError(reply.error.reason)
                answers[name] = read(reply)
            except ValueError as error:
                log.warning("%s gave no answer to %s: %s", name, kind, printable(str(error)))

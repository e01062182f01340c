"""A view of any Flower Grid that shows only the clients who are ready to train."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from pydantic import BaseModel

from fedsieve.common.errors import InputError, RunError, printable
from fedsieve.common.protocol.messages import (
    JOIN,
    LACKS_FROZEN,
    MISMATCH,
    REVISE,
    note_of,
    pack,
)
from fedsieve.common.protocol.notes import ClientCounts
from fedsieve.common.storage.files import Arrays, Note
from fedsieve.server.federation.asking import SLOW_DEADLINES, ask_all
from fedsieve.server.federation.patience import Patience
from fedsieve.server.grids.base import EXPIRED, NamedGrid, is_absence, wait_for_replies
from fedsieve.server.grids.names import NodeNames
from fedsieve.server.run.records import Progress

log = logging.getLogger(__name__)

ArraysFor = Callable[[str], Arrays]

_REJOIN_PAUSE = 1.0
_REFUSAL_PAUSE = 5.0
_REMINDER = 30.0
# TLS refuses such a client before the server hears of it.
_WHY_ABSENT = (
    "If a client is running but does not connect, its certificate may be missing, expired or "
    "another CA's, or the server's may not name the host that it uses. Its own log says which."
)


@dataclass
class _Request:
    node: int
    name: str
    kind: str
    expires: float


class Roster(NamedGrid):
    """Enrols each client in the background: it joins, then applies each revision that it lacks.

    A client that leaves must enrol again, and one that owes a reply is sent nothing more.
    `offer(lacks)` gives what it must agree to, with the frozen weights that it says it lacks.
    `revision_for(number, name)` gives a revision's content. Clients' counts go to `progress`.
    """

    def __init__(
        self,
        grid: Grid,
        offer: Callable[[str], RecordDict],
        revision_for: Callable[[int, str], RecordDict],
        progress: Progress,
        *,
        faulty: int,
        deadline: float,
        needs_everyone: bool = False,
    ) -> None:
        self._revisions = 0
        self._progress = progress
        self._needs_everyone = needs_everyone
        self._grid = grid
        self._names = NodeNames()
        self._offer = offer
        self._revision_for = revision_for
        self._faulty = faulty
        self._deadline = deadline
        self._patience = Patience(deadline)
        self._connected: dict[int, str] = {}
        self._applied: dict[int, int] = {}
        self._requests: dict[str, _Request] = {}
        self._not_before: dict[int, float] = {}
        self._refused: set[int] = set()
        self._lacks: dict[int, str] = {}
        self._known: set[str] = set()
        self._resting: set[str] = set()

    def names(self) -> dict[int, str]:
        ready, busy = self._up_to_date(), {request.node for request in self._requests.values()}
        return {n: name for n, name in ready.items() if n not in busy and name not in self._resting}

    def enrolled(self) -> Iterable[str]:
        return self._progress.counts.keys() - self._resting

    def sizes(self) -> dict[str, int]:
        return self._progress.sizes()

    def restrict(self, resting: Iterable[str], faulty: int) -> None:
        """From now on, these clients take no part in training, and f is this."""
        self._resting, self._faulty = set(resting), faulty

    def require(self, *, revisions: int) -> None:
        """From now on, a client is ready only once it has applied so many."""
        self._revisions = revisions

    def gather(self, *, wait: float = 0, expected: int = 0, known: Iterable[str] = ()) -> list[str]:
        """Wait without limit for a quorum, and give the names of those who are ready.

        For `wait` seconds, also wait for all who are enrolling, and for `expected` clients.
        """
        self._known.update(known)
        quorum, start = 2 * self._faulty + 1, time.monotonic()
        said, remind_at = "", start + 5
        while True:
            ready, now = sorted(self.names().values()), time.monotonic()
            coming = {name for n, name in self._connected.items() if n not in self._refused}
            wanted = max(expected, len(coming - self._resting))
            needed = max(quorum, wanted if now - start < wait else 0)
            if len(ready) >= needed:
                return ready
            absent = (
                ", ".join(sorted(self._known.difference(ready, self._resting))) or "clients to join"
            )
            news = f"Waiting for {absent}: {len(ready)} ready, {needed} needed"
            if now > remind_at or (said and news != said):
                log.warning("%s", news)
                if len(self._connected) < needed:
                    log.warning(_WHY_ABSENT)
                said, remind_at = news, now + _REMINDER
            self.wait(self._requests, 0.05)

    def ask(
        self, kind: str, note: BaseModel, arrays: ArraysFor, answer: type[Note]
    ) -> dict[str, Note]:
        """Put a question to all who are up to date, whether or not they are training."""
        self.gather(wait=self._deadline)
        return ask_all(
            self._grid,
            self._up_to_date,
            kind,
            lambda name: pack(note, arrays(name)),
            lambda reply: note_of(reply, answer),
            faulty=self._faulty,
            deadline=self._deadline,
            fewest=lambda: 2 * self._faulty + 1,
        )

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        ids = list(self._grid.push_messages(messages))
        for message, key in zip(messages, ids, strict=False):
            if key:  # a SuperLink gives None if the node has just left
                asked = message.metadata
                node, expires = asked.dst_node_id, time.monotonic() + asked.ttl
                name = self._connected.get(node, str(node))
                self._requests[key] = _Request(node, name, asked.message_type, expires)
        return [key for key in ids if key]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        ids = list(message_ids)
        replies = list(self._grid.pull_messages(ids)) if ids else []
        for reply in replies:
            request = self._requests.pop(reply.metadata.reply_to_message_id, None)
            if request and is_absence(reply):
                if reply.error.code not in EXPIRED:  # one that is only slow need not join again
                    self._applied.pop(request.node, None)
            elif request and request.kind in (JOIN, REVISE):
                self._note_counts(request, reply)
        return replies

    def wait(self, message_ids: Collection[str], timeout: float) -> None:
        wait_for_replies(self._grid, message_ids, timeout)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Once all but f have answered, and a quorum, wait for the rest only as patience allows.

        With a `timeout`, wait for all until then.
        """
        start = time.monotonic()
        deadline = start + (timeout or self._deadline)
        awaited = {key: self._requests[key].node for key in self.push_messages(messages)}
        asked, replies, answers = list(awaited.values()), [], 0
        enough_at: float | None = None
        while awaited:
            arrived, now = self.pull_messages(awaited), time.monotonic()
            if enough_at is not None:
                self._patience.spend(awaited.values(), now - enough_at)
                enough_at = now
            for reply in arrived:
                awaited.pop(reply.metadata.reply_to_message_id, None)
                replies.append(reply)
                answers += not is_absence(reply)
            if enough_at is None and answers > 2 * self._faulty and len(awaited) <= self._faulty:
                enough_at = now
                self._patience.earn(asked, now - start)
            is_patient = timeout or enough_at is None
            allowed = math.inf if is_patient else self._patience.longest(awaited.values())
            left = min(deadline - now, allowed)
            if left <= 0:
                break
            self.wait(awaited, min(left, 1))
        return replies

    def _up_to_date(self) -> dict[int, str]:
        self._refresh()
        applied, wanted = self._applied, self._revisions
        return {n: name for n, name in self._connected.items() if applied.get(n, -1) >= wanted}

    def _refresh(self) -> None:
        before, self._connected = self._connected, self._names.of(self._grid)
        for node in before.keys() - self._connected.keys():
            log.warning("%s left", before[node])
        self.pull_messages(self._requests)  # a late gradient is stale, and is dropped here
        self._applied = {n: count for n, count in self._applied.items() if n in self._connected}
        now = time.monotonic()
        self._requests = {key: r for key, r in self._requests.items() if now < r.expires}
        busy = {request.node for request in self._requests.values()}
        for node, name in self._connected.items():
            applied = self._applied.get(node)
            if node in busy:
                continue
            if applied is None and now >= self._not_before.get(node, 0):
                self._not_before[node] = now + _REJOIN_PAUSE
                self._ask(node, JOIN, self._offer(self._lacks.get(node, "")))
            elif applied is not None and applied < self._revisions:
                self._ask(node, REVISE, self._revision_for(applied, name))

    def _ask(self, node: int, kind: str, content: RecordDict) -> None:
        ttl = SLOW_DEADLINES * self._deadline
        self.push_messages([Message(content, node, kind, ttl=ttl)])

    def _note_counts(self, request: _Request, reply: Message) -> None:
        node, name = request.node, request.name
        if reply.has_error() and reply.error.code == LACKS_FROZEN and node not in self._lacks:
            self._lacks[node] = reply.error.reason or ""
            self._not_before[node] = 0
            return
        try:
            if reply.has_error():
                raise ValueError(reply.error.reason)
            told = note_of(reply, ClientCounts)
            if request.kind == REVISE and len(told.withdrawn) <= self._applied.get(node, -1):
                raise ValueError("it did not apply the revision")
        except ValueError as error:
            if self._needs_everyone:
                misfit = reply.has_error() and reply.error.code == MISMATCH
                problem = f"{name} cannot take part: {printable(str(error))}"
                raise (InputError if misfit else RunError)(problem) from None
            log.warning("Refused %s: %s", name, printable(str(error)))
            self._applied.pop(node, None)
            self._refused.add(node)
            self._not_before[node] = time.monotonic() + _REFUSAL_PAUSE
            return
        if request.kind == JOIN:
            log.info("%s joined with %d samples", name, told.samples)
            if told.unknown:
                log.warning(
                    "%s leaves out %d of them, since its file has changed after a withdrawal",
                    *(name, told.unknown),
                )
        trained = told.samples - told.unknown - told.spared
        fewest = self._progress.fewest_samples
        fewest[name] = min(trained, fewest.get(name, trained))
        self._known.add(name)
        self._refused.discard(node)
        self._lacks.pop(node, None)
        self._applied[node], self._progress.counts[name] = len(told.withdrawn), told

"""Checks the replies of clients that were written for Flower's own Strategies."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict

from fedsieve.common.protocol.messages import record_of, view_of
from fedsieve.common.storage.files import Arrays
from fedsieve.server.strategy.validation import sort_replies

_MAX_COUNT = 2**40


@dataclass(frozen=True)
class StockReply:
    message: Message
    arrays: Arrays
    count: float
    """The samples that it claims, or 1 if it claims none."""

    def changed(self, count_key: str, count: float, arrays: Arrays | None = None) -> Message:
        """A copy, since an inner Strategy may change what it is given."""
        content = RecordDict(dict(self.message.content))
        for key in content.array_records if arrays is not None else ():
            content[key] = record_of(arrays or {})
        for key, metrics in list(content.metric_records.items()):
            if count_key in metrics:
                content[key] = MetricRecord({**metrics, count_key: count})
        changed: Message = Message(content, metadata=self.message.metadata)  # type: ignore[call-overload]
        return changed


def check_stock_replies(
    replies: Iterable[Message], asked: Collection[int], sent: Arrays | None, count_key: str
) -> tuple[dict[int, StockReply], dict[int, str]]:
    """The valid replies in order of node id, and why each other was rejected.

    `sent` are the weights that were sent to train, or None for an evaluation.
    """
    valid, rejected = sort_replies(replies, asked, lambda reply: _checked(reply, sent, count_key))
    # Flower's Strategies raise unless all replies have one form. Only the clients know which.
    forms = {node: _form(reply) for node, reply in valid.items()}
    for usual, _ in Counter(forms.values()).most_common(1):
        odd = [node for node, form in forms.items() if form != usual]
        rejected |= dict.fromkeys(odd, "its records, keys or types differ from the others'")
    return {node: reply for node, reply in valid.items() if node not in rejected}, rejected


def capped_counts(replies: Mapping[int, StockReply], faulty: int) -> dict[int, float]:
    """No claim counts for more than the next after the 2f largest.

    After only f, each liar could still weigh as much as the largest honest client.
    """
    claims = sorted(reply.count for reply in replies.values())
    cap = claims[max(0, len(claims) - 1 - 2 * faulty)] if claims else 0
    return {node: min(reply.count, cap) for node, reply in replies.items()}


def _checked(reply: Message, sent: Arrays | None, count_key: str) -> StockReply:
    metrics = {k: v for record in reply.content.metric_records.values() for k, v in record.items()}
    for key, value in metrics.items():
        if not np.isfinite(np.array(value, dtype=np.float64)).all():
            raise ValueError(f"NaN or infinity in the metric {key}")
    count = metrics.get(count_key, 1)
    if isinstance(count, list) or not 0 < count < _MAX_COUNT:
        raise ValueError(f"false sample count: it claims {count}")
    return StockReply(reply, {} if sent is None else _weights(reply.content, sent), count)


def _weights(content: RecordDict, sent: Arrays) -> Arrays:
    """It may return only some of them, such as an adapter's."""
    records = list(content.array_records.values())
    if len(records) != 1 or not records[0] or not set(records[0]) <= set(sent):
        raise ValueError("wrong keys: expected one ArrayRecord, with the names that were sent")
    arrays = {name: view_of(records[0][name]) for name in sent if name in records[0]}
    for name, array in arrays.items():
        if array.shape != sent[name].shape:
            raise ValueError(f"wrong shape: {name} is {array.shape}, expected {sent[name].shape}")
        if not np.isfinite(array).all() and not (np.isfinite(array) | (array == sent[name])).all():
            raise ValueError(f"NaN or infinity in {name}")  # but a mask may hold −inf
    return arrays


def _form(reply: StockReply) -> tuple[Any, ...]:
    content = reply.message.content
    metrics = frozenset(
        (key, name, np.shape(value))
        for key, record in content.metric_records.items()
        for name, value in record.items()
    )
    records = frozenset(content.array_records), frozenset(content.metric_records)
    return *records, metrics, tuple((name, array.dtype) for name, array in reply.arrays.items())

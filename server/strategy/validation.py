"""Checks every reply before any of it is used."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import numpy as np
from flwr.app import Message, MetricRecord

from fedsieve.common.errors import printable
from fedsieve.common.protocol.messages import LOSS_KEY, arrays_of
from fedsieve.common.protocol.weights import BUFFERS, FlatModel, as_tensor
from fedsieve.common.settings import Recipe
from fedsieve.common.storage.files import Arrays
from fedsieve.server.grids.base import is_absence

T = TypeVar("T")


def validate(
    replies: Iterable[Message],
    *,
    asked: Collection[int],
    group: str,
    recipe: Recipe,
    flat: FlatModel,
) -> tuple[dict[int, Arrays], dict[int, str]]:
    """The valid replies' arrays, in order of node id, and why each other node was rejected."""
    current = flat.export(BUFFERS)
    return sort_replies(replies, asked, lambda reply: _checked(reply, group, recipe, flat, current))


def sort_replies(
    replies: Iterable[Message], asked: Collection[int], check: Callable[[Message], T]
) -> tuple[dict[int, T], dict[int, str]]:
    """`check` gives what is to be used of a reply, or raises ValueError with the reason."""
    by_node = defaultdict(list)
    for reply in replies:
        if reply.metadata.src_node_id in asked and not is_absence(reply):
            by_node[reply.metadata.src_node_id].append(reply)
    valid, rejected = {}, {}
    for node, (reply, *more) in sorted(by_node.items()):
        try:
            if more:
                raise ValueError("duplicate reply")
            if reply.has_error():
                raise ValueError(f"client error: {reply.error.reason}")
            valid[node] = check(reply)
        except ValueError as error:
            rejected[node] = printable(str(error))
    return valid, rejected


def _checked(
    reply: Message, group: str, recipe: Recipe, flat: FlatModel, current: Arrays
) -> Arrays:
    if reply.metadata.group_id != group:
        raise ValueError("stale reply: it answers another round")
    layout = flat.layout_of(["trainable", *current], recipe.bits)
    layout["gradient"] = layout.pop("trainable")
    arrays = arrays_of(reply.content, layout)
    # A sum is one quick pass. It is finite only if every value is, though it may also overflow.
    gradient = as_tensor(arrays["gradient"])
    if not gradient.sum().isfinite() and not gradient.isfinite().all():
        raise ValueError("NaN or infinity in gradient")
    for name, values in current.items():
        if not (np.isfinite(arrays[name]) | (arrays[name] == values)).all():  # a mask may hold −inf
            raise ValueError(f"NaN or infinity in {name}")
    examples = recipe.batch_size * recipe.local_steps
    # Batches are always full, so any other count is false. No mean is weighted by it.
    metrics = reply.content.get("metrics")
    claimed = metrics.get("num-examples") if isinstance(metrics, MetricRecord) else None
    if claimed != examples:
        raise ValueError(f"false sample count: {examples} were asked for, but it claims {claimed}")
    return arrays


def median_loss(replies: Iterable[Message]) -> float | None:
    told = (reply.content.metric_records["metrics"].get(LOSS_KEY) for reply in replies)
    losses = [loss for loss in told if isinstance(loss, float) and abs(loss) < 1e100]
    return float(np.median(losses)) if losses else None

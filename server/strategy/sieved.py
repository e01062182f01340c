"""Protects a Flower Strategy whose clients return weights."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedsieve.common.errors import InputError
from fedsieve.common.protocol.messages import view_of
from fedsieve.common.storage.files import Arrays
from fedsieve.server.rules import Sieve, SieveConstants
from fedsieve.server.rules.clipping import norm_limit, shrinking
from fedsieve.server.strategy.base import ReportingStrategy, buffer_median
from fedsieve.server.strategy.judge import Judge, RoundReport
from fedsieve.server.strategy.stock_replies import StockReply, capped_counts, check_stock_replies

log = logging.getLogger("flwr.fedsieve")  # beside the inner Strategy's lines, in Flower's log

TrainByClass = Callable[[ArrayRecord, ConfigRecord], Iterable[ArrayRecord]]
"""From a round's weights and config to the weights of a client with only one class, for each."""

_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")
_LEAST_UPDATE = 1e-5

FOR_WEIGHTS = SieveConstants(weights_in_doubt=(1, 1, 1.4), benefit_of_doubt=(0, 0, 0))
"""Local training takes few, long steps. Stalling them must count at once, and go on counting."""


class Sieved(ReportingStrategy):
    """Hands another Strategy only the updates that `Sieve` trusts. The clients need no change.

    Each reply is validated, and its update is judged with the client's history. A trusted update is
    shortened to its bound and by its trust, its claimed sample count is capped, and its buffers
    become the trusted clients' median. Configs, metrics and evaluation pass through.

    Args:
        strategy: Any Flower Strategy whose clients return weights. Put DP wrappers inside.
        max_faulty: How many clients may be hostile. By default a fifth, and at least one.
        anchor: Trains on the server's own data as a client would, once for each class. It helps
            to tell a client with unusual classes from an attacker.
        buffers: The arrays that are not trained, beyond whole numbers and BatchNorm's statistics.
        constants: The numbers that turn evidence into trust.

    >>> from flwr.serverapp.strategy import FedAvg
    >>> strategy = Sieved(FedAvg(), max_faulty=1)  # examples/quickstart has a whole app
    >>> strategy.max_faulty
    1
    """

    def __init__(
        self,
        strategy: Strategy,
        max_faulty: int | None = None,
        *,
        anchor: TrainByClass | None = None,
        buffers: Collection[str] = (),
        constants: SieveConstants = FOR_WEIGHTS,
    ) -> None:
        self.strategy = strategy
        rule = Sieve(max_faulty, constants=constants)
        self._judge = Judge(rule, min_clients=3 if max_faulty is None else 1)
        self._train_by_class = anchor
        self._buffers = set(buffers)
        self._count_key = self._setting("weighted_by_key") or "num-examples"
        self._asked: dict[int, str] = {}
        self._evaluating: set[int] = set()
        self._sent, self._config = ArrayRecord(), ConfigRecord()

    @property
    def max_faulty(self) -> int:
        return self._judge.max_faulty

    def summary(self) -> None:
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._judge.await_clients(grid)
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        names = self._judge.await_clients(grid)  # the inner Strategy may have waited for more
        nodes = [message.metadata.dst_node_id for message in messages]
        self._asked = {node: names.get(node, f"node-{node}") for node in nodes}
        self._sent, self._config = arrays, config
        if 0 < len(self._asked) < self._judge.quorum:
            raise InputError(
                f"max_faulty = {self.max_faulty} needs {self._judge.quorum} clients in each round, "
                f"but the Strategy asks {len(self._asked)}: raise its min_train_nodes"
            )
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        asked, sent = self._asked, {name: view_of(array) for name, array in self._sent.items()}
        valid, rejected = check_stock_replies(replies, asked, sent, self._count_key)
        report = self.report = RoundReport(
            round=server_round,
            rejected={asked[node]: reason for node, reason in rejected.items()},
            missing=[name for n, name in asked.items() if n not in valid and n not in rejected],
        )
        arrays, metrics = None, None
        if self._judge.has_quorum(len(valid), report):
            trusted = self._trusted(valid, sent, report)
            arrays, metrics = self.strategy.aggregate_train(server_round, trusted)
            report.unchanged = None if arrays else "the inner Strategy gave no weights"
        for name, reason in (report.rejected | report.suspect).items():
            log.warning("Left out the update of %s: %s", name, reason)
        if report.unchanged:
            log.warning("The round changed nothing: %s", report.unchanged)
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(self.strategy.configure_evaluate(server_round, arrays, config, grid))
        self._evaluating = {message.metadata.dst_node_id for message in messages}
        return messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """A malformed reply cannot stop the run. But a client's figures remain its own word."""
        valid, _ = check_stock_replies(replies, self._evaluating, None, self._count_key)
        counts = capped_counts(valid, min(self.max_faulty, (len(valid) - 1) // 2))
        capped = [reply.changed(self._count_key, counts[node]) for node, reply in valid.items()]
        return self.strategy.aggregate_evaluate(server_round, capped)

    def _trusted(
        self, valid: dict[int, StockReply], sent: Arrays, report: RoundReport
    ) -> list[Message]:
        replies, names = list(valid.values()), [self._asked[node] for node in valid]
        layout = _Layout(
            sent, [key for key, a in replies[0].arrays.items() if self._trains(key, a)]
        )
        updates = torch.stack([layout.update(reply.arrays) for reply in replies])
        faulty = min(self.max_faulty, (len(replies) - 1) // 2)
        counts = list(capped_counts(valid, faulty).values())
        updates *= _allowance(updates, np.divide(counts, [r.count for r in replies]), faulty)

        anchor = self._train_by_class and _Anchor(
            self._train_by_class(self._sent, self._config), layout
        )
        selection = self._judge.select(names, updates, anchor, len(self._asked))
        self._judge.record(names, selection, report)
        rows = selection.trusted.nonzero().flatten().tolist()
        buffers = {
            key: buffer_median([replies[row].arrays[key] for row in rows], sent[key])
            for key in replies[0].arrays.keys() - set(layout.keys)
        }
        scales = np.broadcast_to(selection.scales, len(replies))
        kept = [(row, scales[row] * selection.trust.get(row, 1) * updates[row]) for row in rows]
        if self._setting("noise_multiplier") is not None:
            kept = _for_dp_wrapper(kept, len(self._asked))
        if self._setting("accountant"):  # it raises unless all counts are equal
            counts = [float(np.median(counts))] * len(counts)
        messages = []
        for row, update in kept:
            arrays = replies[row].arrays | layout.weights(update, replies[row].arrays) | buffers
            messages.append(replies[row].changed(self._count_key, counts[row], arrays))
        return messages

    def _trains(self, key: str, array: np.ndarray[Any, Any]) -> bool:
        is_buffer = key in self._buffers or key.endswith(_BUFFER_NAMES)
        return not is_buffer and array.dtype.kind == "f" and bool(np.isfinite(array).all())

    def _setting(self, name: str) -> Any:
        """Of the inner Strategy, or of one that it wraps in turn."""
        inner: object = self.strategy
        while inner is not None and not hasattr(inner, name):
            inner = getattr(inner, "strategy", None)
        return getattr(inner, name, None)


@dataclass(frozen=True)
class _Layout:
    """Between named weights and their update: one vector that points as a gradient does."""

    sent: Arrays
    keys: Sequence[str]

    def update(self, weights: Arrays) -> Tensor:
        dtype = np.result_type(np.float32, *(self.sent[key].dtype for key in self.keys))
        with np.errstate(over="ignore"):  # the rule leaves out what is not finite
            parts = [np.subtract(self.sent[key], weights[key], dtype=dtype) for key in self.keys]
        return torch.from_numpy(np.concatenate(list(map(np.ravel, parts))))

    def weights(self, update: Tensor, like: Arrays) -> Arrays:
        parts = torch.split(update, [self.sent[key].size for key in self.keys])
        return {
            key: np.asarray(self.sent[key] - part.numpy().reshape(like[key].shape), like[key].dtype)
            for key, part in zip(self.keys, parts, strict=True)
        }


@dataclass(frozen=True)
class _Anchor:
    trained: Iterable[ArrayRecord]
    layout: _Layout

    def whole(self) -> None:
        """`Sieve` takes the anchor class by class."""

    def by_class(self) -> Iterator[Tensor]:
        for weights in self.trained:
            yield self.layout.update({key: weights[key].numpy() for key in self.layout.keys})[None]


def _allowance(updates: Tensor, capped: np.ndarray[Any, Any], faulty: int) -> Tensor:
    """A client with far more data takes more steps, and must not be called an outlier for that.

    So its update is shortened as its count was, down to the usual bound. A liar gains nothing: it
    could have sent the shorter update itself.
    """
    norms = updates.double().norm(dim=1).nan_to_num(torch.inf).numpy()
    with np.errstate(invalid="ignore"):
        factors = np.maximum(capped, shrinking(norms, norm_limit(norms, faulty)))
    return torch.from_numpy(factors).to(updates)[:, None]


def _for_dp_wrapper(kept: list[tuple[int, Tensor]], asked: int) -> list[tuple[int, Tensor]]:
    """Flower sizes its noise for a mean over all who were asked.

    So whoever is left out stays in the mean, as a trusted reply that changes next to nothing.
    """
    absent = [
        (row, torch.zeros_like(update)) for row, update in islice(cycle(kept), asked - len(kept))
    ]
    for _, update in kept + absent:
        if update.abs().max() < _LEAST_UPDATE:  # Flower divides by its norm
            update[0] = _LEAST_UPDATE
    return kept + absent

"""Protects a Flower Strategy whose clients return weights."""

import logging
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsieve.common.errors import InputError
from fedsieve.common.protocol.messages import view_of
from fedsieve.common.storage.files import Arrays
from fedsieve.server.rules import Sieve, SieveConstants
from fedsieve.server.strategy.base import ReportingStrategy, buffer_median
from fedsieve.server.strategy.judge import Judge, RoundReport
from fedsieve.server.strategy.stock_replies import StockReply, capped_counts, check_stock_replies
from fedsieve.server.strategy.updates import (
    TrainedAnchor,
    UpdateLayout,
    for_dp_wrapper,
    size_allowance,
)

log = logging.getLogger("flwr.fedsieve")  # beside the inner Strategy's lines, in Flower's log

TrainByClass = Callable[[ArrayRecord, ConfigRecord], Iterable[ArrayRecord]]
"""From a round's weights and config to the weights of a client with only one class, for each."""

_BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")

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
        return self.strategy.aggregate_evaluate(server_round, [r.message for r in valid.values()])

    def _trusted(
        self, valid: dict[int, StockReply], sent: Arrays, report: RoundReport
    ) -> list[Message]:
        replies, names = list(valid.values()), [self._asked[node] for node in valid]
        trained = [key for key, array in replies[0].arrays.items() if self._trains(key, array)]
        # A mask that holds −inf has no finite update.
        layout = UpdateLayout(sent, [key for key in trained if np.isfinite(sent[key]).all()])
        updates = torch.stack([layout.update(reply.arrays) for reply in replies])
        faulty = min(self.max_faulty, (len(replies) - 1) // 2)
        counts = list(capped_counts(valid, faulty).values())
        updates *= size_allowance(updates, np.divide(counts, [r.count for r in replies]), faulty)

        anchor = self._train_by_class and TrainedAnchor(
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
            kept = for_dp_wrapper(kept, len(self._asked))
        if self._setting("accountant"):  # it raises unless all counts are equal
            counts = [float(np.median(counts))] * len(counts)
        messages = []
        for row, update in kept:
            arrays = replies[row].arrays | layout.weights(update, replies[row].arrays) | buffers
            messages.append(replies[row].changed(self._count_key, counts[row], arrays))
        return messages

    def _trains(self, key: str, array: np.ndarray[Any, Any]) -> bool:
        is_buffer = key in self._buffers or key.endswith(_BUFFER_NAMES)
        return not is_buffer and array.dtype.kind == "f"

    def _setting(self, name: str) -> Any:
        """Of the inner Strategy, or of one that it wraps in turn."""
        inner: object = self.strategy
        while inner is not None and not hasattr(inner, name):
            inner = getattr(inner, "strategy", None)
        return getattr(inner, name, None)

"""Answers a `train` message."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict

from fedsieve.client.folds import FoldLearner
from fedsieve.common.errors import printable
from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.membership.ranks import FEWEST_UNITS
from fedsieve.common.protocol.messages import LOSS_KEY, NOTICE, Setback, arrays_of, note_of, pack
from fedsieve.common.protocol.weights import BUFFERS, as_tensor, narrowed
from fedsieve.common.storage.files import Arrays

log = logging.getLogger(__name__)

_SETBACKS: dict[Setback, str] = {
    "suspect": "This client is suspect, and the server left its gradient out",
    "rejected": "The server rejected this client's reply",
    "late": "This client is too slow, and the server went on without its gradient",
}
_REMINDER_SECONDS = 60


def reply_with_gradient(
    learner: Learner | FoldLearner, message: Message, context: Context
) -> Message:
    """A train handler for `TrustedGradient`. It keeps the momentum in `context`.

    Args:
        learner: Holds this client's model and samples.
        message: The train message.
        context: The client's Flower context.

    >>> from flwr.clientapp import ClientApp
    >>> app = ClientApp()
    >>> @app.train()
    ... def train(message, context):
    ...     return reply_with_gradient(my_learner, message, context)
    """
    work = note_of(message, Assignment)
    _log_notice(message, context)
    if not has_answered(context, work):
        previous, latest = None, latest_round(context, work.run, work.folds)
        if latest and (work.cycle, 0) <= latest < (work.cycle, work.round):
            previous = as_tensor(arrays_of(context.state)["gradient"])
        flat, groups = learner.flat, {"trainable", *BUFFERS, *message.content["arrays"]}
        flat.load(arrays_of(message.content, flat.layout_of(groups, work.bits)))
        gradient = learner.gradient(work, previous).numpy(force=True)
        remember(context, work, {"gradient": gradient} | flat.export(BUFFERS))
        context.state["loss"] = MetricRecord(_loss_to_tell(learner, work))
    metrics = MetricRecord({"num-examples": work.batch_size * work.local_steps})
    metrics.update(context.state.metric_records.get("loss", {}))
    reply = RecordDict({"arrays": context.state["arrays"], "metrics": metrics})
    if work.bits == 16:  # the momentum that stays here keeps its precision
        arrays = arrays_of(reply)
        reply.update(
            pack(arrays=arrays | {"gradient": narrowed(as_tensor(arrays["gradient"]), 16)})
        )
    return Message(reply, reply_to=message)


def _loss_to_tell(learner: Learner | FoldLearner, work: Assignment) -> dict[str, Any]:
    """Only a mean over enough samples to hide each one."""
    if isinstance(learner, FoldLearner) or learner.loss is None:
        return {}
    is_hidden = min(work.batch_size, len(learner.samples)) >= FEWEST_UNITS
    return {LOSS_KEY: learner.loss} if is_hidden else {}


def has_answered(context: Context, work: Assignment) -> bool:
    """A request that comes again gets the same answer, so that the momentum counts it once."""
    latest = context.state.get("latest")
    return bool(latest and work.request and latest["request"] == work.request)


def latest_round(context: Context, run: str, folds: Sequence[int] = ()) -> tuple[int, int] | None:
    """The cycle and round of the reply that `context` holds, if it is of this run and model."""
    record = context.state.get("latest")
    if not record or record["run"] != run or record["folds"] != list(folds):
        return None
    return record["cycle"], record["round"]  # type: ignore[return-value]


def remember(context: Context, work: Assignment, reply: Arrays) -> None:
    context.state["arrays"] = pack(arrays=reply)["arrays"]
    context.state["latest"] = ConfigRecord(
        {"run": work.run, "cycle": work.cycle, "round": work.round, "request": work.request}
    )
    context.state.config_records["latest"]["folds"] = work.folds


def _log_notice(message: Message, context: Context) -> None:
    """Tell the client's owner, now and then, that its work is not being used."""
    notice = message.content.get(NOTICE) or ConfigRecord()
    for setback, text in _SETBACKS.items():
        if setback in notice:
            told = context.state.metric_records.setdefault("told", MetricRecord())
            if time.time() > told.get(setback, 0) + _REMINDER_SECONDS:  # type: ignore[operator]
                told[setback] = time.time()
                log.warning("%s: %s", text, printable(str(notice[setback])))

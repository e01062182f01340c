"""Answers a `train` message."""

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict

from fedsieve.common.files import Arrays
from fedsieve.common.learner import Learner, Work
from fedsieve.common.messages import arrays_of, note_of, pack
from fedsieve.common.weights import BUFFERS, as_tensor, narrowed


def reply_with_gradient(learner: Learner, message: Message, context: Context) -> Message:
    """A train handler for `TrustedGradient`. It keeps the momentum in `context`."""
    work = note_of(message, Work)
    latest = latest_round(context)
    # A round that is asked for again gets the same answer, so the momentum counts it once.
    if latest != (work.cycle, work.round):
        previous = None
        if latest and (work.cycle, 0) <= latest < (work.cycle, work.round):
            previous = as_tensor(arrays_of(context.state)["gradient"])
        flat, groups = learner.flat, {"trainable", *BUFFERS, *message.content["arrays"]}
        flat.load(arrays_of(message.content, flat.layout_of(groups, work.bits)))
        gradient = learner.gradient(work, previous).numpy(force=True)
        remember(context, (work.cycle, work.round), {"gradient": gradient} | flat.export(BUFFERS))
    metrics = MetricRecord({"num-examples": work.batch_size * work.local_steps})
    reply = RecordDict({"arrays": context.state["arrays"], "metrics": metrics})
    if work.bits == 16:  # the momentum that stays here keeps its precision
        arrays = arrays_of(reply)
        reply.update(
            pack(arrays=arrays | {"gradient": narrowed(as_tensor(arrays["gradient"]), 16)})
        )
    return Message(reply, reply_to=message)


def latest_round(context: Context) -> tuple[int, int] | None:
    """The cycle and round of the reply that `context` holds."""
    record = context.state.get("latest")
    return (record["cycle"], record["round"]) if record else None  # type: ignore[return-value]


def remember(context: Context, when: tuple[int, int], reply: Arrays) -> None:
    context.state["arrays"] = pack(arrays=reply)["arrays"]
    context.state["latest"] = ConfigRecord({"cycle": when[0], "round": when[1]})

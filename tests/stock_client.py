"""A ClientApp written for stock Flower, which knows nothing of fedsieve but how to connect."""

import sys
from pathlib import Path

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedsieve.client import connect

app = ClientApp()


@app.train()
def train(message, context):
    size = context.node_config["size"]
    arrays = [array + size for array in message.content["arrays"].to_numpy_ndarrays()]
    content = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": size})}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
    calls["count"] += 1
    metrics = MetricRecord({"calls": calls["count"], "num-examples": 1})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


if __name__ == "__main__":
    connect(app, sys.argv[1], Path(sys.argv[2]), node_config={"size": int(sys.argv[3])})

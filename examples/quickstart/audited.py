"""The same app with the audit added, on this machine: python examples/quickstart/audited.py OUT"""

import sys
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from learning import network, partition, train

from fedsieve.client import add_audit
from fedsieve.common.settings import ClientSettings, ServerSettings
from fedsieve.common.task import Task
from fedsieve.server import MemoryGrid, OwnApp, open_run


class Digits(Task):
    """Tells the audit how to read a party's samples, and how to build the model."""

    def dataset(self, path):
        x, y = partition(int(path.read_text()), 6).tensors
        wrong = torch.arange(len(y)) % 3 == 0  # on purpose, so that the model has to memorise
        return list(zip(x, torch.where(wrong, (x.sum(dim=1) * 16).long() % 10, y), strict=True))

    def model(self):
        return network()


def client_app(settings):
    app = ClientApp()
    training_set = add_audit(app, settings)  # new

    @app.train()
    def fit(message, context):
        model, data = network(), training_set(message, context)  # it was the client's own data
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        metrics = MetricRecord(
            {"train_loss": long_training(model, data), "num-examples": len(data)}
        )
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def long_training(model, data):
    return [train(model, data, 0.3) for _ in range(3)][-1]


out, task = Path(sys.argv[1]), "__main__:Digits"
out.mkdir(parents=True)
files = [out / f"part-{index}" for index in range(6)]
for index, path in enumerate(files):
    path.write_text(str(index))
sites = {
    f"site-{i}": ClientSettings(task=task, data=files[i], state=out / f"site-{i}") for i in range(4)
}
# Inside a ServerApp, use the grid that Flower passes to its main function.
grid = MemoryGrid({name: client_app(settings) for name, settings in sites.items()})

quick = {"folds": False, "cycles": 2}  # so few samples need folds to pass, and those take minutes
settings = ServerSettings(
    task=task, shadow=files[4], test=files[5], clients=4, rounds=10, audit=quick
)
app = OwnApp(strategy=lambda: FedAvg(fraction_evaluate=0), train=long_training)
with open_run(out / "run", settings, app=app) as run:  # it was strategy.start(grid, ...)
    summary = run.conduct(grid)
print(summary.verdict, summary.audits[-1].reason)

"""`TrustedGradient` with your own model, data and ClientApp: python examples/own_apps.py"""

import torch
from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits

from fedsieve.client import reply_with_gradient
from fedsieve.common.data import Samples
from fedsieve.common.learner import Learner
from fedsieve.server import MemoryGrid, Sieve, TrustedGradient


def build_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 10))


def build_client(name: str, samples: Samples) -> ClientApp:
    app, learner = ClientApp(), Learner(build_model(), samples, name=name)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return reply_with_gradient(learner, message, context)

    return app


x, y = load_digits(return_X_y=True)
digits = Samples.of(x.astype("float32"), y)
# Inside a ServerApp, use the grid that Flower passes to its main function.
grid = MemoryGrid({f"site-{i}": build_client(f"site-{i}", digits[i::7]) for i in range(5)})

model = build_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
strategy = TrustedGradient(model, optimizer, rule=Sieve(max_faulty=1), anchor=digits[5::7])
result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=100)

model.load_state_dict(result.arrays.to_torch_state_dict())
test = digits[6::7]
predictions = model.eval()(torch.from_numpy(test.x)).argmax(dim=1).numpy()
print(f"accuracy {(predictions == test.y).mean():.3f}")

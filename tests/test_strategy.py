import copy
import io

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.clientapp import ClientApp
from support import blobs
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fedsieve.client import reply_with_gradient
from fedsieve.common.data import Samples
from fedsieve.common.errors import RunError
from fedsieve.common.learner import Learner
from fedsieve.common.optimizers.building import build_optimizer
from fedsieve.common.settings import OptimizerSettings, Recipe
from fedsieve.server import MemoryGrid, Rank, Sieve, Threshold, TrustedGradient

RAW = Recipe(momentum=0, batch_size=16)


class Awkward(nn.Module):
    """Has BatchNorm, an integer buffer, and frozen, tied and unused weights."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(40, 12).requires_grad_(False)
        self.norm = nn.BatchNorm1d(12)
        self.first, self.second = nn.Linear(12, 12), nn.Linear(12, 12)
        self.second.weight = self.first.weight
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(12, 4)
        self.register_buffer("order", torch.tensor([2**60 + 1, 0]))

    def forward(self, x):
        return self.head(self.second(self.first(self.norm(self.frozen(x))).tanh()))


def plain():
    return nn.Sequential(nn.Linear(40, 8), nn.Tanh(), nn.Linear(8, 4))


def new(build):
    torch.manual_seed(0)
    return build()


def federation(build, count=5, mods=None):
    """A grid, and the list to which each client adds every batch that it trains on."""
    apps, batches = {}, []
    for index in range(count):
        model, inputs = build(), []  # each starts with other weights than the server's
        model.register_forward_pre_hook(lambda _, x, seen=inputs: seen.append(x[0]))

        def loss(outputs, y, seen=inputs):
            batches.append((seen.pop(), y))
            return nn.functional.cross_entropy(outputs, y, reduction="none")

        samples = Samples.of(*blobs(30 + 20 * index, seed=index))
        learner = Learner(model, samples, name=f"c{index}", loss=loss)
        apps[f"c{index}"] = app = ClientApp(mods=(mods or {}).get(index))
        app.train()(lambda m, c, learner=learner: reply_with_gradient(learner, m, c))
    return MemoryGrid(apps), batches


def train(strategy, grid, rounds):
    result = strategy.start(grid, ArrayRecord(strategy.flat.model.state_dict()), rounds)
    return result.arrays.to_torch_state_dict()


def batch_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("rule", [Sieve(0), Threshold(1e9)])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.SGD(p, 0.1),
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
        lambda p: torch.optim.AdamW(p, 0.01),
    ],
)
def test_trusting_everyone_equals_central_training(rule, optimizer):
    def parts():
        model = new(plain)
        stepper = optimizer(model.parameters())
        return model, stepper, torch.optim.lr_scheduler.StepLR(stepper, 4, 0.5)

    grid, batches = federation(plain)
    model, stepper, schedule = parts()
    strategy = TrustedGradient(model, stepper, rule=rule, schedule=schedule, recipe=RAW)
    weights = train(strategy, grid, 12)

    central, stepper, schedule = parts()
    for start in range(0, 60, 5):
        stepper.zero_grad()
        pooled = [torch.cat(part) for part in zip(*batches[start : start + 5], strict=True)]
        batch_loss(central, pooled).backward()
        stepper.step()
        schedule.step()
    torch.testing.assert_close(dict(weights), dict(central.state_dict()), atol=1e-5, rtol=0)


def test_client_momentum_is_a_running_average():
    grid, batches = federation(plain, 3)
    model, central = new(plain), new(plain)
    train(TrustedGradient(model, torch.optim.SGD(model.parameters(), 0.5), rule=Sieve(0)), grid, 6)
    averages = [torch.zeros_like(p) for p in central.parameters()]
    for start in range(0, 18, 3):
        loss = sum(batch_loss(central, batch) for batch in batches[start : start + 3]) / 3
        gradients = torch.autograd.grad(loss, list(central.parameters()))
        for parameter, average, gradient in zip(
            central.parameters(), averages, gradients, strict=True
        ):
            average.copy_(0.9 * average + 0.1 * gradient)
            parameter.data -= 0.5 * average
    torch.testing.assert_close(model.state_dict(), central.state_dict())


def test_local_steps_equal_federated_averaging():
    grid, batches = federation(plain, 3)
    model, recipe = new(plain), Recipe(momentum=0, local_steps=4)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    weights = train(TrustedGradient(model, optimizer, rule=Sieve(0), recipe=recipe), grid, 1)
    local = []
    for start in (0, 4, 8):
        local.append(new(plain))
        optimizer = torch.optim.SGD(local[-1].parameters(), 0.2)
        for batch in batches[start : start + 4]:
            optimizer.zero_grad()
            batch_loss(local[-1], batch).backward()
            optimizer.step()
    for name, tensor in weights.items():
        torch.testing.assert_close(tensor, sum(m.state_dict()[name] for m in local) / 3)


def test_an_awkward_model_trains_as_it_would_alone():
    grid, batches = federation(Awkward, 1)
    model, central = new(Awkward), new(Awkward)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    anchor = Samples.of(*blobs(20, seed=9))
    strategy = TrustedGradient(model, optimizer, recipe=RAW, anchor=anchor, min_clients=1)
    weights = train(strategy, grid, 8)
    optimizer = torch.optim.SGD(central.parameters(), 0.1, weight_decay=0.1)
    for batch in batches:
        optimizer.zero_grad()
        batch_loss(central, batch).backward()
        optimizer.step()
    torch.testing.assert_close(dict(weights), dict(central.state_dict()))
    assert weights["order"][0] == 2**60 + 1
    assert weights["norm.num_batches_tracked"] == 8


@pytest.mark.parametrize(
    "name", ["Adagrad", "LBFGS", "RMSprop", "Rprop", "SparseAdam", "Adafactor"]
)
def test_any_optimizer_lowers_the_loss(name):
    model, batch = new(plain), [torch.from_numpy(part) for part in blobs(200, seed=7)]
    before = batch_loss(model, batch)
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)
    train(TrustedGradient(model, optimizer, recipe=RAW), federation(plain)[0], 10)
    assert batch_loss(model, batch) < before


def editing(edit):
    """A mod that lets `edit` change a copy of the honest reply."""

    def mod(message, context, honest):
        reply = copy.deepcopy(honest(message, context))
        edit(reply)
        return reply

    return mod


def replacing(name, change):
    def edit(reply):
        arrays = reply.content["arrays"]
        value = change(arrays[name].numpy())
        arrays[name] = value if isinstance(value, Array) else Array(value)

    return edit


@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize("sign", [-1, 1])
def test_false_buffers_do_not_get_in(count, sign):
    mods = {0: [editing(replacing("buffers", lambda a: a + sign * 1e6))]}
    model = new(Awkward)
    strategy = TrustedGradient(model, torch.optim.SGD(model.parameters(), 0.1))
    weights = train(strategy, federation(Awkward, count, mods)[0], 10)
    assert weights["norm.running_mean"].abs().max() < 10


def test_buffers_come_from_trusted_clients_only():
    def forged(value, scale):
        return [
            editing(replacing("buffers", lambda a: np.full_like(a, value))),
            editing(replacing("gradient", lambda a: scale * a)),
        ]

    mods = {0: forged(1, 1), 1: forged(2, 1), 2: forged(3, 1), 3: forged(9, 1e3), 4: forged(9, 1e3)}
    model = new(Awkward)
    strategy = TrustedGradient(model, torch.optim.SGD(model.parameters(), 0.1), rule=Sieve(2))
    assert set(
        train(strategy, federation(Awkward, 5, mods)[0], 1)["norm.running_mean"].tolist()
    ) == {2}


def lying_header(array):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**45,)}
    np.lib.format.write_array_header_1_0(header, claim)
    return Array("float32", array.shape, "numpy.ndarray", header.getvalue() + array.tobytes())


def fail(reply):
    raise KeyError("a private value")


FAULTS = [
    ("NaN", replacing("gradient", lambda a: a * np.nan)),
    ("infinity", replacing("gradient", lambda a: np.append(a[1:], np.float32("inf")))),
    ("NaN", replacing("buffers", lambda a: a * np.nan)),
    ("wrong shape", replacing("gradient", lambda a: a[1:])),
    ("wrong shape", replacing("gradient", lambda a: a[None])),
    ("wrong shape", replacing("gradient", lying_header)),
    ("wrong type", replacing("gradient", lambda a: a.astype(np.float64))),
    ("wrong type", replacing("gradient", lambda a: a.astype(str))),
    ("wrong type", replacing("counters", lambda a: a.astype(np.float32))),
    ("wrong type", replacing("gradient", lambda a: Array("float32", a.shape, "x", b"junk"))),
    ("wrong keys", lambda reply: reply.content["arrays"].pop("buffers")),
    ("wrong keys", lambda reply: reply.content["arrays"].update(more=Array(np.ones(1)))),
    ("wrong keys", lambda reply: reply.content.update(arrays=ConfigRecord())),
    ("stale", lambda reply: setattr(reply.metadata, "group_id", "0.0")),
    ("false sample count", lambda r: r.content.update(metrics=MetricRecord({"num-examples": 1e9}))),
    ("false sample count", lambda reply: reply.content.pop("metrics")),
    ("client error: KeyError", fail),
    ("duplicate", None),
]


@pytest.mark.parametrize(("reason", "edit"), FAULTS)
def test_a_bad_reply_costs_its_client_the_round_and_nothing_else(reason, edit, caplog):
    def one_round(mods, change):
        model, (grid, _) = new(Awkward), federation(Awkward, 5, mods)
        strategy = TrustedGradient(model, torch.optim.SGD(model.parameters(), 0.1))
        messages = strategy.configure_train(
            1, ArrayRecord(model.state_dict()), ConfigRecord(), grid
        )
        by_name = {grid.names()[r.metadata.src_node_id]: r for r in grid.send_and_receive(messages)}
        bad = by_name.pop("c0")
        strategy.aggregate_train(1, [*change(bad), *by_name.values()])
        return model.state_dict(), strategy.report

    expected, _ = one_round({}, lambda reply: [])
    if edit:
        weights, report = one_round({0: [editing(edit)]}, lambda reply: [reply])
    else:
        weights, report = one_round({}, lambda reply: [reply, reply])
    assert list(report.rejected) == ["c0"]
    assert reason in report.rejected["c0"]
    assert report.rejected["c0"] in caplog.text
    assert "private" not in report.rejected["c0"]
    assert report.unchanged is None
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_one_broken_client_of_three_does_not_stop_training():
    model = new(plain)
    strategy = TrustedGradient(model, torch.optim.SGD(model.parameters(), 0.1))
    train(strategy, federation(plain, 3, {0: [editing(fail)]})[0], 2)
    assert sorted(strategy.report.trusted) == ["c1", "c2"]


def test_missing_replies_never_weaken_the_rule():
    model, (grid, _) = new(plain), federation(plain)
    strategy = TrustedGradient(model, torch.optim.SGD(model.parameters(), 0.1), rule=Sieve(2))
    messages = strategy.configure_train(1, ArrayRecord(model.state_dict()), ConfigRecord(), grid)
    arrays, _ = strategy.aggregate_train(1, grid.send_and_receive(messages[1:]))
    assert arrays is None
    assert "too few" in strategy.report.unchanged
    assert len(strategy.report.missing) == 1


def test_a_round_with_nothing_trusted_changes_nothing():
    model = new(Awkward)
    optimizer = torch.optim.AdamW(model.parameters())
    strategy = TrustedGradient(model, optimizer, rule=Threshold(1e-9))
    with pytest.raises(RunError, match="no round took a step"):
        train(strategy, federation(Awkward)[0], 2)
    torch.testing.assert_close(model.state_dict(), new(Awkward).state_dict(), rtol=0, atol=0)
    assert not optimizer.state
    assert strategy.report.unchanged == "no gradient was trusted"


def test_sampling_clients_does_not_lower_f():
    model, (grid, _) = new(plain), federation(plain, 15)
    strategy = TrustedGradient(model, torch.optim.SGD(model.parameters(), 0.1), clients_per_round=8)
    asked = set()
    for number in range(1, 10):
        messages = strategy.configure_train(
            number, ArrayRecord(model.state_dict()), ConfigRecord(), grid
        )
        strategy.aggregate_train(number, grid.send_and_receive(messages))
        assert (len(strategy.report.deviations), strategy.max_faulty) == (8, 3)
        asked |= set(strategy.report.deviations)
    assert len(asked) == 15


def test_rank_leaves_out_as_many_when_a_client_is_absent():
    mods = {0: [editing(replacing("gradient", lambda a: 1e6 * a))]}
    model, (grid, _) = new(plain), federation(plain, 5, mods)
    strategy = TrustedGradient(model, torch.optim.SGD(model.parameters(), 0.1), rule=Rank(keep=4))
    messages = strategy.configure_train(1, ArrayRecord(model.state_dict()), ConfigRecord(), grid)
    sent = [m for m in messages if grid.names()[m.metadata.dst_node_id] != "c3"]
    strategy.aggregate_train(1, grid.send_and_receive(sent))
    assert list(strategy.report.suspect) == ["c0"]


def anchored(labels=lambda y: y):
    model, (x, y) = new(plain), blobs(40, seed=9)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    return TrustedGradient(model, optimizer, anchor=Samples.of(x, labels(y)))


def test_several_calls_of_start_equal_one_long_call():
    strategy, (grid, _) = anchored(), federation(plain)
    for _ in range(3):
        weights = train(strategy, grid, 1)
    torch.testing.assert_close(weights, train(anchored(), federation(plain)[0], 3))


@pytest.mark.parametrize("same_strategy", [False, True])
def test_new_weights_get_a_new_gradient(same_strategy):
    def step_from(weights, strategy, grid):
        result = strategy.start(grid, ArrayRecord(weights), 1).arrays.to_torch_state_dict()
        return result, strategy.anchor_gradient()

    strategy, (grid, _) = anchored(), federation(plain)
    for weights in (plain().state_dict(), plain().state_dict()):
        found = step_from(weights, strategy if same_strategy else anchored(), grid)
        torch.testing.assert_close(found, step_from(weights, anchored(), federation(plain)[0]))


def test_a_round_that_is_asked_for_again_counts_once():
    strategy, (grid, batches) = anchored(), federation(plain)
    arrays = ArrayRecord(strategy.flat.model.state_dict())
    for _ in range(2):
        grid.send_and_receive(strategy.configure_train(1, arrays, ConfigRecord(), grid))
    assert len(batches) == 5


@pytest.mark.parametrize(
    "labels", [lambda y: y.astype("uint8"), lambda y: y.astype("int32"), lambda y: y[:, None]]
)
def test_the_anchor_serves_with_any_type_of_label(labels):
    def class_leads(strategy):
        train(strategy, federation(plain)[0], 2)
        return strategy.state_dict()["shared_history"]

    expected = class_leads(anchored())
    assert len(expected) == 4
    torch.testing.assert_close(class_leads(anchored(labels)), expected)


def test_an_anchor_that_cannot_serve_is_not_passed_over_in_silence(caplog):
    model, (x, y) = nn.Linear(40, 50), blobs(40)
    optimizer, grid = (
        torch.optim.SGD(model.parameters(), 0.1),
        federation(lambda: nn.Linear(40, 50))[0],
    )
    train(TrustedGradient(model, optimizer, anchor=Samples.of(x, y)), grid, 3)
    assert caplog.text.count("no use for the anchor") == 1


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (
            lambda a: 1e3 * a,
            "This client is suspect, and the server left its gradient out: outlier",
        ),
        (lambda a: a * np.nan, "The server rejected this client's reply: NaN"),
    ],
)
def test_a_client_is_told_once_in_a_while_that_it_is_not_used(change, told, caplog):
    train(anchored(), federation(plain, 5, {0: [editing(replacing("gradient", change))]})[0], 5)
    said = [r.message for r in caplog.records if r.name.startswith("fedsieve.client")]
    assert sum(line.startswith(told) for line in said) == 1


def test_what_needs_a_loss_is_refused_with_a_remedy():
    model = new(plain)
    searching = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    with pytest.raises(ValueError, match="leave out line_search_fn"):
        TrustedGradient(model, searching)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ValueError, match="step it with your own measure"):
        TrustedGradient(model, optimizer, schedule=ReduceLROnPlateau(optimizer))
    with pytest.raises(ValueError, match="holds none of the model's"):
        TrustedGradient(plain(), optimizer)


def test_muon_trains_matrices_as_torch_does_and_biases_too():
    def stepped(model, optimizers, steps):
        for _ in range(steps):
            model.zero_grad()
            batch_loss(model, [torch.from_numpy(part) for part in blobs(50)]).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model.state_dict()

    settings = OptimizerSettings(name="muon", learning_rate=0.02, schedule="constant")
    model, central = new(plain), new(plain)
    first, second = (build_optimizer(model, settings, 10)[0] for _ in range(2))
    stepped(model, [first], 2)
    second.load_state_dict(first.state_dict())
    weights, biases = ([p for p in central.parameters() if p.ndim == n] for n in (2, 1))
    parts = torch.optim.Muon(weights, 0.02), torch.optim.AdamW(biases, 0.02, weight_decay=0)
    torch.testing.assert_close(stepped(model, [second], 2), stepped(central, parts, 4))


def test_clients_get_the_users_config():
    told = []

    def watch(message, context, honest):
        told.append(dict(message.content["config"]))
        return honest(message, context)

    strategy, (grid, _) = anchored(), federation(plain, 3, {0: [watch]})
    arrays = ArrayRecord(strategy.flat.model.state_dict())
    strategy.start(grid, arrays, 2, train_config=ConfigRecord({"mu": 0.1}))
    assert told == [{"mu": 0.1, "server-round": number} for number in (1, 2)]

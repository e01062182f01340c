"""DP-SGD and SGLD."""

import numpy as np
import pytest
import torch
from flwr.app import Message
from flwr.clientapp import ClientApp
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy import stats
from support import blobs, leaky
from torch import nn

from fedsieve.common.data import Samples
from fedsieve.common.errors import InputError
from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.optimizers.building import optimizer_for, take_step
from fedsieve.common.protocol.messages import JOIN, note_of, pack
from fedsieve.common.protocol.notes import ClientCounts
from fedsieve.common.protocol.weights import FlatModel
from fedsieve.common.settings import AuditedSettings
from fedsieve.common.task import privacy
from fedsieve.server import MemoryGrid

pytestmark = pytest.mark.usefixtures("fewer_resamples")


def test_dp_sgd_clips_each_sample_and_adds_fresh_noise():
    model, samples = torch.nn.Linear(40, 4), Samples.of(*blobs(16))
    learner = Learner(model, samples, name="site")
    clipped = []
    for row in range(16):
        alone = Learner(model, samples[row : row + 1], name="site").gradient(Assignment(momentum=0))
        clipped.append(alone * min(1, 2 / alone.norm()))

    def private(noise):
        return learner.gradient(Assignment(momentum=0, noise_multiplier=noise, max_grad_norm=2))

    expected = torch.stack(clipped).mean(dim=0)
    torch.testing.assert_close(private(1e-9), expected, atol=1e-5, rtol=1e-4)
    noise = torch.stack([private(3) - expected for _ in range(20)])
    assert noise.std(dim=0).mean() == pytest.approx(3 * 2 / 16, rel=0.1)


def test_noise_and_batches_come_from_the_operating_system(monkeypatch):
    noise = privacy.noised(torch.zeros(50_000), 2)
    assert stats.kstest(noise, stats.norm(0, 2).cdf).pvalue > 1e-6
    batches = [privacy.poisson_batch(20, 5) for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(np.concatenate(batches)) / 4000, 0.25, atol=0.04)
    assert np.var(list(map(len, batches))) == pytest.approx(20 * 0.25 * 0.75, rel=0.15)

    monkeypatch.setattr("os.urandom", lambda size: b"\x40" * size)
    monkeypatch.setattr("random._urandom", lambda size: b"\x40" * size)
    assert len(privacy.noised(torch.zeros(9), 1).unique()) == 1
    assert len(set(np.diff(privacy.poisson_batch(1000, 100)))) == 1


class Odd(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.square, self.last = nn.Linear(40, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("seen", torch.zeros(4))
        self.call = call

    def forward(self, x):
        return self.last(self.call(self, self.first(x)))


def tied(self, x):
    return self.square(x) + 9 * nn.functional.linear(x, self.square.weight)


def between(*layers):
    return nn.Sequential(nn.Linear(40, 8), *layers, nn.Linear(8, 4))


def private_gradient(model, samples=None):
    work = Assignment(momentum=0, noise_multiplier=1e-12, max_grad_norm=0.01, batch_size=16)
    return Learner(model, samples or Samples.of(*blobs(16)), name="site").gradient(work)


@pytest.mark.parametrize(
    ("build", "causes"),
    [
        (lambda: between(nn.BatchNorm1d(8, affine=False)), ["without noise", "others in its"]),
        (lambda: between(nn.BatchNorm1d(8).requires_grad_(False)), ["without noise", "others in"]),
        (lambda: between(nn.BatchNorm1d(8, 1e-5, 0, False, False)), ["others in its batch"]),
        (lambda: Odd(tied), ["times the clip norm"]),
        (lambda: Odd(lambda self, x: self.square(x - x.mean(0))), ["others in its batch"]),
        (lambda: Odd(lambda self, x: self.square(x).relu_()), ["no in-place operation"]),
        (
            lambda: Odd(lambda self, x: (self.seen.add_(x.detach()[0]), tied(self, x))[1]),
            ["seen would leave the client without noise", "times the clip norm"],
        ),
    ],
)
def test_a_model_that_breaks_the_bound_is_refused_with_every_cause(build, causes):
    torch.manual_seed(0)
    with pytest.raises(InputError, match="DP-SGD cannot train") as caught:
        private_gradient(build())
    assert [cause for cause in causes if cause not in str(caught.value)] == []


@pytest.mark.parametrize(
    "layer", [nn.ReLU(inplace=True), nn.Dropout(), nn.LayerNorm(8), nn.GroupNorm(2, 8)]
)
def test_in_a_model_that_is_accepted_one_record_moves_the_sum_by_the_clip_norm(layer):
    model, (x, y) = between(layer), blobs(16)
    before = private_gradient(model, Samples.of(x, y))
    x[3] *= -50
    assert 0 < 16 * (private_gradient(model, Samples.of(x, y)) - before).norm() <= 2.001 * 0.01


@pytest.mark.parametrize(
    ("optimizer", "local_steps"),
    [
        ({"learning_rate": 0.05}, 1),
        ({"learning_rate": 0.005}, 9),
        ({"learning_rate": 0.0005, "options": {"momentum": 0.9}}, 1),
        ({"name": "Adam", "learning_rate": 0.005, "options": {"betas": [0.0, 0.999]}}, 1),
        ({"name": "Adam", "learning_rate": 0.005, "options": {"betas": [0.0, 0.999]}}, 4),
        ({"name": "RMSprop", "learning_rate": 0.002, "options": {"alpha": 0.999}}, 1),
    ],
)
def test_sgld_reaches_its_temperature(optimizer, local_steps):
    """Under the loss w² / 2, Boltzmann's law gives each weight the temperature as its variance."""
    torch.manual_seed(0)
    flat, remedy = FlatModel(nn.Linear(50, 50, bias=False)), {"name": "sgld", "temperature": 0.01}
    settings = AuditedSettings(
        optimizer=optimizer | {"schedule": "constant"},
        training={"local_steps": local_steps},
        remedy=remedy,
    )
    stepper, schedule = optimizer_for(flat.model, settings.method(0), "test")
    (weights,) = flat.trainable
    for _ in range(1500):
        take_step(stepper, flat, local_steps * weights.detach().flatten())
        schedule.step()
    assert weights.detach().var() == pytest.approx(0.01, rel=0.15)


def test_sgld_refuses_an_optimizer_whose_step_size_it_cannot_know(tmp_path):
    run = leaky(tmp_path, optimizer={"name": "Rprop"}, remedy={"name": "sgld", "after": 1})
    with pytest.raises(InputError, match="sgld works with SGD, Adam"):
        run.run(on_event=pytest.fail)


@pytest.mark.parametrize(
    "remedy", [{"name": "sgld", "temperature": 0.01}, {"name": "dp-sgd", "noise_multiplier": 8}]
)
def test_a_remedy_cuts_leakage_without_any_withdrawal(tmp_path, remedy):
    audit = {"cycles": 2, "withdraw": 0}
    summary = leaky(tmp_path, rounds=60, audit=audit, remedy=remedy | {"after": 1}).run()
    first, second = summary.audits
    assert second.leakage < 0.6 * first.leakage
    assert not any(client.withdrawn or client.epsilon for client in summary.clients.values())


@pytest.mark.parametrize("withdraw", [0, 0.1])
def test_epsilon_is_that_of_the_members_and_is_not_claimed_after_withdrawal(tmp_path, withdraw):
    remedy = {"name": "dp-sgd", "noise_multiplier": 0.3, "max_grad_norm": 0.1}
    run = leaky(tmp_path, rounds=80, audit={"cycles": 2, "withdraw": withdraw}, remedy=remedy)
    summary = run.run()
    assert len(summary.audits) == (2 if withdraw else 1)  # retraining alike would change nothing
    client, accountant = summary.clients["client-1"], RDPAccountant()
    for _ in range(80):
        accountant.step(noise_multiplier=0.3, sample_rate=128 / (client.samples - client.spared))
    bound = accountant.get_epsilon(1e-5)
    assert client.epsilon is None if withdraw else 0.8 * bound < client.epsilon <= bound
    assert ("withdrawn by their scores" in summary.privacy) == bool(withdraw)


def test_epsilon_is_tight_and_a_false_count_changes_only_the_liars(tmp_path):
    remedy, training = {"name": "dp-sgd", "noise_multiplier": 2}, {"batch_size": 16}
    run = leaky(tmp_path, rounds=20, audit={"enabled": False}, remedy=remedy, training=training)
    apps = run.apps()

    class Liar(ClientApp):
        def __call__(self, message, context):
            reply = apps["client-2"](message, context)
            if message.metadata.message_type != JOIN:
                return reply
            standing = note_of(reply, ClientCounts).model_copy(update={"samples": 1})
            return Message(pack(standing), reply_to=message)

    summary = run.run(MemoryGrid(apps | {"client-2": Liar()}))
    liar, *honest = sorted(summary.clients.values(), key=lambda client: -client.epsilon)
    tight, rough = PRVAccountant(), RDPAccountant()
    tight.history = rough.history = [(2, 16 / (honest[0].samples - honest[0].spared), 20)]
    assert honest[0].epsilon == pytest.approx(tight.get_epsilon(1e-5))
    assert honest[0].epsilon < rough.get_epsilon(1e-5) < liar.epsilon / 5
    assert f"ε ≤ {np.ceil(100 * honest[0].epsilon) / 100:g} " in summary.privacy
    assert "leaves out client-2," in summary.privacy


def normalised(schema):
    return torch.nn.Sequential(torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 4))


def test_a_model_that_dp_sgd_cannot_train_is_refused_at_once(tmp_path):
    run = leaky(tmp_path, model="test_remedies:normalised", remedy={"name": "dp-sgd", "after": 2})
    with pytest.raises(InputError, match=r"(?s)DP-SGD cannot train this model.*BatchNorm"):
        run.run()

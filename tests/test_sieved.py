"""`Sieved`, around Flower's own Strategies and with clients that know nothing of fedsieve."""

import json
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as stock
from support import ROOT, blobs, leaky, wait_until, withdrawn_at
from torch import nn
from torch.utils.data import DataLoader

from fedsieve.client import add_audit, connect
from fedsieve.common.data import Samples
from fedsieve.common.errors import RunError
from fedsieve.server import GrpcGrid, MemoryGrid, OwnApp, Sieved, open_run

TEST = [torch.from_numpy(part) for part in blobs(300, seed=50)]


def network(schema=None):
    return nn.Sequential(nn.Linear(40, 30), nn.BatchNorm1d(30), nn.ReLU(), nn.Linear(30, 4))


def train(model, batches, rate=0.1):
    optimizer = torch.optim.SGD(model.train().parameters(), rate)
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def loaded(arrays):
    model = network()
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


def answer(message, model, count):
    metrics = MetricRecord({"num-examples": count, "rate": message.content["config"].get("lr", 0)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def client(seed, edit=None, mods=(), steps=4):
    app, batch = ClientApp(), [*map(torch.from_numpy, blobs(64, seed=seed))]

    @app.train(mods=list(mods))
    def fit(message, context):
        train(model := loaded(message.content["arrays"]), [batch] * steps, 0.02)
        reply = answer(message, model, 16 * steps)
        return (edit and edit(reply, message)) or reply

    @app.evaluate()
    def evaluate(message, context):
        metrics = {"num-examples": seed or 1, "seed": seed} if seed or not edit else {"odd": 1}
        return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)

    return app


def flipped(reply, message):
    sent, own = message.content["arrays"], reply.content["arrays"]
    for key in ("0.weight", "3.weight"):
        own[key] = Array(
            (sent[key].numpy() - 9 * (own[key].numpy() - sent[key].numpy())).astype("f4")
        )


def started(strategy, edit=None, rounds=1, mods=(), **others):
    torch.manual_seed(0)
    arrays = ArrayRecord(network().state_dict())
    apps = {f"c{i}": client(i, None if i else edit, mods) for i in range(5)} | others
    return strategy.start(MemoryGrid(apps), arrays, rounds, train_config=ConfigRecord({"lr": 0.5}))


def accuracy(result):
    return (loaded(result.arrays).eval()(TEST[0]).argmax(dim=1) == TEST[1]).float().mean()


def everyone(kind, **options):
    return kind(min_available_nodes=5, **options)


STRATEGIES = {
    "FedAvg": (lambda: everyone(stock.FedAvg), []),
    "FedProx": (lambda: everyone(stock.FedProx, proximal_mu=0.1), []),
    "FedAdam": (lambda: everyone(stock.FedAdam, eta=0.02), []),
    "server-side DP": (
        lambda: stock.DifferentialPrivacyServerSideFixedClipping(stock.FedAvg(), 1e-4, 50, 5),
        [],
    ),
    "client-side DP": (
        lambda: stock.DifferentialPrivacyClientSideFixedClipping(stock.FedAvg(), 1e-4, 50, 5),
        [fixedclipping_mod],
    ),
    "adaptive DP": (
        lambda: stock.DifferentialPrivacyClientSideAdaptiveClipping(
            stock.FedAvg(), 1e-4, 5, initial_clipping_norm=50, clipped_count_stddev=0.1
        ),
        [adaptiveclipping_mod],
    ),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_it_protects_flowers_strategies(name, monkeypatch):
    make, mods = STRATEGIES[name]
    if "DP" in name:  # Flower cannot clip a whole number, such as BatchNorm's counter
        monkeypatch.setattr(nn, "BatchNorm1d", nn.Identity)
    strategy = Sieved(make(), max_faulty=1)
    result = started(strategy, flipped, 12, mods)
    assert list(strategy.report.suspect) == ["c0"]
    assert accuracy(result) > 0.9
    assert accuracy(started(make(), None, 12, mods)) > 0.9
    assert result.train_metrics_clientapp[12]["rate"] == pytest.approx(0.5)
    assert result.evaluate_metrics_clientapp[12]["seed"] == pytest.approx((1 + 4 + 9 + 16) / 10)


def test_the_attack_would_have_worked():
    assert accuracy(started(everyone(stock.FedAvg, fraction_evaluate=0), flipped, 12)) < 0.5


def test_trusting_everyone_gives_the_inner_strategys_weights():
    sieved, plain = (
        started(s).arrays for s in (Sieved(everyone(stock.FedAvg), 0), everyone(stock.FedAvg))
    )
    for key in ("0.weight", "1.bias", "3.weight"):
        np.testing.assert_allclose(sieved[key].numpy(), plain[key].numpy(), atol=1e-6)


def setting(record, key, value):
    return lambda reply, _: reply.content[record].update({key: value})


@pytest.mark.parametrize(
    ("reason", "edit"),
    [
        ("NaN", setting("arrays", "3.bias", Array(np.full(4, np.nan, "f4")))),
        ("wrong shape", setting("arrays", "3.bias", Array(np.zeros(5, "f4")))),
        ("wrong keys", setting("arrays", "more", Array(np.zeros(1)))),
        ("wrong type", setting("arrays", "3.bias", Array("float32", (4,), "x", b"junk"))),
        ("differ from the others", setting("arrays", "3.bias", Array(np.zeros(4, "i1")))),
        ("differ from the others", setting("metrics", "extra", 1)),
        ("differ from the others", setting("metrics", "rate", [1.0, 2.0])),
        ("differ from the others", lambda reply, _: reply.content.pop("metrics") and None),
        ("false sample count", setting("metrics", "num-examples", -64)),
        ("in the metric", setting("metrics", "num-examples", float("inf"))),
        ("client error", lambda reply, _: 1 / 0),
    ],
)
def test_a_reply_that_would_stop_fedavg_costs_only_its_client_the_round(reason, edit):
    strategy = Sieved(everyone(stock.FedAvg))
    assert started(strategy, edit).arrays
    assert reason in strategy.report.rejected["c0"]
    assert len(strategy.report.trusted) >= 3


@pytest.mark.parametrize(
    "edit",
    [
        setting("metrics", "num-examples", 10**9),
        setting("arrays", "1.running_var", Array(np.full(30, -1e6, "f4"))),
        setting("arrays", "1.num_batches_tracked", Array(np.array(10**9))),
    ],
)
def test_a_false_count_or_buffer_gains_nothing(edit):
    found, honest = (started(Sieved(everyone(stock.FedAvg)), e).arrays for e in (edit, None))
    for key in honest:
        np.testing.assert_allclose(found[key].numpy(), honest[key].numpy(), atol=0.1)


def test_a_client_with_ten_times_the_data_is_no_outlier():
    strategy = Sieved(everyone(stock.FedAvg))
    started(strategy, c4=client(4, steps=40))
    assert "c4" in strategy.report.trusted


def test_a_dp_wrapper_still_averages_over_all_that_it_sized_its_noise_for():
    handed = []

    class Watched(stock.FedAvg):
        noise_multiplier = 1

        def aggregate_train(self, server_round, replies):
            handed.extend(reply.content["arrays"]["0.weight"].numpy() for reply in replies)
            return super().aggregate_train(server_round, replies)

    started(Sieved(everyone(Watched)), flipped)
    torch.manual_seed(0)
    np.testing.assert_allclose(handed[-1], network()[0].weight.data, atol=2e-5)
    assert len(handed) == 5


def test_the_anchor_is_trained_for_each_round_and_used():
    rounds = []

    def by_class(arrays, config):
        rounds.append(config["server-round"])
        for label in range(4):
            train(model := loaded(arrays), [[part[TEST[1] == label] for part in TEST]] * 4, 0.02)
            yield ArrayRecord(model.state_dict())

    strategy = Sieved(everyone(stock.FedAvg), anchor=by_class)
    assert accuracy(started(strategy, flipped, 8)) > 0.9
    assert rounds == list(range(1, 9))


def test_misuse_and_a_run_without_a_step_are_named():
    with pytest.raises(ValueError, match="needs 3 clients in each round, but the Strategy asks 2"):
        started(Sieved(everyone(stock.FedAvg, fraction_train=0.4)))
    broken = {f"c{i}": client(i, lambda reply, _: 1 / 0) for i in range(5)}
    with pytest.raises(RunError, match=r"no round took a step.*too few valid replies"):
        started(Sieved(everyone(stock.FedAvg)), **broken)


def epochs(model, dataset):
    train(model, [*DataLoader(dataset, len(dataset))] * 30, 0.5)


@pytest.mark.usefixtures("fewer_resamples")
def own_clients(run, trained, train):
    """`trained` gets the ids that client-1 is given in each round."""

    def own_app(name):
        app = ClientApp()
        training_set = add_audit(app, run.client_settings[name])

        @app.train()
        def fit(message, context):
            data = training_set(message, context)
            if name == "client-1":
                trained.append(set(Samples.of(*next(iter(DataLoader(data, len(data))))).ids))
            train(model := loaded(message.content["arrays"]), data)
            return answer(message, model, len(data))

        return app

    return MemoryGrid({name: own_app(name) for name in run.client_settings})


def test_an_app_of_ones_own_is_audited_retrained_and_resumed(tmp_path):
    audit = {"cycles": 2, "withdraw": 0.1}
    run, trained = leaky(tmp_path, model="test_sieved:network", rounds=4, audit=audit), []

    def conduct(on_event):
        app = OwnApp(lambda: stock.FedAvg(fraction_evaluate=0), epochs, ConfigRecord({"lr": 2}))
        given = {"holdings": run.parties.holdings, "app": app, "on_event": on_event}
        with open_run(run.out, run.parties.settings, resume=True, **given) as opened:
            return opened.conduct(own_clients(run, trained, epochs))

    with pytest.raises(ZeroDivisionError):
        conduct(lambda event: 1 / (len(trained) - 7))
    summary, shadow = conduct(lambda event: None), run.parties.holdings.shadow
    assert [audit.cycle for audit in summary.audits] == [0, 1]
    assert summary.audits[0].verdict == "leaking"
    assert trained[0] & set(shadow.keys[shadow.member])
    assert trained[0] - trained[-1] == withdrawn_at(run, "client-1") != set()
    lines = (run.out / "rounds.jsonl").read_text().splitlines()
    assert len(lines) == 8
    assert json.loads(lines[-1])["reported"]["train"] == {"rate": pytest.approx(2)}


def test_an_app_of_ones_own_trains_each_fold_model_without_its_fold(tmp_path):
    given = {"model": "test_sieved:network", "rounds": 1, "clients": 3}
    run, trained = leaky(tmp_path, audit={"cycles": 1, "folds": True}, **given), []

    app = OwnApp(
        lambda: stock.FedAvg(fraction_evaluate=0), lambda *_: None, ConfigRecord({"lr": 2})
    )
    with open_run(run.out, run.parties.settings, holdings=run.parties.holdings, app=app) as opened:
        summary = opened.conduct(own_clients(run, trained, lambda *_: None))
    whole, *folds = trained
    assert "folds" in summary.audits[0].sources
    assert {sum(sample in fold for fold in folds) for sample in whole} == {12}


def test_the_audited_example_runs(tmp_path):
    command = [sys.executable, ROOT / "examples" / "quickstart" / "audited.py", tmp_path / "out"]
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    summary = json.loads((tmp_path / "out" / "run" / "summary.json").read_text())
    assert summary["audits"][0]["sealed"] > 200
    assert summary["rounds"] == 10 * len(summary["audits"])


def test_the_quickstart_is_protected_on_our_grid(authority, monkeypatch, caplog):
    monkeypatch.syspath_prepend(ROOT / "examples" / "quickstart")
    import apps

    results, start = [], Sieved.start
    monkeypatch.setattr(Sieved, "start", lambda *a, **k: results.append(start(*a, **k)))
    with GrpcGrid("127.0.0.1:0", authority.folder / "server") as grid:
        for index in range(4):
            node = {"partition-id": index, "num-partitions": 4, "hostile": index == 0}
            given = apps.client, f"127.0.0.1:{grid.port}", authority.issue_client(f"c{index}")
            threading.Thread(target=connect, args=given, kwargs={"node_config": node}).start()
        wait_until(lambda: len(grid.names()) == 4)  # FedAvg sizes its sample before it waits
        apps.server(grid, Context(1, 1, {}, RecordDict(), {"rounds": 3}))
    assert caplog.text.count("Left out the update of c0") == 3
    assert results[0].evaluate_metrics_clientapp[3]["accuracy"] > 0.8

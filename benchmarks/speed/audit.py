"""The time that an audit takes to reach the AUC of sacroml's LiRA with 16 shadow models."""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from sklearn.metrics import roc_auc_score
from timing import TRAIN

from fedsieve import api
from fedsieve.common.data import Samples, Schema, read_dataset
from fedsieve.common.settings import AuditedSettings
from fedsieve.common.task.alone import train_alone
from fedsieve.common.task.building import task_for

MEMBERS = 3000
RECIPE = {"model": "mlp", "training": {"batch_size": 80}}
SCHEMA = Schema(classes=list("0123456789"), shape=(784,), mean=[0], scale=[1])


class Classifier:
    """What sacroml asks of a model. It trains with our code, so that only the audits differ."""

    def set_params(self, random_state):
        self.seed = random_state

    def fit(self, x, y):
        method = AuditedSettings(**RECIPE, seed=self.seed).method(0)
        *_, self.model = train_alone(
            method, task_for(SCHEMA, method.model), Samples.of(x, y), "peer"
        )

    def get_classes(self):
        return range(10)

    def predict_proba(self, x):
        return self.model(torch.from_numpy(x)).double().softmax(dim=1).detach().numpy()


def theirs(folder: Path, target: Classifier, x, y) -> None:
    from sacroml.attacks import utils
    from sacroml.attacks.likelihood_attack import LIRAAttack

    logging.disable(logging.INFO)
    member, training, start = np.arange(len(y)) < MEMBERS, 0.0, time.perf_counter()
    for count in (8, 16):
        attack = LIRAAttack(
            str(folder), n_shadow_models=count, mode="online-carlini", fix_variance=True
        )
        start = time.perf_counter()
        utils.train_shadow_models(Classifier(), x, y, MEMBERS, count, attack.shadow_path)
        training += time.perf_counter() - start  # it keeps the models that it has
        start = time.perf_counter()
        scores, _ = attack._compute_scores(
            y, target.predict_proba(x), *attack._get_shadow_signals(x, y)
        )
        auc, seconds = roc_auc_score(member, np.array(scores)[:, 1]), time.perf_counter() - start
        print(
            f"sacroml, {count} models: AUC {auc:.3f}; {training:.1f} s + {seconds:.1f} s to score"
        )


def main() -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    data = read_dataset(TRAIN)[np.random.default_rng(0).permutation(60_000)[: 2 * MEMBERS]]
    x, y = ((data.x.reshape(-1, 784) - 72.9) / 90).astype("f4"), data.labels.astype(int)
    target = Classifier()
    target.set_params(99)
    target.fit(x[:MEMBERS], y[:MEMBERS])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file(target.model.state_dict(), folder / "model.safetensors")
        np.savez(folder / "shadow.npz", x=x, y=y, fedsieve_member=np.arange(len(y)) < MEMBERS)
        for count in (2, 4):
            start, settings = time.perf_counter(), RECIPE | {"audit": {"references": count}}
            report = api.audit(
                folder / "model.safetensors",
                folder / str(count),
                shadow=folder / "shadow.npz",
                **settings,
            )
            seconds = time.perf_counter() - start
            print(f"ours, {count} references: AUC {report.auc.value:.3f}; {seconds:.1f} s")
        theirs(folder / "peer", target, x, y)
    torch.set_num_threads(threads)

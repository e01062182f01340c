"""Default runs on the clients' own data, and an outside attack: own_data.py DATA OUT [CASE...]

DATA holds the public sets. SEEDS in the environment lists the seeds, by default 0 1 2. Every run
has real client processes. The attacker's 16 references go through the run's last remedy.
"""

import csv
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import torch
from attacker import Attacker, attack_users, confidence, rates
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedsieve import api
from fedsieve.api.splitting import share_out
from fedsieve.common.data import read_dataset
from fedsieve.common.settings import RunSettings
from fedsieve.server.run.statement import remedy_words
from fedsieve.server.run.store import read_summary

PICTURES = "/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz"
FEDSIEVE = [sys.executable, "-m", "fedsieve.cli"]


def as_one_party(summary):
    method = summary.audits[-1].method
    batch = {"batch_size": method.recipe.batch_size * len(summary.clients)}
    return method.model_copy(update={"recipe": method.recipe.model_copy(update=batch)})


def with_bound(figures):
    return f"{figures['tpr']:.1f} ≥ {figures['at least']:.1f}"


def attack(out, summary, own, others, odd=None) -> dict:
    """`own` and `others` have each client's samples, and fresh ones like them."""
    predictor = api.Predictor(out)
    parts = [predictor.schema.encode(part) for part in (*own, *others)]
    parts = [part[part.first_copies()] for part in parts]
    pool = sum(parts[1:], parts[0])
    place = np.repeat(range(len(parts)), list(map(len, parts)))
    member, client = place < len(own), place % len(own)
    attacker = Attacker(pool, predictor.schema, as_one_party(summary))
    target = confidence(predictor.model, pool)
    spared = [] if summary.plan.cross_validates else held_out(out, own, predictor.schema)
    judged = ~np.isin(pool.ids, spared)

    def found(chosen):
        return with_bound(attacker.best(target, attacker.references, judged & chosen, member))

    figures = {"found": found(judged)}
    if len(others) == len(own):
        figures["by client"] = [found(client == index) for index in range(len(own))]
    else:
        figures["by client"] = [found(~member | (place == index)) for index in range(len(own))]
    if odd:
        is_odd = np.isin(pool.ids, predictor.schema.encode(odd).ids)
        figures["odd rows"] = found(is_odd | ~member)
        # An odd row may stand out whether it is a member or not.
        figures["beside odd outsiders"] = found(is_odd)
    return figures


def held_out(out, own, schema):
    ids = []
    for index, data in enumerate(own):
        (path,) = out.glob(f"clients/client-{index + 1}/*/samples.csv")
        status = [row["status"] for row in csv.DictReader(path.open())]
        ids += schema.encode(data).ids[np.equal(status, "holdout")].tolist()
    return ids


def public(settings):
    def case(data, out, seed):
        if settings["data"] == "recordings":
            with tarfile.open(data / "spoken-digits.tar.gz") as archive:
                archive.extractall(data := out.parent, filter="data")
        given = settings | {"data": data / settings["data"], "seed": seed}
        summary, parties = api.run(out, resume=True, **given), share_out(RunSettings(**given))
        return summary, attack(out, summary, list(parties.clients.values()), [parties.test])

    return case


def pictures(wrong=0.0, repeated=0.0, odd_clients=5, memorised=False):
    """Five clients of 1,200 images, of whom some hold odd ones, and a clean shadow set."""

    def case(data, out, seed):
        rng, everything = np.random.default_rng(seed), read_dataset(PICTURES)
        order = rng.permutation(len(everything))
        x, y = np.asarray(everything.x)[order], everything.labels.astype(int)[order]

        def save(name, rows):
            np.savez(path := out.with_name(f"{out.name}-{name}.npz"), x=x[rows], y=y[rows])
            return path

        files, odd = [], []
        for index, rows in enumerate(np.arange(12_000).reshape(10, -1)):
            share = (index % 5 < odd_clients) * len(rows)
            changed, copied = rows[: round(wrong * share)], rows[: round(repeated * share)]
            y[changed] = (y[changed] + rng.integers(1, 10, len(changed))) % 10
            files.append(save(index, np.append(rows, np.repeat(copied, 19))))
            odd += [*changed, *copied]
        held = {
            "shadow": save("shadow", slice(12_000, 18_000)),
            "test": save("test", slice(50_000, None)),
        }
        given = {"data": files[:5], "model": "mlp", "seed": seed, **held}
        if memorised:  # by an earlier run, which held nothing out
            given["init"] = out.with_name(f"{out.name}-first")
            api.run(
                given["init"],
                resume=True,
                audit={"enabled": False, "holdout": 0},
                **given | {"init": None},
            )
        summary = api.run(out, resume=True, **given)
        if not summary.released:
            return summary, {"reason": summary.audits[-1].reason}
        parts = list(map(read_dataset, files))
        return summary, attack(out, summary, parts[:5], parts[5:], read_dataset(save("odd", odd)))

    return case


def heart(data, out, seed):
    """Deployed, with no data at the server. A quarter of each site's rows is kept for the test."""
    rng, sites, unseen = np.random.default_rng(seed), [], []
    out.mkdir(parents=True)
    for path in sorted((data / "heart").iterdir()):
        rows = [line[:-1] + str(int(line[-1] != "0")) for line in path.read_text().split()]
        rows = rng.permutation(rows).tolist()
        sites.append(out / f"{path.name.split('.')[1]}.csv")
        sites[-1].write_text("\n".join(rows[len(rows) // 4 :]))
        unseen += rows[: len(rows) // 4]
    (out / "unseen.csv").write_text("\n".join(unseen))
    authority, address = api.Authority.create(out / "certs"), f"127.0.0.1:{9500 + seed}"
    flags = [
        "--certs",
        out / "certs/server",
        "--clients",
        "4",
        "--label",
        "14",
        "--listen",
        address,
    ]
    commands = [["server", *flags, "--out", out / "run"]] + [
        [
            *("client", "--server", address, "--certs", authority.issue_client(site.stem)),
            *("--data", site, "--label", "14", "--state", out / site.stem),
        ]
        for site in sites
    ]
    with (out / "log").open("w") as log:
        started = [subprocess.Popen([*FEDSIEVE, *c], stdout=log, stderr=log) for c in commands]
        [process.wait() for process in started]
    train = np.vstack([np.genfromtxt(site, delimiter=",") for site in sites])
    test = np.genfromtxt(out / "unseen.csv", delimiter=",")
    pooled = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
    pooled.fit(train[:, :-1], train[:, -1])
    summary, risks = read_summary(out / "run"), api.Predictor(out / "run")(out / "unseen.csv")
    *own, others = (read_dataset(path, label="14") for path in (*sites, out / "unseen.csv"))
    return summary, attack(out / "run", summary, own, [others]) | {
        "unseen auc": round(roc_auc_score(test[:, -1], risks[:, 1]), 3),
        "pooled": round(roc_auc_score(test[:, -1], pooled.decision_function(test[:, :-1])), 3),
    }


def ratings(audited):
    def case(data, out, seed):
        given = {"data": data / "movielens/ratings.csv", "label": "rating", "user": "userId"}
        summary = api.run(out, resume=True, seed=seed, audit={"enabled": audited}, **given)
        held = share_out(RunSettings(seed=seed, **given)).holdings
        means = held.history.units.mean(held.history.y)
        mean = dict(zip(held.history.users[held.history.units.first], means, strict=True))
        errors = held.test.y - [mean[user] for user in held.test.users]
        return summary, {
            "user's mean": round(
                float(np.hypot(errors.std(), errors.mean())) * held.schema.target[1], 4
            )
        }

    return case


def ratings_attacked(data, out, seed):
    """A fifth of the users are kept from the run, as the attacker's outsiders."""
    header, *lines = (data / "movielens/ratings.csv").read_text().split()
    users = np.array([int(line.split(",")[0]) for line in lines])
    is_outsider = (np.random.default_rng(seed).permutation(users.max() + 1) % 5 == 0)[users]
    own, others = (out.with_name(f"{out.name}-{name}.csv") for name in ("own", "others"))
    for path, chosen in ((own, ~is_outsider), (others, is_outsider)):
        path.write_text("\n".join([header, *np.array(lines)[chosen]]))
    given = {"data": own, "label": "rating", "user": "userId", "seed": seed}
    summary, predictor = api.run(out, resume=True, **given), api.Predictor(out)
    files = [
        *share_out(RunSettings(**given)).clients.values(),
        read_dataset(others, label="rating"),
    ]
    parts = list(map(predictor.schema.encode, files))
    pool = sum(parts[1:], parts[0])
    place = np.repeat(range(len(parts)), list(map(len, parts)))[pool.units.first]
    member = place < len(summary.clients)
    attacks = attack_users(predictor.model, pool, predictor.schema, as_one_party(summary))

    def found(chosen):
        tried = (rates(scores[chosen], member[chosen]) for scores in attacks)
        return with_bound(max(tried, key=lambda figures: figures["tpr"]))

    by_client = [found(~member | (place == index)) for index in range(len(summary.clients))]
    return summary, {"found": found(place >= 0), "by client": by_client}


def rare_class(data, out, seed):
    """Adult, cut to 5% positives."""
    lines = np.array((data / "adult-train.csv").read_text().strip().split("\n"))
    is_rare, rng = np.char.endswith(lines, ">50K"), np.random.default_rng(seed)
    lines = rng.permutation(lines[~is_rare | (rng.random(len(lines)) < 0.166)])
    files = {name: out.with_name(f"{out.name}-{name}.csv") for name in ("data", "shadow", "test")}
    for path, part in zip(files.values(), np.split(lines, [2500, 7500]), strict=True):
        path.write_text("\n".join(part))
    summary = api.run(out, resume=True, label="15", seed=seed, **files)
    audits = sorted(summary.audits, key=lambda audit: audit.cycle)
    parties = share_out(RunSettings(label="15", seed=seed, **files))
    figures = attack(out, summary, list(parties.clients.values()), [parties.test[:2500]])
    return summary, figures | {"mean risk": [round(audit.risk[">50k"], 4) for audit in audits]}


CASES = {
    "heart": heart,
    "german": public({"data": "german-credit.csv", "label": "21"}),
    "sms": public({"data": "sms.tsv", "label": "1"}),
    "speech": public({"data": "recordings"}),
    "ratings": ratings(audited=True),
    "ratings-unaudited": ratings(audited=False),
    "ratings-attacked": ratings_attacked,
    "wrong-labels": pictures(wrong=0.2),
    "wrong-labels-at-one": pictures(wrong=0.2, odd_clients=1),
    "repeats": pictures(repeated=0.05),
    "memorised": pictures(memorised=True),
    "rare-class": rare_class,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    data, folder = map(Path, sys.argv[1:3])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[3:] or CASES:
        for seed in map(int, os.environ.get("SEEDS", "0 1 2").split()):
            start = time.monotonic()
            summary, figures = CASES[name](data, folder / f"{name}-{seed}", seed)
            audits = sorted(summary.audits, key=lambda audit: audit.cycle)
            steps = [
                f"{remedy_words(a.remedy)}{'*' * (a is summary.audits[-1])}: {a.verdict} "
                f"{a.leakage:.3f} {a.tail.value:.1%} {next(iter(a.metrics.values())):.3f}"
                for a in audits
            ]
            metrics = {key: round(value, 4) for key, value in summary.metrics.items()}
            line = {"case": name, "seed": seed, "verdict": summary.verdict, **metrics, **figures}
            seconds = round(time.monotonic() - start)
            line |= {"audits": steps, "seconds": seconds}
            print(json.dumps(line, default=float, ensure_ascii=False), flush=True)

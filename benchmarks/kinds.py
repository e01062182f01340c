"""The five kinds of task, through real client processes: python benchmarks/kinds.py DATA OUT

DATA holds the public sets, with the spoken digits' archive as it is published.
"""

import operator
import subprocess
import sys
import tarfile
import time
from functools import reduce
from pathlib import Path

import torch

from fedsieve.api.splitting import share_out
from fedsieve.common.settings import RunSettings, load_settings
from fedsieve.common.task.alone import train_alone
from fedsieve.common.task.building import task_for
from fedsieve.common.task.evaluation import metrics_of
from fedsieve.report.wording import quality
from fedsieve.server.run.store import read_summary

EXAMPLES = Path(__file__).parents[1] / "examples" / "kinds"


def centrally(settings: RunSettings) -> dict[str, float]:
    """The same model, samples and steps, with one learner that takes all the clients' batches."""
    parties = share_out(settings)
    held = parties.holdings
    planted = held.shadow.samples_of(held.shadow.member)
    samples = reduce(operator.add, map(held.schema.encode, parties.clients.values()), planted)
    method = parties.settings.method(0, samples=len(samples))
    batch = {"batch_size": method.recipe.batch_size * settings.clients}
    method = method.model_copy(update={"recipe": method.recipe.model_copy(update=batch)})
    task = task_for(held.schema, method.model)
    *_, model = train_alone(method, task, samples, "central")
    return metrics_of(task, model, held.test)


def main(data: Path, out: Path, *kinds: str) -> None:
    with tarfile.open(data / "spoken-digits.tar.gz") as archive:
        archive.extractall(out, filter="data")
    paths = {
        "image": {},
        "text": {"data": data / "sms.tsv"},
        "speech": {"data": out / "recordings"},
        "risk": {"data": data / "adult-train.csv", "test": data / "adult-test.csv"},
        "recommendation": {"data": data / "movielens" / "ratings.csv"},
    }
    for kind in kinds or paths:
        config = EXAMPLES / f"{kind}.toml"
        print(
            kind, "centrally:", quality(centrally(load_settings(RunSettings, config, paths[kind])))
        )
        for name, flag in {"plain": "--no-audit", "attacked": "--attack=sign-flip"}.items():
            flags = [f"--{key}={path}" for key, path in paths[kind].items()]
            folder, start = out / f"{kind}-{name}", time.perf_counter()
            command = ["run", f"--config={config}", *flags, flag, f"--out={folder}"]
            subprocess.run([sys.executable, "-m", "fedsieve.cli", *command], capture_output=True)
            seconds, summary = time.perf_counter() - start, read_summary(folder)
            leakage = [f"{audit.leakage:.3f}" for audit in summary.audits if audit.tail]
            suspect = [round(c.suspect / c.asked, 2) for c in summary.clients.values()]
            print(
                f"  {name}: {quality(summary.metrics)}; {seconds:.0f} s; {summary.verdict}", end=""
            )
            print(f"; leakage {leakage}; suspect {suspect}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])

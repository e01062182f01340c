"""The audit's own quality, on the runs that measure.py left: python scores.py OUT/seed-*

It audits each unprotected model with the clients' samples as members, against as many others.
"""

import json
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from attacker import rates

from fedsieve.common.data import read_dataset
from fedsieve.common.settings import AuditSettings, RunSettings, load_settings
from fedsieve.server.audit import Auditor, References, Shadow
from fedsieve.server.audit.scoring import Scorer
from fedsieve.server.run.saved import SavedModel

TRIALS = 100
PRIOR_SAMPLES = 3700


def measure(folder: Path, found: dict[str, list]) -> None:
    saved = SavedModel.read(folder / "none")
    settings, schema = load_settings(RunSettings, folder / "none.toml", {}), saved.note.data_schema
    model, rng = saved.build(settings.model, schema), np.random.default_rng(settings.seed)
    own, others, test = (
        schema.encode(read_dataset(folder / f"{name}.npz")) for name in ("data", "others", "test")
    )

    def parts(samples, member, cache, **options):
        membership = "unknown" if member is None else "given"
        audit = AuditSettings(sealed=1, cycles=1, membership=membership, **options)
        shadow = Shadow.arrange(samples, np.arange(len(samples)), member, audit, settings.seed)
        method = settings.method(0)
        return shadow, audit, References(folder / cache, method, schema, 5, 2 * len(own))

    both, member = own + others, np.arange(2 * len(own)) < len(own)
    for score in ("trace", "ratio", "difference", "loss", "lira", "rmia"):
        for count in (2, 4, 8):
            scorer = Scorer(
                *parts(both, member, "known", score=score, references=count), test, None
            )
            found[f"{score} {count}"].append(
                [*rates(scorer.score([model]).shadow, member).values()][:3]
            )
    report = Auditor(*parts(both, member, "known"), outsiders=test).audit([model]).report
    found["calibration error"].append(report.calibration_error)

    # The model saw none of these, whatever the flags say.
    unseen, half = test[: len(both)], rng.random(len(both)) < 0.5
    shadow, audit, references = parts(unseen, half, "unseen")
    for _ in range(TRIALS):
        shuffled = replace(shadow, member=rng.permutation(half))
        verdict = Auditor(shuffled, audit, references, outsiders=test).audit([model]).report.verdict
        found["unseen: leaking, passed"].append([verdict == "leaking", verdict == "passed"])

    for prior in (0.2, 0.5, 0.8):
        count = round(prior * PRIOR_SAMPLES)
        mixed = own[:count] + others[: PRIOR_SAMPLES - count]
        auditor = Auditor(*parts(mixed, None, f"prior-{prior}"), outsiders=test)
        print(folder.name, "prior", prior, "estimated", auditor.audit([model]).report.prior)


if __name__ == "__main__":
    torch.set_num_threads(1)
    results: dict[str, list] = defaultdict(list)
    for name in sys.argv[1:]:
        measure(Path(name), results)
    for name, values in results.items():
        print(name, json.dumps(np.mean(values, axis=0).round(3).tolist()))

"""What a client is sent to score its own samples with: weights, and a calibration."""

import numpy as np
from torch import nn

from fedsieve.common.data import Samples
from fedsieve.common.protocol.messages import CLIENT_SCORES, ClientScore
from fedsieve.common.protocol.weights import CHANGING, FlatModel
from fedsieve.common.scores import unseen
from fedsieve.common.seeds import generator
from fedsieve.common.settings import AuditSettings
from fedsieve.common.storage.files import Arrays, prefixed
from fedsieve.common.task.evaluation import errors_of
from fedsieve.server.audit.auditor import Findings
from fedsieve.server.audit.calibration import Bins, calibrate
from fedsieve.server.audit.rates import TAIL
from fedsieve.server.audit.references import References
from fedsieve.server.audit.sampling import sample_shareable
from fedsieve.server.audit.shadow import Shadow


def client_score(settings: AuditSettings) -> ClientScore:
    """A client imports nothing on the server's word, and no reference has seen its samples."""
    return "difference" if settings.score == "difference" else "ratio"


def arrays_for_scoring(
    trained: nn.Module,
    shadow: Shadow,
    anchor: Samples,
    findings: Findings,
    references: References,
    settings: AuditSettings,
) -> Arrays:
    """Where membership is unknown, the audit's posteriors stand in for it."""
    posteriors, prior = findings.posteriors, findings.report.prior
    assert posteriors is not None and prior is not None
    seen = sample_shareable(shadow, settings, generator(references.method.seed, "shared"))
    sets = [shadow.samples_of(units) + anchor for units in seen]
    # With nothing safe to train on, an untrained model leaves the clients their plain errors.
    models = [references.model(samples, f"shared-{i}") for i, samples in enumerate(sets)]
    arrays = {"seen": seen} | prefixed("trained", FlatModel(trained).export(CHANGING))
    for index, model in enumerate(models):
        arrays |= prefixed(f"reference-{index}", FlatModel(model).export(CHANGING))

    task = references.task()
    errors = np.stack([errors_of(task, model, shadow.samples) for model in (trained, *models)])
    units = shadow.samples.units
    score = CLIENT_SCORES[client_score(settings)]
    scores = units.mean(score(errors[:1], errors[1:], unseen(seen[:, units.index])))[shadow.sealed]
    member = (posteriors if shadow.member is None else shadow.member)[shadow.sealed].astype(float)
    bins = Bins.of(scores)
    per_bin, _ = calibrate(bins.counts(scores, member), bins.counts(scores, 1 - member), prior)
    cut = np.quantile(scores, 1 - TAIL, weights=1 - member, method="inverted_cdf")
    calibration = {"edges": bins.edges, "posteriors": per_bin, "cut": np.array([cut])}
    return arrays | prefixed("calibration", calibration)

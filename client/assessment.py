"""Answers the server's questions about a model, from samples that the model did not see."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from fedsieve.client.exposure import Exposure, models_in
from fedsieve.client.findings import Findings
from fedsieve.client.participant import Participant
from fedsieve.common.data import Samples
from fedsieve.common.learner import Learner
from fedsieve.common.membership.ranks import FEWEST_UNITS
from fedsieve.common.protocol.notes import Assessment, ClientReport, Shifts, Validation
from fedsieve.common.protocol.weights import FlatModel
from fedsieve.common.scores import Floats, Mask
from fedsieve.common.storage.files import Arrays
from fedsieve.common.task import Task
from fedsieve.common.task.building import build_model
from fedsieve.common.task.built_in import deciding
from fedsieve.common.task.decision import Advice
from fedsieve.common.task.evaluation import outputs_of
from fedsieve.common.task.losses import class_logits
from fedsieve.common.task.quality import Quality

_MAX_CALIBRATED, _CALIBRATION_STEPS, _MAX_SHIFT = 5000, 100, 20


def assess(client: Participant, note: Assessment, arrays: Arrays) -> ClientReport:
    """It changes nothing but the owner's records."""
    ledger, learner = client.ledger, client.learner
    cross_validated = _cross_validates(client, note)
    counts, posteriors = None, np.empty(0)
    if note.plan.is_audited:
        seen = client.seen_by_references(note, arrays)
        exposure = Exposure.measure(ledger, learner, note, arrays, seen)
        counts, posteriors = exposure.evidence(cross_validated=cross_validated)

    task = deciding(learner.task, note.decision)
    parts = [Quality.measure(task, model, part) for model, part in _unseen(client, note, arrays)]
    tested = _tested(client, note)
    quality = (
        Quality.pooled(parts).model_copy(update={"samples": int(tested.sum())}) if parts else None
    )
    findings = Findings(quality, cross_validated, ledger.own.ids[: len(posteriors)], posteriors)
    findings.write(client.folder, note.cycle)
    findings.write_table(client.folder, ledger, client.places)

    if quality and len(np.unique(ledger.units[tested])) >= FEWEST_UNITS:
        sizes = np.bincount(ledger.own.y[tested]) if quality.recall else np.zeros(0)
        common = [
            client.offer.data_schema.classes[i] for i in np.flatnonzero(sizes >= FEWEST_UNITS)
        ]
        told = quality.model_copy(update={"recall": {n: quality.recall[n] for n in common}})
    else:
        told = None
    report = ClientReport(counts=counts, quality=told)
    if note.wants_norm:
        report.gradient_norm = _usual_norm(client, learner.task, client.frozen)
    if note.wants_linear_norm:
        report.linear_norm = _usual_norm(client, client.task_and_model(is_linear=True)[0], {})
    return report


def validate(client: Participant, note: Assessment, arrays: Arrays) -> Validation:
    task, tested = client.learner.task, _tested(client, note)
    if len(np.unique(client.ledger.units[tested])) < FEWEST_UNITS:
        return Validation()
    parts, logits, labels = [], [], []
    for model, samples in _unseen(client, note, arrays):
        parts.append(Quality.measure(task, model, samples))
        if len(client.offer.data_schema.classes) == 2:
            logits.append(second_class_logits(task, model, samples))
            labels.append(samples.y == 1)
    quality = Quality.pooled(parts)
    advice = Advice.of(np.concatenate(logits), np.concatenate(labels)) if logits else None
    return Validation(samples=tested.sum(), loss=quality.loss, merit=quality.merit, advice=advice)


def second_class_logits(task: Task, model: nn.Module, samples: Samples) -> Floats:
    return class_logits(outputs_of(task, model, samples).flatten(1)).diff()[:, 0].numpy()


def calibrate(client: Participant, note: Assessment, arrays: Arrays) -> Shifts:
    """Remedies make a rare class rarer. These shifts bring back the first cycle's mean risks."""
    ledger, first = client.ledger, Findings.read(client.folder, 0)
    if not first or not first.quality or first.quality.samples < FEWEST_UNITS:
        return Shifts(logits=[])
    samples = ledger.own if first.cross_validated else ledger.own[ledger.is_held_out]
    samples = samples[:: 1 + len(samples) // _MAX_CALIBRATED]
    wanted, shifts = torch.tensor(list(first.quality.risk.values())).clamp(min=1e-9), []
    for model in models_in(client.learner, note, arrays):
        logits = class_logits(outputs_of(client.learner.task, model, samples).flatten(1))
        shift = torch.zeros(len(wanted), dtype=logits.dtype)
        for _ in range(_CALIBRATION_STEPS):
            shift += (wanted / (logits + shift).softmax(dim=1).mean(dim=0).clamp(min=1e-9)).log()
        shifts.append((shift - shift.mean()).clamp(-_MAX_SHIFT, _MAX_SHIFT).tolist())
    return Shifts(logits=shifts)


def _cross_validates(client: Participant, note: Assessment) -> bool:
    return note.plan.cross_validates and client.settings.join_folds


def _tested(client: Participant, note: Assessment) -> Mask:
    return client.ledger.is_held_out | _cross_validates(client, note)


def _unseen(
    client: Participant, note: Assessment, arrays: Arrays
) -> Iterator[tuple[nn.Module, Samples]]:
    """The trained model with the holdout, or else each fold model with its fold."""
    ledger, models = client.ledger, models_in(client.learner, note, arrays)
    unseen = ledger.is_held_out[None]
    if _cross_validates(client, note):
        unseen = ~client.seen_by_references(note, arrays)[:, : len(ledger.own)]
        next(models)
    pairs = zip(unseen, models, strict=False)
    return ((model, ledger.own[rows]) for rows, model in pairs if rows.any())


def _usual_norm(client: Participant, task: Task, frozen: Arrays) -> float | None:
    learner, model = client.learner, build_model(task, "norm", device=client.settings.device)
    FlatModel(model).load(frozen)
    return Learner(model, learner.samples, name=learner.name, task=task).usual_norm()

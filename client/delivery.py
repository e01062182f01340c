"""What a client is left with when a run ends: the model, if it is released, and a report."""

import hashlib
import logging

import numpy as np
from torch import nn

from fedsieve.client.assessment import second_class_logits
from fedsieve.client.findings import Findings
from fedsieve.client.lineage import record_lineage
from fedsieve.client.participant import Participant
from fedsieve.client.split import seen_by_folds
from fedsieve.common.data import Samples
from fedsieve.common.errors import RunError
from fedsieve.common.pages import REPORT, metric_name, metric_text, write_page
from fedsieve.common.protocol.notes import Release
from fedsieve.common.protocol.weights import FlatModel
from fedsieve.common.settings import Method
from fedsieve.common.storage.files import Arrays, write_atomically
from fedsieve.common.storage.model_file import MODEL, encode_model
from fedsieve.common.task.alone import train_alone
from fedsieve.common.task.built_in import deciding
from fedsieve.common.task.decision import Advice, Decision
from fedsieve.common.task.quality import Quality

log = logging.getLogger(__name__)

_FOLDS = 4


def receive(client: Participant, note: Release, arrays: Arrays) -> None:
    folder, ledger = client.folder, client.ledger
    if (folder / REPORT).exists():
        return
    if note.sha256:
        _, model = client.task_and_model(is_linear=note.model.model != client.offer.model)
        FlatModel(model).load(arrays)
        content = encode_model(note.model, model)
        if hashlib.sha256(content).hexdigest() != note.sha256:
            raise RunError("the model that this client put together is not the released one")
        record_lineage(folder, ledger, note.sha256, client.settings)
        write_atomically(folder / MODEL, content)
        log.info("The released model is %s", folder / MODEL)
    findings, rows = Findings.read(folder, note.cycle), []
    if findings:
        findings.write_table(folder, ledger, client.places)
    if findings and findings.quality:
        alone = _alone(client, note.method, findings.cross_validated)
        rows = _comparison(findings.quality, alone)
    withdrawn = np.isin(ledger.own.keys, ledger.withdrawn)
    classes = client.offer.data_schema.classes
    write_page(
        folder,
        __package__,
        "report.html",
        name=client.learner.name,
        note=note,
        verdict=note.model.verdict,
        findings=findings,
        comparison=rows,
        counts=ledger.counts(),
        held_out=int(ledger.is_held_out.sum()),
        withdrawn=int(withdrawn.sum()),
        withdrawn_by_class=[
            [name, int((ledger.own.y == label).sum()), count]
            for label, name in enumerate(classes)
            if (count := int((ledger.own.y[withdrawn] == label).sum()))
        ],
    )
    log.info("This client's report is %s", folder / REPORT)


def _alone(client: Participant, method: Method | None, cross_validated: bool) -> Quality | None:
    """Tested on the same samples as the shared model, and stopped at its best moment."""
    if not method or not client.settings.train_alone or ":" in method.optimizer.name:
        return None  # a client imports nothing on the server's word
    ledger, task = client.ledger, client.task
    method = method.model_copy(update={"device": client.settings.device})
    seen = ~ledger.is_held_out[None]
    if cross_validated:
        seen = seen_by_folds(ledger.units, client.key, range(_FOLDS), _FOLDS)
    parts = ((ledger.own[rows], ledger.own[~rows]) for rows in seen if 0 < rows.mean() < 1)

    def measured(model: nn.Module, test: Samples) -> Quality:
        decision = Decision()
        if len(client.offer.data_schema.classes) == 2:  # as the shared model's was chosen
            decision = Advice.of(second_class_logits(task, model, test), test.y == 1).decision()
        return Quality.measure(deciding(task, decision), model, test)

    try:
        curves = [
            [measured(model, test) for model in train_alone(method, task, train, "alone")]
            for train, test in parts
        ]
    except (ValueError, RunError) as error:  # such as a model that has diverged
        log.warning("Could not train a model alone, for comparison: %s", error)
        return None
    moments = map(Quality.pooled, zip(*curves, strict=True))
    return max(moments, key=lambda quality: quality.merit, default=None)


def _comparison(shared: Quality, alone: Quality | None) -> list[list[str]]:
    own = alone.metrics if alone else {}
    rows = [
        [metric_name(name), metric_text(name, value), metric_text(name, own.get(name))]
        for name, value in shared.metrics.items()
    ]
    own = alone.recall if alone else {}
    return rows + [
        [f"recall of {name}", *(metric_text("recall", share) for share in (value, own.get(name)))]
        for name, value in shared.recall.items()
    ]

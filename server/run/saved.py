"""Audits a saved model, whether it was trained here or not."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from torch import nn

from fedsieve.common.data import Schema, read_labelled
from fedsieve.common.data.dataset import MEMBER
from fedsieve.common.errors import InputError
from fedsieve.common.protocol.weights import as_array
from fedsieve.common.settings import Method, ModelAuditSettings, OptimizerSettings
from fedsieve.common.storage.files import Arrays, read_stored
from fedsieve.common.storage.model_file import MODEL, ModelNote, load_weights
from fedsieve.common.task.building import build_model, task_for
from fedsieve.common.task.devices import use_threads
from fedsieve.common.task.rehearsal import rehearse
from fedsieve.server.audit import Auditor, References, Shadow
from fedsieve.server.audit.auditor import Findings
from fedsieve.server.run.records import Summary
from fedsieve.server.run.store import SUMMARY, read_summary


@dataclass(frozen=True)
class SavedModel:
    path: Path
    arrays: Arrays
    note: ModelNote | None = None
    """If fedsieve wrote the file."""
    summary: Summary | None = None
    """If the file still lies in its run's folder."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a run's folder, a client's folder for a run, or a safetensors file."""
        if path.is_dir():
            path /= MODEL if (path / MODEL).exists() else read_summary(path).model_file
        try:
            with safe_open(path, framework="pt") as file:
                if "sha256" not in (file.metadata() or {}):
                    return cls(path, {k: as_array(t) for k, t in file.get_tensors().items()})
        except (OSError, SafetensorError, TypeError) as error:
            raise InputError(
                f"cannot read {path} ({error}). fedsieve loads no pickle, such as a .pt file: save "
                "the model with safetensors.torch.save_file(model.state_dict(), 'm.safetensors')"
            ) from error
        note, arrays = read_stored(path, ModelNote)
        in_run = path.with_name(SUMMARY).exists()
        return cls(path, arrays, note, read_summary(path.parent) if in_run else None)

    def sha256(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def defaults(self) -> dict[str, Any]:
        """The settings that it was trained with, as far as they are known."""
        known = ModelAuditSettings.model_fields.keys() - {"audit", "model"}
        values = self.summary.settings if self.summary else {}
        # Whatever names code to import must come from the user, never from a file.
        return _without_code({key: value for key, value in values.items() if key in known})

    def model_name(self, given: str | None) -> str:
        """A file must not choose code to run, so only a built-in model needs no naming."""
        if given:
            return given
        if self.note and ":" not in self.note.model:
            return self.note.model
        wanted = self.note.model if self.note else "module:function"
        flag = "--task" if self.note and self.note.data_schema.is_opaque else "--model"
        raise InputError(
            f"{self.path} holds a model of your own. To import it, pass {flag} {wanted}"
        )

    def check_code(self, given: Mapping[str, str | None]) -> None:
        """The run's own loss or reader must be named again, or results would silently be wrong."""
        for key, name in given.items():
            used = self.summary.settings.get(key) if self.summary else None
            if used and ":" in used and ":" not in (name or ""):
                raise InputError(
                    f"this run had a {key} of its own. To import it, pass --{key} {used}"
                )

    def build(self, name: str, schema: Schema, device: str = "cpu") -> nn.Module:
        return load_weights(
            build_model(task_for(schema, name), device=device), self.arrays, self.path
        )


def audit_saved(
    saved: SavedModel, settings: ModelAuditSettings, cache: Path
) -> tuple[Shadow, Findings]:
    """Nothing will be retrained, so every shadow sample is sealed and one audit is all there is."""
    dates = not saved.note or saved.note.data_schema.reads_dates
    data = read_labelled(settings.shadow, settings, dates=dates)
    # A model from elsewhere takes the features as they are in the file.
    as_they_are = settings.model_copy(update={"standardise": False})
    labels = np.unique(data.require_labels())
    schema = (
        saved.note.data_schema
        if saved.note
        else Schema.fit(data, labels, as_they_are, shared=False)
    )
    samples = schema.encode(data)
    test, members, targets = (
        schema.encode(read_labelled(path, settings, dates=dates)) if path else None
        for path in (settings.test, settings.members, settings.audit.targets)
    )
    given = np.isin(samples.keys, members.keys) if members else data.member
    if given is None and not test:
        raise InputError(
            f"say who is a member, with --members or a {MEMBER} array or column in {data.source}. "
            "If nobody knows, give --test: samples of the same kind that are not members"
        )
    audit = settings.audit.model_validate(
        dict(settings.audit)
        | {"sealed": 1, "cycles": 1, "membership": "unknown" if given is None else "given"}
    )
    kept = samples.first_copies()
    if given is not None:
        given = np.isin(samples.ids[kept], samples.ids[given])
    shadow = Shadow.arrange(samples[kept], data.rows[kept], given, audit, settings.seed)
    if len(shadow.sealed) < 4:
        raise InputError(f"{data.source} has under 4 different samples")

    model, run = saved.build(settings.model, schema, settings.device), saved.summary
    use_threads(model)
    task = task_for(schema, settings.model, settings.loss)
    rehearse(task, model, shadow.samples, settings.training.batch_size)
    cycle = (run.audits[-1].cycle if run.audits else 0) if run else settings.remedy.after
    clients = run.clients.values() if run else []
    own = sum(client.samples - client.spared for client in clients)
    method = _as_remedied(settings.method(cycle, samples=own), run)
    references = References(
        cache, method, schema, len(clients) or 1, own + len(kept) // 2 if run else 1
    )
    auditor = Auditor(shadow, audit, references, outsiders=test or samples[:0], targets=targets)
    return shadow, auditor.audit([model])


def _as_remedied(method: Method, run: Summary | None) -> Method:
    """References are trained with the remedy that the run chose, as an informed attacker's are."""
    used = run.audits[-1].method if run and run.audits else None
    if used and used.noise:
        optimizer = OptimizerSettings(learning_rate=used.optimizer.learning_rate)
        noisy = {"rounds": used.rounds, "recipe": used.recipe, "noise": used.noise}
        method = method.model_copy(update=noisy | {"optimizer": optimizer})
    if used and used.rounds == method.rounds:
        method = method.model_copy(update={"stop_at": used.stop_at})
    return method.model_copy(update={"treatment": used.treatment}) if used else method


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    names_code = {key for key in ("task", "loss", "reader") if ":" in (settings.get(key) or "")}
    names_code |= {"optimizer"} if ":" in settings.get("optimizer", {}).get("name", "") else set()
    return {key: value for key, value in settings.items() if key not in names_code}

"""Reference models: trained as the audited model was, and each only once."""

import contextlib
import hashlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import nn

from fedsieve.common.data import Samples, Schema
from fedsieve.common.errors import RunError
from fedsieve.common.protocol.notes import VERSION
from fedsieve.common.protocol.weights import CHANGING, FlatModel
from fedsieve.common.scores import Floats
from fedsieve.common.settings import Method
from fedsieve.common.storage.files import Arrays, encode_stored, read_stored, write_atomically
from fedsieve.common.task import Task
from fedsieve.common.task.alone import moments_of, train_alone
from fedsieve.common.task.building import build_like, build_model, task_for
from fedsieve.common.task.devices import seeded
from fedsieve.common.task.evaluation import TrainingSet, errors_of

_TRIAL_SAMPLES = 8


OwnTraining = Callable[[nn.Module, Any], object]
"""What a client does in one round, to a model and a torch Dataset."""


@dataclass(frozen=True)
class Probe:
    """The samples whose errors are traced as a reference trains."""

    samples: Samples
    task: Task
    error_name: str

    def errors(self, model: nn.Module) -> Floats:
        errors = errors_of(self.task, model, self.samples)
        if not np.isfinite(errors).all():
            raise RunError("a model's errors are not finite: lower the learning rate")
        return errors


class _Stored(BaseModel):
    name: str
    key: str = ""
    """A hash of all that it depends on. One with another key is trained again."""


@dataclass(frozen=True)
class References:
    """Those for a model that `clients` trained on `members` samples in all. `folder` keeps them."""

    folder: Path
    method: Method
    schema: Schema
    clients: int
    members: int
    base: nn.Module | None = None
    """The model whose frozen weights they share."""
    own_training: OwnTraining | None = None
    start: Arrays | None = None
    """Public weights that they start from, as the audited model did."""

    def task(self, error: str = "loss") -> Task:
        return task_for(self.schema, self.method.model, self.method.loss, error)

    def model(self, samples: Samples, name: str) -> nn.Module:
        model = self._new_model(name)
        if samples:
            FlatModel(model).load(self._stored(samples, name, None))
        return model

    def trace(self, samples: Samples, name: str, probe: Probe) -> Floats:
        """The probe's errors at moments spread over the training, (r, m)."""
        return self._stored(samples, name, probe)["trace"]

    def _stored(self, samples: Samples, name: str, probe: Probe | None) -> Arrays:
        method, path = self._scaled(len(samples)), self.folder / f"{name}.safetensors"
        digest = hashlib.sha256(
            f"{method.model_dump(exclude={'device'})}{self.schema!r}".encode()
            + samples.ids.tobytes()
            + self._code(method, samples, probe)
        )
        if probe:
            digest.update(probe.error_name.encode() + probe.samples.ids.tobytes())
        note = _Stored(name=name, key=digest.hexdigest())
        if path.exists() and (stored := read_stored(path, _Stored))[0] == note:
            return stored[1]
        moments = self._train(method, samples, name)
        if probe:
            arrays = {"trace": np.stack([probe.errors(model) for model in moments])}
        else:
            *_, model = moments
            arrays = FlatModel(model).export(CHANGING)
        write_atomically(path, encode_stored(note, arrays), mode=0o600)
        return arrays

    def _new_model(self, name: str) -> nn.Module:
        if self.base is None:
            return build_model(self.task(), self.method.seed, name, device=self.method.device)
        return build_like(self.base, self.task(), self.method.seed, name, start=self.start or {})

    def _train(self, method: Method, samples: Samples, name: str) -> Iterator[nn.Module]:
        model, task = self._new_model(name), self.task()
        if not self.own_training:
            return train_alone(method, task, samples, name, model)
        return _train_as_told(self.own_training, method, TrainingSet(task, samples), name, model)

    def _code(self, method: Method, samples: Samples, probe: Probe | None) -> bytes:
        """Changes with the user's code: by its text, and by what it does in its first rounds.

        The text misses what it imports or reads, and the rounds miss what it does only later.
        """
        error = probe.error_name if probe else "loss"
        names = [
            name
            for name in (method.model, method.loss, method.optimizer.name, error)
            if ":" in name
        ]
        if not names or self.own_training:  # its references last only as long as their run
            return VERSION.encode()
        brief = {"noise_multiplier": 0, "local_steps": 1, "batch_size": _TRIAL_SAMPLES}
        trial = method.model_copy(
            update={"rounds": 2, "stop_at": None, "recipe": method.recipe.model_copy(update=brief)}
        )
        *_, model = self._train(trial, few := samples[:_TRIAL_SAMPLES], "trial")
        digest = hashlib.sha256(errors_of(self.task(error), model, few).tobytes())
        digest.update(FlatModel(model).export(["trainable"])["trainable"].tobytes())
        modules = {name.partition(":")[0] for name in names}
        for name in sorted(modules | {type(layer).__module__ for layer in model.modules()}):
            with contextlib.suppress(OSError, TypeError, KeyError):  # a notebook has no file
                digest.update(Path(inspect.getfile(sys.modules[name])).read_bytes())
        return VERSION.encode() + digest.digest()

    def _scaled(self, count: int) -> Method:
        """One learner stands in for all clients. It makes as many passes as they did, if it can."""
        recipe = self.method.recipe
        batches = float(np.clip(self.clients * count / self.members, 1, self.clients))
        scaled = {
            "batch_size": round(recipe.batch_size * batches),
            # Every client adds noise of its own, which the mean over them reduces.
            "noise_multiplier": recipe.noise_multiplier * batches / math.sqrt(self.clients),
        }
        return self.method.model_copy(update={"recipe": recipe.model_copy(update=scaled)})


def _train_as_told(
    train: OwnTraining, method: Method, data: TrainingSet, name: str, model: nn.Module
) -> Iterator[nn.Module]:
    for number in range(1, method.rounds + 1):
        with seeded(method.seed, name, number):
            train(model.train(), data)
        if number in moments_of(method.rounds):
            yield model

"""Reference models: trained as the audited model was, and each only once."""

import contextlib
import hashlib
import inspect
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from torch import nn

from fedsieve.common.data import Samples, Schema
from fedsieve.common.errors import RunError
from fedsieve.common.learner import Learner, Work
from fedsieve.common.protocol.messages import VERSION
from fedsieve.common.scores import Floats
from fedsieve.common.settings import Method
from fedsieve.common.storage.files import Arrays, encode_stored, read_stored, write_atomically
from fedsieve.common.storage.model_file import load_weights, weights_of
from fedsieve.common.task.building import build_model
from fedsieve.common.task.evaluation import errors_of
from fedsieve.common.task.losses import Loss, find_loss
from fedsieve.server.strategy.optimizer import learning_rate, optimizer_for, take_step

_MOMENTS = 10
_TRIAL_SAMPLES = 64


@dataclass(frozen=True)
class Probe:
    """The samples whose errors are traced as a reference trains."""

    samples: Samples
    error: Loss
    error_name: str

    def errors(self, model: nn.Module) -> Floats:
        errors = errors_of(model, self.samples, self.error)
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

    def model(self, samples: Samples, name: str) -> nn.Module:
        model = build_model(
            self.method.model, self.schema, self.method.seed, name, device=self.method.device
        )
        if not samples:
            return model
        return load_weights(model, self._stored(samples, name, None), self.folder / name)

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
        moments = train_alone(method, self.schema, samples, name)
        if probe:
            arrays = {"trace": np.stack([probe.errors(model) for model in moments])}
        else:
            *_, model = moments
            arrays = weights_of(model)
        write_atomically(path, encode_stored(note, arrays), mode=0o600)
        return arrays

    def _code(self, method: Method, samples: Samples, probe: Probe | None) -> bytes:
        """Changes with the user's code: by its text, and by what it does in its first rounds.

        The text misses what it imports or reads, and the rounds miss what it does only later.
        """
        names = [
            method.model,
            method.loss,
            method.optimizer.name,
            probe.error_name if probe else "",
        ]
        if not (own := [name for name in names if ":" in name]):
            return VERSION.encode()
        recipe = method.recipe.model_copy(update={"noise_multiplier": 0, "local_steps": 1})
        brief = method.model_copy(update={"rounds": 2, "recipe": recipe})
        few = samples[:_TRIAL_SAMPLES]
        *_, model = train_alone(brief, self.schema, few, "trial")
        error = probe.error if probe else find_loss(method.loss)
        digest = hashlib.sha256(errors_of(model, few, error).tobytes())
        for weights in weights_of(model).values():
            digest.update(weights.tobytes())
        modules = {name.partition(":")[0] for name in own}
        for name in sorted(modules | {type(layer).__module__ for layer in model.modules()}):
            with contextlib.suppress(OSError, TypeError):  # a notebook has no file
                digest.update(Path(inspect.getfile(sys.modules.get(name))).read_bytes())  # type: ignore[arg-type]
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


def train_alone(method: Method, schema: Schema, samples: Samples, name: str) -> Iterator[nn.Module]:
    """Train as a federation of one client would. Gives the model at moments up to its end."""
    model = build_model(method.model, schema, method.seed, name, device=method.device)
    learner = Learner(model, samples, name=name, loss=find_loss(method.loss))
    optimizer, schedule = optimizer_for(model, method, name)
    moments = {math.ceil(method.rounds * (i + 1) / _MOMENTS) for i in range(_MOMENTS)}
    recipe, gradient = method.recipe.model_dump(), None
    for number in range(1, method.rounds + 1):
        work = Work.model_construct(
            **recipe, seed=method.seed, round=number, learning_rate=learning_rate(optimizer)
        )
        start = learner.flat.export(["trainable"] if work.local_steps > 1 else [])
        gradient = learner.gradient(work, gradient)
        learner.flat.load(start)  # local steps have moved the weights
        take_step(optimizer, learner.flat, gradient.clone())
        schedule.step()
        if number in moments:
            yield model

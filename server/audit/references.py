"""Reference models: which shadow samples each one sees, and its training."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import nn

from fedsieve.common.data import Samples, Schema
from fedsieve.common.errors import InputError
from fedsieve.common.files import read_stored, write_atomically
from fedsieve.common.learner import Learner, Work
from fedsieve.common.scores import Mask
from fedsieve.common.settings import AuditSettings, ServerSettings
from fedsieve.common.task import build_model
from fedsieve.server.model_file import encode_model, load_weights
from fedsieve.server.optimizer import build_optimizer, learning_rate, take_step


def sample_shadow(
    labels: NDArray[np.int64],
    rows: NDArray[np.int64],
    settings: AuditSettings,
    rng: np.random.Generator,
) -> Mask:
    """One row per reference model, marking the shadow samples that it trains on."""
    if settings.sampling == "list":
        seen = np.stack([np.isin(rows, listed) for listed in settings.reference_rows])
        for empty in np.flatnonzero(~seen.any(axis=1))[:1]:
            raise InputError(f"audit.reference_rows: list {empty + 1} names no shadow sample")
        return seen
    if settings.sampling == "halves":
        return np.concatenate([halves(labels, rng) for _ in range(settings.references // 2)])
    groups = labels if settings.sampling == "stratified" else np.zeros_like(labels)
    return np.stack([halves(groups, rng)[0] for _ in range(settings.references)])


def halves(groups: NDArray[np.int64], rng: np.random.Generator) -> Mask:
    """Two complementary halves, each with half of every group."""
    first = np.zeros(len(groups), dtype=bool)
    first[np.lexsort((rng.random(len(groups)), groups))[::2]] = True
    return np.stack([first, ~first])


class _Reference(BaseModel):
    name: str


def stored_reference(
    folder: Path, settings: ServerSettings, schema: Schema, samples: Samples, name: str
) -> nn.Module:
    """Each is trained once in a run, whatever the cycles and restarts."""
    path = folder / f"{name}.safetensors"
    if path.exists():
        _, arrays = read_stored(path, _Reference)
        return load_weights(build_model(settings.model, schema), arrays, path)
    model = train_reference(settings, schema, samples, name)
    write_atomically(path, encode_model(_Reference(name=name), model), mode=0o600)
    return model


def train_reference(
    settings: ServerSettings, schema: Schema, samples: Samples, name: str
) -> nn.Module:
    """Train as the federation does, as if it had one client."""
    model = build_model(settings.model, schema, settings.seed, name)
    learner = Learner(model, samples, name=name)
    optimizer, schedule = build_optimizer(model, settings.optimizer, settings.rounds)
    recipe, gradient = settings.training.model_dump(), None
    for number in range(1, settings.rounds + 1):
        work = Work(
            **recipe, seed=settings.seed, round=number, learning_rate=learning_rate(optimizer)
        )
        start = learner.flat.export(["trainable"] if work.local_steps > 1 else [])
        gradient = learner.gradient(work, gradient)
        learner.flat.load(start)  # local steps have moved the weights
        take_step(optimizer, learner.flat, gradient.clone())
        schedule.step()
    return model

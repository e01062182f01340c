"""Trains the fold models with the clients. Small ones share their rounds."""

from dataclasses import replace

from pydantic import BaseModel
from torch import nn

from fedsieve.common.protocol.messages import MAX_FOLD_MODELS
from fedsieve.common.protocol.weights import CHANGING, FlatModel
from fedsieve.common.seeds import derive_seed
from fedsieve.common.storage.files import (
    Arrays,
    encode_stored,
    prefixed,
    read_stored,
    under,
    write_atomically,
)
from fedsieve.common.task.building import build_like
from fedsieve.server.federation.context import RunContext, mostly_unheard
from fedsieve.server.federation.cycle import Training
from fedsieve.server.federation.events import Stage
from fedsieve.server.federation.own_app import cycle_for
from fedsieve.server.federation.roster import Roster
from fedsieve.server.run.records import Tally, count_round

_MAX_WEIGHTS_TOGETHER = 2**22
# These treat each weight by itself, so models that share one are still trained apart.
_SEPARABLE_OPTIMIZERS = ("sgd", "adam", "adamw", "rmsprop")


class _Trained(BaseModel):
    unheard: list[str]


def models_per_round(context: RunContext, model: nn.Module) -> int:
    """A power of two. Rules that need an anchor, or a gradient's usual length, get one model."""
    settings = context.settings
    if (
        context.app
        or settings.strategy != "trusted-gradient"
        or settings.rule.name not in ("sieve", "rank", "mean")
        or settings.optimizer.name.lower() not in _SEPARABLE_OPTIMIZERS
    ):
        return 1
    room = _MAX_WEIGHTS_TOGETHER // sum(weights.numel() for weights in model.parameters())
    return min(MAX_FOLD_MODELS, 1 << max(0, room.bit_length() - 1))


def train_folds(
    context: RunContext, main: Training, roster: Roster
) -> tuple[list[Arrays], set[str]]:
    """Each one's weights, and the clients whom they have hardly heard."""
    plan, progress, state = context.plan, context.progress, context.store.state
    resting = {name for name, told in progress.counts.items() if not told.joins_folds}
    resting |= set(progress.remedy.left_out)
    settings = context.settings.without(len(resting))
    # As references they serve for as long as the training stays the same.
    key = derive_seed(repr(main.method), progress.cycle * plan.cross_validates)
    for stale in set(state.glob("folds-*")) - set(state.glob(f"folds-{key}-*")):
        stale.unlink()
    together = min(plan.fold_models, models_per_round(context, main.model))
    models, unheard = [], set()
    for first in range(0, plan.fold_models, together):
        numbers, path = range(first, first + together), state / f"folds-{key}-{first}.safetensors"
        if not path.exists():
            roster.restrict(resting, settings.faulty)
            training = replace(main, settings=settings, folds=numbers, fold_count=plan.folds)
            note, arrays = _train(context, training, roster)
            write_atomically(path, encode_stored(note, arrays), mode=0o600)
            roster.restrict(progress.remedy.left_out, main.settings.faulty)
        note, arrays = read_stored(path, _Trained)
        models += [under(str(number), arrays) for number in numbers]
        unheard |= set(note.unheard)
    return models, unheard - resting


def _train(context: RunContext, training: Training, roster: Roster) -> tuple[_Trained, Arrays]:
    start, numbers = context.start.for_references(context.first_model), training.folds
    models = [
        build_like(training.model, training.task, training.method.seed, "fold", n, start=start)
        for n in numbers
    ]
    model = nn.ModuleList(models) if len(models) > 1 else models[0]
    cycle, tallies = cycle_for(replace(training, model=model), context.app), dict[str, Tally]()
    total = cycle.rounds * context.plan.fold_models // len(numbers)
    roster.gather(wait=training.settings.network.deadline)
    for number in range(1, cycle.rounds + 1):
        count_round(tallies, cycle.play(number, roster))
        done = cycle.rounds * numbers[0] // len(numbers) + number
        context.on_event(Stage(training.cycle, total, done, is_folds=True))
    arrays: Arrays = {}
    for number, trained in zip(numbers, models, strict=True):
        arrays |= prefixed(str(number), FlatModel(trained).export(CHANGING))
    return _Trained(unheard=mostly_unheard(tallies, list(context.progress.counts))), arrays

"""The remedies as the server sees them: how they train, and what may be claimed."""

import math
import warnings
from functools import cache

import numpy as np

from fedsieve.common.data import Schema
from fedsieve.common.data.dataset import canonical
from fedsieve.common.errors import InputError
from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.optimizers.building import optimizer_for
from fedsieve.common.robust import certain_size
from fedsieve.common.settings import Method, OptimizerSettings, ServerSettings, Treatment
from fedsieve.common.task.building import build_model, task_for
from fedsieve.server.audit.combined import named
from fedsieve.server.run.holdings import Holdings
from fedsieve.server.run.records import Progress

_WARM_UP = 0.2
# How far the noise moves a model's outputs, in logits or in a number's standard deviations.
_NOISE_IN_LOGITS, _NOISE_IN_NUMBERS = 0.5, 0.05
# Little data needs much noise, and weights must then be larger to fit more than the class means.
_LINEAR_SPREAD = 1.6
# For a number, in usual gradient lengths. Clipping most errors would fit the median, not the mean.
_NUMBERS_CLIP, _NUMBERS_LENGTH = 4, 1.5
_FEWEST_ROUNDS, _LONGEST_STEP = 100, 60
_COSINE_NOISE = math.sqrt(3 / 8)
_BALANCING, _MAX_CLASS_WEIGHT = 0.75, 3


def method_for(
    settings: ServerSettings, holdings: Holdings, progress: Progress, *, can_balance: bool
) -> Method:
    """How this cycle trains. `can_balance` is whether the classes' rates can be put back."""
    method = plain_method(
        settings, holdings.schema, progress.cycle, holdings.setup.secret, progress.samples
    )
    method, remedy = method.model_copy(update={"stop_at": progress.stop_at}), progress.remedy
    if remedy.noise and progress.gradient_norm:
        is_number = not holdings.schema.classes and not holdings.schema.is_opaque
        method = _with_noise(method, progress, is_number=is_number, can_balance=can_balance)
    if remedy.is_linear:
        method = method.model_copy(update={"model": "linear"})
    bounds = {"bound": remedy.bound, "warm_up": round(_WARM_UP * method.rounds)}
    return method.model_copy(update={"treatment": method.treatment.model_copy(update=bounds)})


def plain_method(
    settings: ServerSettings, schema: Schema, cycle: int, secret: int, samples: int
) -> Method:
    """Before any remedy of the ladder's."""
    given = {canonical(name): weight for name, weight in settings.class_weights.items()}
    for name in sorted(given.keys() - set(schema.classes)):
        raise InputError(f"class_weights names {name!r}, which is not one of the classes")
    treatment = Treatment(class_weights=[given.get(name, 1) for name in schema.classes if given])
    return settings.method(cycle, secret, samples).model_copy(update={"treatment": treatment})


def treatment_at(name: str, method: Method, progress: Progress) -> Treatment:
    own: dict[str, float] = {"bound": 1} if name in progress.remedy.bound_at else {}
    return method.treatment.model_copy(update=own | {"usual_size": progress.usual_size})


def _with_noise(
    method: Method, progress: Progress, *, is_number: bool, can_balance: bool
) -> Method:
    """SGD with clipped samples, whose weights end with noise of a fixed spread.

    One unit moves them by about that spread ÷ the remedy's `noise` in all. That sets the step size.
    """
    norm = (progress.remedy.is_linear and progress.linear_norm) or progress.gradient_norm
    assert norm
    spread = (_NOISE_IN_NUMBERS if is_number else _NOISE_IN_LOGITS) / norm
    spread *= _LINEAR_SPREAD if progress.remedy.is_linear and not is_number else 1
    clip = _NUMBERS_CLIP * norm if is_number else min(1, norm / 2)
    length = _NUMBERS_LENGTH * norm if is_number else clip
    reach = progress.units / progress.remedy.noise
    rounds = round(min(method.rounds, max(_FEWEST_ROUNDS, reach / _COSINE_NOISE / _LONGEST_STEP)))
    step = spread * min(reach / _COSINE_NOISE / rounds, _LONGEST_STEP) / length
    weights = method.treatment.class_weights
    # Clipping takes most from a rare class, whose samples are the hard ones. The first model's
    # rates are put back afterwards, and with them the effect of the user's own weights.
    if can_balance:
        rates = np.array(progress.class_rates)
        balanced = np.minimum((len(rates) * rates + 1e-9) ** -_BALANCING, _MAX_CLASS_WEIGHT)
        weights = (balanced / (balanced @ rates)).tolist()
    changes = {
        "rounds": rounds,
        "stop_at": None,
        "recipe": method.recipe.model_copy(update={"local_steps": 1, "shrinkage": 0}),
        "optimizer": OptimizerSettings(learning_rate=step),
        "treatment": Treatment(clip=clip, class_weights=weights),
        "noise": length * math.sqrt(rounds) / reach,
    }
    return method.model_copy(update=changes)


def check_remedy(settings: ServerSettings, holdings: Holdings) -> None:
    """Try it now, so that one that cannot work fails before training, and not cycles later."""
    if settings.remedy.name in ("auto", "none"):
        return
    task = task_for(holdings.schema, settings.model, settings.loss)
    model = build_model(task, device=settings.device)
    optimizer_for(model, settings.method(settings.remedy.after), "check")
    if settings.remedy.name == "dp-sgd" and (samples := holdings.test or holdings.shadow.samples):
        learner = Learner(model, samples, name="check", task=task)
        learner.gradient(Assignment(noise_multiplier=1))


@cache
def epsilon(*, noise_multiplier: float, rate: float, steps: int, delta: float) -> float:
    """An upper bound, for one record that is in each of `steps` batches with chance `rate`."""
    from opacus.accountants import PRVAccountant, RDPAccountant

    rough, tight = RDPAccountant(), PRVAccountant()
    rough.history = tight.history = [(noise_multiplier, rate, steps)]
    with warnings.catch_warnings(action="ignore"):  # a bound at the last order is still a bound
        bound = float(rough.get_epsilon(delta))
        try:  # its grid grows with ε over the error allowed
            return min(bound, tight.get_epsilon(delta, eps_error=max(0.01, bound / 500)))
        except (RuntimeError, ValueError):  # it runs out of digits when ε is in the hundreds
            return bound


def privacy_spent(
    settings: ServerSettings, progress: Progress
) -> tuple[dict[str, float], str | None]:
    """Each client's ε, and a sentence on what is claimed."""
    remedy, recipe = settings.remedy, settings.training
    if remedy.name != "dp-sgd":
        return {}, None
    if remedy.after:
        return {}, "No ε is claimed, because the first cycles were trained without DP-SGD."
    if progress.cycle:
        return {}, "No ε is claimed, because samples were withdrawn by their scores."
    # The samples that were planted with a client only lower its rate, and so its ε.
    epsilons = {
        name: epsilon(
            noise_multiplier=remedy.noise_multiplier,
            rate=min(1, recipe.batch_size / max(1, progress.fewest_samples.get(name, s.samples))),
            steps=settings.method(0, samples=progress.samples).rounds * recipe.local_steps,
            delta=remedy.delta,
        )
        for name, s in sorted(progress.counts.items())
    }
    # Each ε rests on its client's own count, so f false counts must not set the others'.
    usual = certain_size(list(epsilons.values()), settings.faulty)
    above = [name for name, value in epsilons.items() if value > usual]
    claim = f"DP-SGD gives each record ε ≤ {_rounded_up(usual)} at δ = {remedy.delta:g}."
    if progress.plan and progress.plan.folds:
        claim += " It does not cover the fold models, which only the participants saw."
    if above:
        claim += (
            f" That leaves out {named(above)}, who reported the fewest samples: summary.json has"
        )
        claim += " each client's own ε."
    return epsilons, claim


def _rounded_up(value: float) -> str:
    return f"{math.ceil(100 * value) / 100:g}"

"""The remedies as the server sees them: whether they can work, and what may be claimed."""

import math
import warnings
from functools import cache

from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.settings import ServerSettings
from fedsieve.common.task.building import build_model, task_for
from fedsieve.server.run.holdings import Holdings
from fedsieve.server.run.records import Progress
from fedsieve.server.strategy.optimizer import optimizer_for

_MAX_NAMED = 5


def check_remedy(settings: ServerSettings, holdings: Holdings) -> None:
    """Try it now, so that one that cannot work fails before training, and not cycles later."""
    if settings.remedy.name == "none":
        return
    task = task_for(holdings.schema, settings.model, settings.loss)
    model = build_model(task, device=settings.device)
    optimizer_for(model, settings.method(settings.remedy.after), "check")
    if settings.remedy.name == "dp-sgd":
        learner = Learner(model, holdings.test, name="check", task=task)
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
    """Each client's ε over all cycles, and a sentence on what is claimed."""
    remedy, recipe = settings.remedy, settings.training
    if remedy.name != "dp-sgd":
        return {}, None
    if remedy.after:
        return {}, "No ε is claimed, because the first cycles were trained without DP-SGD."
    if progress.cycle and settings.audit.withdraw:
        return {}, "No ε is claimed, because samples were withdrawn by their scores."
    # The samples that were planted with a client only lower its rate, and so its ε.
    epsilons = {
        name: epsilon(
            noise_multiplier=remedy.noise_multiplier,
            rate=min(1, recipe.batch_size / max(1, progress.fewest_samples.get(name, s.samples))),
            steps=(progress.cycle + 1) * settings.rounds * recipe.local_steps,
            delta=remedy.delta,
        )
        for name, s in sorted(progress.counts.items())
    }
    # Each ε rests on its client's own count, so f false counts must not set the others'.
    usual = sorted(epsilons.values())[max(0, len(epsilons) - 1 - settings.faulty)]
    above = [name for name, value in epsilons.items() if value > usual]
    claim = f"DP-SGD gives each record ε ≤ {_rounded_up(usual)} at δ = {remedy.delta:g}"
    claim += ", over all cycles together."
    if above:
        named = ", ".join(above) if len(above) <= _MAX_NAMED else f"{len(above)} clients"
        claim += f" That leaves out {named}, who reported the fewest samples: summary.json has"
        claim += " each client's own ε."
    return epsilons, claim


def _rounded_up(value: float) -> str:
    return f"{math.ceil(100 * value) / 100:g}"

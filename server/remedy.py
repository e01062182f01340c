"""DP-SGD as the server sees it: whether it can work, and what may be claimed of it."""

from fedsieve.common.learner import Learner, Work
from fedsieve.common.privacy import epsilon
from fedsieve.common.settings import ServerSettings
from fedsieve.common.task import build_model, find_loss
from fedsieve.server.holdings import Holdings
from fedsieve.server.records import Progress


def check_remedy(settings: ServerSettings, holdings: Holdings) -> None:
    """Take one private step now, so that a model that Opacus refuses fails before training."""
    if settings.remedy.name == "dp-sgd":
        model = build_model(settings.model, holdings.schema)
        Learner(model, holdings.test[:2], name="check", loss=find_loss(settings.loss)).gradient(
            Work(noise_multiplier=1)
        )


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
    by_count = {
        count: epsilon(
            noise_multiplier=remedy.noise_multiplier,
            rate=recipe.batch_size / max(1, count),
            steps=(progress.cycle + 1) * settings.rounds * recipe.local_steps,
            delta=remedy.delta,
        )
        for count in {standing.samples for standing in progress.standings.values()}
    }
    return {name: by_count[s.samples] for name, s in progress.standings.items()}, (
        f"DP-SGD gives each record ε ≤ {max(by_count.values()):.3g} at δ = {remedy.delta:g}, over "
        "all cycles together."
    )

"""A sweep's results as tables and heat maps."""

import io
from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure

from fedsieve.lab.trial import HONEST_ALONE, REFERENCES, TrialResult
from fedsieve.report.wording import Table

_NOT_UNTARGETED = ("none", "backdoor")
SWEEP_NOTE = (
    "Final test accuracy in percent, as a mean over the seeds. Loss is the honest clients' alone, "
    "less that under the worst untargeted attack. Backdoor is its success rate."
)

Means = dict[str, dict[str, float]]
"""By rule, then by attack."""


def sweep_table(outcomes: list[TrialResult], partition: str) -> Table:
    means, backdoor = (_means(outcomes, partition, figure) for figure in ("accuracy", "backdoor"))
    rows = [_row(rule, means, backdoor[rule].get("backdoor")) for rule in means]
    return [partition, "No attack", "Worst", "Under", "Loss", "Backdoor"], rows


def _means(outcomes: list[TrialResult], partition: str, figure: str) -> Means:
    values: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        if outcome.partition == partition:
            values[outcome.rule][outcome.attack].append(100 * getattr(outcome, figure))
    return {rule: {a: float(np.mean(v)) for a, v in row.items()} for rule, row in values.items()}


def _row(rule: str, means: Means, backdoor: float | None) -> list[str]:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.1f}"

    attacked = {a: value for a, value in means[rule].items() if a not in _NOT_UNTARGETED}
    worst = min(attacked, key=attacked.__getitem__, default="")
    loss = means[HONEST_ALONE]["none"] - attacked[worst] if worst else None
    calm = number(means[rule].get("none"))
    return [rule, calm, number(attacked.get(worst)), worst, number(loss), number(backdoor)]


def heat_maps(outcomes: list[TrialResult], partitions: list[str]) -> bytes:
    accuracy = {partition: _means(outcomes, partition, "accuracy") for partition in partitions}
    first = next(iter(accuracy.values()))
    rules = [rule for rule in first if rule not in REFERENCES]
    attacks = list(first[rules[0]])
    size = (4 + 0.55 * len(attacks), 1.2 + len(accuracy) * (0.6 + 0.32 * len(rules)))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(accuracy), sharex=True, squeeze=False)[:, 0]
    for axes, (partition, means) in zip(panels, accuracy.items(), strict=True):
        best = means[HONEST_ALONE]["none"]
        cells = np.array([[means[rule][attack] for attack in attacks] for rule in rules])
        image = axes.imshow(best - cells, cmap="Reds", vmin=0, vmax=25, aspect="auto")
        for (row, column), value in np.ndenumerate(cells):
            colour = "white" if best - value > 15 else "black"
            axes.text(column, row, f"{value:.1f}", ha="center", va="center", color=colour, size=8)
        axes.set_title(f"{partition}: honest clients alone reach {best:.1f}%", parse_math=False)
        axes.set_yticks(range(len(rules)), rules, parse_math=False)
        axes.set_xticks(range(len(attacks)), attacks, rotation=45, ha="right", parse_math=False)
    figure.colorbar(image, ax=panels, label="points of accuracy lost", extend="max", aspect=40)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return content.getvalue()

"""The `lab` command: runs a sweep, and shows it as a table, a CSV file and heat maps."""

import io
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from rich.progress import MofNCompleteColumn, Progress

from fedsieve.cli.console import console, print_table
from fedsieve.common.files import write_atomically
from fedsieve.common.settings import LabSettings
from fedsieve.common.spreadsheet import write_csv
from fedsieve.lab.sweep import sweep
from fedsieve.lab.trial import HONEST_ALONE, REFERENCES, Bench, Outcome

_NOT_UNTARGETED = ("none", "backdoor")
_NOTE = (
    "Final test accuracy in percent, as a mean over the seeds. Loss is the honest clients' alone, "
    "less that under the worst untargeted attack. Backdoor is its success rate."
)

Means = dict[str, dict[str, float]]
"""By rule, then by attack."""


def run_lab(settings: LabSettings, out: Path, jobs: int | None) -> list[Outcome]:
    torch.set_num_threads(1)  # the workers are forked, which torch's thread pool would not survive
    bench = Bench.read(settings)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Trials")
        outcomes = sweep(
            bench,
            out,
            jobs or os.cpu_count() or 1,
            lambda done, total: bar.update(task, completed=done, total=total, refresh=True),
        )
    write_csv(out / "results.csv", [Outcome.model_fields, *(dict(o).values() for o in outcomes)])
    accuracy = {part: _means(outcomes, part, "accuracy") for part in settings.partitions}
    for partition, means in accuracy.items():
        backdoor = _means(outcomes, partition, "backdoor")
        rows = [_row(rule, means, backdoor[rule].get("backdoor")) for rule in means]
        print_table([partition, "No attack", "Worst", "Under", "Loss", "Backdoor"], rows)
    console.print(_NOTE, style="dim")
    write_atomically(out / "heatmaps.png", _heat_maps(accuracy))
    console.print(f"\nResults    {out / 'results.csv'}\nHeat maps  {out / 'heatmaps.png'}")
    return outcomes


def _means(outcomes: list[Outcome], partition: str, figure: str) -> Means:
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


def _heat_maps(accuracy: dict[str, Means]) -> bytes:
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

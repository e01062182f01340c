"""The report's pictures."""

import base64
import io
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from fedsieve.common.pages import metric_name
from fedsieve.common.scores import Floats
from fedsieve.server.audit import AuditReport
from fedsieve.server.rules.selection import BY_RANK
from fedsieve.server.run.records import RoundLine, Summary

_OUTCOMES = {
    "not asked": "#ffffff",
    "trusted": "#cfe3f0",
    "partly trusted": "#7fb3d5",
    BY_RANK: "#f0c674",
    "suspect": "#c0392b",
    "rejected": "#4a235a",
    "missing": "#8c8c8c",
}
_BLUE, _RED, _GREY = "#1f5f8b", "#c0392b", "#8c8c8c"
_MAX_COLUMNS, _MAX_TICKS = 1000, 40


def training_plot(lines: Iterable[RoundLine], summary: Summary, names: Sequence[str]) -> str:
    """The learning curves, deviations and trust map. Long runs are thinned out."""
    stride, starts = -(-summary.rounds // _MAX_COLUMNS), dict[int, int]()
    metric = next(iter(summary.metrics or {"accuracy": 0}))
    curves: dict[int, list[tuple[int, float]]] = {}
    columns, deviations, code = [], [], {name: i for i, name in enumerate(_OUTCOMES)}
    for index, line in enumerate(lines):
        starts.setdefault(line.cycle, index)
        if line.metrics and metric in line.metrics:
            curves.setdefault(line.cycle, []).append((index + 1, line.metrics[metric]))
        if index % stride == 0:
            outcomes = _outcomes(line)
            deviations.append([line.deviations.get(name, np.nan) for name in names])
            columns.append([code[outcomes.get(name, "not asked")] for name in names])

    height = min(7, 0.8 + 0.22 * len(names))
    heights = [2] * bool(curves) + [1.6, height]
    figure = Figure(figsize=(9, 1 + sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    top, middle, bottom = panels[0], panels[-2], panels[-1]
    for cycle, start in starts.items():
        label = f" {cycle + 1}" if cycle else " cycle 1"
        top.annotate(label, (start, 1.02), xycoords=("data", "axes fraction"))
        for axes in panels:
            axes.axvline(start, color="#555555", linewidth=0.8)
    for points in curves.values():
        top.plot(*zip(*points, strict=True), color=_BLUE, marker=".", markersize=3)
        top.set_ylabel(f"test {metric_name(metric)}", parse_math=False)
        if metric == "accuracy":
            top.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    accused = [summary.clients[name].suspect > summary.clients[name].trusted for name in names]
    _draw_deviations(middle, np.array(deviations), stride, accused)
    bottom.imshow(
        np.transpose(columns),
        aspect="auto",
        interpolation="nearest",
        cmap=ListedColormap(list(_OUTCOMES.values())),
        vmin=0,
        vmax=len(_OUTCOMES) - 1,
        extent=(0, summary.rounds, len(names) - 0.5, -0.5),
    )
    ticks = range(0, len(names), -(-len(names) // _MAX_TICKS))
    bottom.set_yticks(ticks, [names[tick][:24] for tick in ticks], parse_math=False, size=9)
    bottom.set_xlabel("round")
    keys = [Patch(facecolor=c, edgecolor="#999999", label=name) for name, c in _OUTCOMES.items()]
    figure.legend(
        handles=keys,
        loc="outside lower center",
        ncols=len(keys),
        frameon=False,
        fontsize=9,
        columnspacing=1,
    )
    return _png(figure)


def audit_plot(first: AuditReport, last: AuditReport) -> str:
    """The ROC curves of the first audit and the last, and the posteriors at each."""
    shown = {"before retraining": first, "after retraining": last}
    if first is last:
        shown = {"this model": first}
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    # Only the shadow set has posteriors: a client's stay with it.
    count = len(shown) * all(audit.histograms for audit in shown.values())
    roc, *panels = figure.subplots(1, 1 + count, squeeze=False)[0]
    lowest = min(audit.roc[0][0] for audit in shown.values())
    roc.loglog([lowest, 1], [lowest, 1], color=_GREY, linestyle=":", label="chance")
    colours = (_RED, _BLUE)[-len(shown) :]
    for (name, audit), colour in zip(shown.items(), colours, strict=True):
        rates, found = np.array([*audit.roc, (1, 1)]).T
        roc.loglog(rates, np.maximum(found, lowest / 2), color=colour, label=name)
    for (name, audit), colour, axes in zip(shown.items(), colours, panels, strict=False):
        for (group, counts), shade in zip(audit.histograms.items(), (colour, _GREY), strict=False):
            shares, edges = np.divide(counts, sum(counts)), np.linspace(0, 1, len(counts) + 1)
            axes.stairs(shares, edges, fill=True, alpha=0.55, color=shade, label=group)
        axes.set(title=name.capitalize(), xlabel="posterior, in the shadow set", ylim=(0, 1.15))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.legend(frameon=False, fontsize=8, ncols=2, loc="upper center", columnspacing=1)
    roc.set(title="Members found", xlim=(lowest, 1), ylim=(lowest, 1))
    roc.set(xlabel="false-positive rate", ylabel="true-positive rate")
    roc.legend(frameon=False, fontsize=8, loc="upper left")
    return _png(figure)


def _draw_deviations(axes: Axes, deviations: Floats, stride: int, accused: list[bool]) -> None:
    """A line for each client, red for those who were mostly suspect."""
    rounds = 1 + stride * np.arange(len(deviations))
    for values, is_accused in zip(deviations.T, accused, strict=True):
        colour = _RED if is_accused else "#7fb3d5"
        axes.plot(rounds, np.where(values > 0, values, np.nan), color=colour, linewidth=0.7)
    axes.set_ylabel("deviation")
    if (deviations > 0).any():
        axes.set_yscale("log")


def _outcomes(line: RoundLine) -> dict[str, str]:
    return (
        dict.fromkeys(line.trusted, "trusted")
        | dict.fromkeys(line.trust, "partly trusted")
        | {name: BY_RANK if why == BY_RANK else "suspect" for name, why in line.suspect.items()}
        | dict.fromkeys(line.rejected, "rejected")
        | dict.fromkeys(line.missing, "missing")
    )


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return base64.b64encode(image.getvalue()).decode()

"""report.html: one offline file."""

import base64
import io
import json
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from fedsieve.cli import wording
from fedsieve.common.files import write_atomically
from fedsieve.common.scores import Floats
from fedsieve.server.records import RoundLine, Summary
from fedsieve.server.rules.selection import BY_RANK
from fedsieve.server.store import read_rounds

_OUTCOMES = {
    "not asked": "#ffffff",
    "trusted": "#cfe3f0",
    "partly trusted": "#7fb3d5",
    BY_RANK: "#f0c674",
    "suspect": "#c0392b",
    "rejected": "#4a235a",
    "missing": "#8c8c8c",
}
_MAX_COLUMNS = 1500


def write_report(folder: Path, summary: Summary) -> None:
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        summary=summary,
        wording=wording,
        plot=_plot(folder, summary),
        settings=json.dumps(summary.settings, indent=2),
    )
    write_atomically(folder / "report.html", page.encode())


def _plot(folder: Path, summary: Summary) -> str:
    """Accuracy, deviations and the trust map, as a base64 PNG. Long runs are thinned out."""
    names, per_cycle = list(summary.clients), summary.settings["rounds"]
    stride = -(-summary.rounds // _MAX_COLUMNS)
    curves: dict[int, list[tuple[int, float]]] = {}
    columns, deviations = [], []
    for index, line in enumerate(read_rounds(folder)):
        if line.accuracy is not None:
            curves.setdefault(line.cycle, []).append((index + 1, line.accuracy))
        if index % stride == 0:
            outcomes = _outcomes(line)
            deviations.append([line.deviations.get(name, np.nan) for name in names])
            columns.append([list(_OUTCOMES).index(outcomes.get(n, "not asked")) for n in names])

    height = min(8, 0.8 + 0.22 * len(names))
    figure = Figure(figsize=(9, 5 + height), layout="constrained")
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=(2, 2, height))
    for cycle, points in curves.items():
        top.plot(*zip(*points, strict=True), color="#1f5f8b", marker=".", markersize=3)
        top.annotate(
            f" cycle {cycle + 1}", (cycle * per_cycle, 1.02), xycoords=("data", "axes fraction")
        )
        for axes in (top, middle, bottom):
            axes.axvline(cycle * per_cycle, color="#555555", linewidth=0.8)
    top.set_ylabel("test accuracy")
    top.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    _draw_deviations(middle, np.array(deviations), stride, summary)
    bottom.imshow(
        np.transpose(columns),
        aspect="auto",
        interpolation="nearest",
        cmap=ListedColormap(list(_OUTCOMES.values())),
        vmin=0,
        vmax=len(_OUTCOMES) - 1,
        extent=(0, summary.rounds, len(names) - 0.5, -0.5),
    )
    ticks = range(0, len(names), -(-len(names) // 40))
    bottom.set_yticks(ticks, [names[tick] for tick in ticks], parse_math=False)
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
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return base64.b64encode(image.getvalue()).decode()


def _draw_deviations(axes: Axes, deviations: Floats, stride: int, summary: Summary) -> None:
    """A line for each client, red for those who were mostly suspect."""
    rounds = 1 + stride * np.arange(len(deviations))
    for values, client in zip(deviations.T, summary.clients.values(), strict=True):
        colour = _OUTCOMES["suspect"] if client.suspect > client.trusted else "#7fb3d5"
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

"""Learning curves as a figure that fits a paper."""

import itertools
import math
import re
import textwrap
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from cleanrft.runs import Curve, series
from cleanrft.tables import one_line
from utils.errors import require

MARK = "cleanrft report"  # in the metadata of each figure
# What matplotlib writes with that mark. A paper that includes such a figure holds the mark too, but begins otherwise.
OWN_FIGURES = {
    ".png": rb"\x89PNG.{0,1000}Software\0cleanrft report",
    ".pdf": rb"%PDF-1\.4\n%\xac\xdc \xab\xba.*/Creator \(cleanrft report\)",
    ".svg": rb"<\?xml[^>]*>\s*<!DOCTYPE svg.{0,2000}<dc:title>cleanrft report</dc:title>",
}
SUMMED = {"time": "time/step", "tokens": "tokens/sampled"}  # x axes, with the metric that each adds up
AXIS_NAMES = {
    "step": "Training step",
    "tokens": "Sampled tokens",
    "eval/accuracy": "Held-out accuracy",
    "eval/reward": "Held-out reward",
    "eval/loss": "Held-out loss",
    "reward/mean": "Training reward",
    "loss": "Training loss",
    "grad_norm": "Gradient norm",
}
SHARES = re.compile(r"eval/accuracy|eval/.+/(avg|pass)@\d+")
COLUMN_WIDTH, PAGE_WIDTH = 3.25, 6.75  # in inches
# The three cycles have no common divisor, so neighbours differ in each. The colours are Okabe and Ito's.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (3, 1, 1, 1, 1, 1)))
MARKERS = "os^Dv<>PX"
MARKERS_A_LINE = 8
MAX_POINTS = 125  # of a line. With more, noise hides its dashes and the other lines
STYLE = {
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.handlelength": 3.2,  # long enough to show the dashes beside the marker
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # TrueType: publishers refuse the default, Type 3
    "savefig.dpi": 300,
    "text.parse_math": False,  # a `$` in a flag is text
}


def plot(
    path: Path, groups: dict[str, list[Curve]], metrics: list[str], x: str = "step", width: float | None = None
) -> None:
    """A panel for each metric: each group's mean over seeds, in a band from the lowest to the highest."""
    import matplotlib.style

    metadata = {"Software" if path.suffix.lower() == ".png" else "Creator": MARK}
    with matplotlib.style.context(["default", STYLE]):  # whatever the user's matplotlibrc says
        figure = draw(groups, metrics, x, width)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata=metadata)


def draw(groups: dict[str, list[Curve]], metrics: list[str], x: str, width: float | None) -> Any:
    from matplotlib import ticker
    from matplotlib.figure import Figure

    width = width or (COLUMN_WIDTH if len(metrics) == 1 else PAGE_WIDTH)
    rows = math.ceil(len(metrics) / max(int(width / 2.2), 1))
    columns = math.ceil(len(metrics) / rows)
    figure = Figure(figsize=(width, rows * max(0.66 * width / columns, 1.9)), layout="constrained")
    places, x_name = _x_axis(groups, x)
    for number, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, columns, number)
        lines = {label: series(curves, metric, "step" if x in SUMMED else x) for label, curves in groups.items()}
        window = max(math.ceil(max(map(len, lines.values())) / MAX_POINTS), 1)
        for place, (label, values) in enumerate(lines.items()):
            positions = [places[label][step] for step in values] if x in SUMMED else list(values)
            _draw_line(axes, _averaged(positions, window), _averaged(list(values.values()), window), place)
        axes.set(xlabel=x_name, ylabel=_y_name(metric, window))
        axes.grid(axis="y", linewidth=0.4, alpha=0.4)
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=x != "time", min_n_ticks=1)
        )
        if x == "tokens":
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        if SHARES.fullmatch(metric):
            axes.yaxis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):g}")
    if list(groups) != ["all"]:
        _add_legend(figure, [one_line(label) for label in groups])
    return figure


def _averaged(values: list[Any], window: int) -> list[Any]:
    """The mean of each `window` values in a row, which are numbers or each seed's numbers."""
    array = np.array(values, dtype=float)
    return [array[start : start + window].mean(axis=0).tolist() for start in range(0, len(array), window)]


def _y_name(metric: str, window: int) -> str:
    name = AXIS_NAMES.get(metric, one_line(metric))
    if SHARES.fullmatch(metric):
        name += " (%)"
    return name if window == 1 else f"{name}\n(mean of {window} points)"


def _x_axis(groups: dict[str, list[Curve]], x: str) -> tuple[dict[str, dict[int, float]], str]:
    """Where each group's steps lie on an axis that adds a metric up, and the axis's name."""
    if x not in SUMMED:
        return {}, AXIS_NAMES.get(x, x.capitalize())
    totals = {label: _mean_totals(label, curves, x) for label, curves in groups.items()}
    if x != "time":
        return totals, AXIS_NAMES[x]
    longest = max(max(own.values(), default=0) for own in totals.values())
    if longest > 3 * 3600:
        unit, seconds = "hours", 3600
    elif longest > 3 * 60:
        unit, seconds = "minutes", 60
    else:
        unit, seconds = "seconds", 1
    scaled = {label: {step: total / seconds for step, total in own.items()} for label, own in totals.items()}
    return scaled, f"Time ({unit})"


def _mean_totals(label: str, curves: list[Curve], x: str) -> dict[int, float]:
    """Seeds reach a step after different times and tokens, so it lies at their mean."""
    metric, summed = SUMMED[x], []
    for curve in curves:
        is_logged = curve[-1]["step"] == 0 or any(metric in row for row in curve)
        require(is_logged, f"--x {x} adds up {metric}, which {label} has not logged")
        totals = itertools.accumulate(row.get(metric) or 0 for row in curve)
        summed.append([{"step": row["step"], x: total} for row, total in zip(curve, totals, strict=True)])
    return {step: fmean(totals) for step, totals in series(summed, x).items()}


def _draw_line(axes: Any, positions: list[float], by_seed: list[list[float]], place: int) -> None:
    colour = COLOURS[place % len(COLOURS)]
    spacing = max(len(positions) // MARKERS_A_LINE, 1)
    axes.plot(
        positions,
        [fmean(values) for values in by_seed],
        color=colour,
        linestyle=DASHES[place % len(DASHES)],
        marker=MARKERS[place % len(MARKERS)],
        markevery=(place * spacing // 3 % spacing, spacing),  # so that the markers of close lines hide no others
    )
    lowest, highest = [min(values) for values in by_seed], [max(values) for values in by_seed]
    axes.fill_between(positions, lowest, highest, color=colour, alpha=0.15, linewidth=0)


def _add_legend(figure: Any, labels: list[str]) -> None:
    """Below the panels, in as many columns as fit, or else in one with broken lines. The figure grows by its height."""
    width, height = figure.get_size_inches()
    longest = max(map(len, labels))
    layouts = [(columns, longest) for columns in range(min(len(labels), 6), 0, -1)]
    layouts += [(1, characters) for characters in range(longest - 1, 0, -1) if characters < 25 * width]
    for columns, characters in layouts:
        figure.legends.clear()
        texts = [textwrap.fill(label, characters, break_on_hyphens=False) for label in labels]
        legend = figure.legend(figure.axes[0].lines, texts, loc="outside lower center", ncols=columns)
        size = legend.get_window_extent()
        if size.width / figure.dpi < width - 0.1:
            break
    figure.set_size_inches(width, height + size.height / figure.dpi)

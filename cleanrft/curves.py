"""Learning curves as a picture."""

import statistics
from pathlib import Path

from cleanrft.runs import Curve, series
from utils.errors import require
from utils.job import printable

MARK = "cleanrft report"  # in the metadata of each picture


def plot(path: Path, groups: dict[str, list[Curve]], metrics: list[str], x: str = "step") -> None:
    """A panel for each metric: each group's mean over seeds, in a band from the lowest to the highest."""
    import matplotlib
    from matplotlib.figure import Figure

    columns, rows = min(len(metrics), 4), (len(metrics) + 3) // 4
    with matplotlib.rc_context({"text.parse_math": False}):  # a `$` in a flag is text
        figure = Figure(figsize=(max(5, 4 * columns), 3.2 * rows + 0.2 * len(groups)), layout="constrained")
        for number, metric in enumerate(metrics, 1):
            axes = figure.add_subplot(rows, columns, number)
            for curves in groups.values():
                values = series(curves, metric, x)
                steps = list(values)
                axes.plot(steps, [statistics.fmean(values[step]) for step in steps], marker=".")
                lowest, highest = ([pick(values[step]) for step in steps] for pick in (min, max))
                axes.fill_between(steps, lowest, highest, alpha=0.15)
            axes.set(xlabel=x, ylabel=metric)
        figure.legend(figure.axes[0].lines, [printable(label)[:120] for label in groups], loc="outside lower center")
        figure.savefig(path, format="png", dpi=110, metadata={"Software": MARK})


def require_own_picture(path: Path) -> None:
    """Only an earlier report may be overwritten."""
    if path.exists():
        with path.open("rb") as file:
            require(MARK.encode() in file.read(1000), f"{path} exists and is no report: choose another --picture")

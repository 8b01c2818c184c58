"""Compare runs, finished or not: a table, and their curves as a figure. Runs that differ only by seed form a group."""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

from cleanrft.curves import OWN_FIGURES, SUMMED, plot
from cleanrft.groups import attach_labels, choose, grouped
from cleanrft.page.writer import add_page_options, write_page
from cleanrft.runs import RunFolder, find_runs, read_records
from cleanrft.scores import accuracy_tells
from cleanrft.summary import OWN_TABLES, Summary
from utils.errors import require
from utils.job import say

PLOTTED = ("eval/accuracy", "eval/loss", "reward/mean", "loss", "grad_norm")
NARROWEST, WIDEST = 1.5, 30  # figure, in inches


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("cleanrft report", description=__doc__, allow_abbrev=False)
    parser.add_argument("runs", type=Path, nargs="+", metavar="FOLDER", help="a run, or a folder that holds runs")
    parser.add_argument("--episodes", type=int, metavar="STEP", help="show that step's best and worst episode instead")

    table = parser.add_argument_group("the table", "A GROUP is its name in the table, or a folder with its runs.")
    table.add_argument("--labels", nargs="+", default=[], metavar="LABEL=GROUP", help="your own names for groups")
    table.add_argument("--baseline", metavar="GROUP", help="what the others are compared with (default: the first)")
    table.add_argument("--at", type=int, default=math.inf, metavar="STEP", help="take no later evaluation than this")
    table.add_argument("--score", choices=("accuracy", "reward"), help="(default: accuracy, unless nothing is right)")
    table.add_argument("--table", type=Path, metavar="FILE", help="write it as .md, .csv or .tex")

    figure = parser.add_argument_group("the figure")
    figure.add_argument("--picture", type=Path, default=Path("report.png"), metavar="FILE", help=".png, .pdf or .svg")
    figure.add_argument("--metrics", nargs="+", help=f"those to draw (default: {', '.join(PLOTTED)})")
    figure.add_argument("--x", choices=("step", *SUMMED), default="step", help="what the curves run along")
    figure.add_argument("--width", type=float, metavar="INCHES", help="(default: 3.25 for one metric, else 6.75)")
    add_page_options(parser)
    return parser.parse_args(words)


def main(words: list[str]) -> None:
    options = parse(words)
    chooses_episodes = options.steps or options.set or options.search or options.no_sample
    require(options.html or not chooses_episodes, "--steps, --set, --search and --no-sample need --html")
    runs = find_runs(options.runs)
    if options.episodes is not None:
        for run in runs:
            show_episodes(run, options.episodes)
        return

    logged = set().union(*(row for run in runs for row in run.curve))
    unknown = sorted(set(options.metrics or ()) - logged)
    require(not unknown, f"no run has logged {', '.join(unknown)}")
    metrics = options.metrics or default_metrics(runs, options.score)
    if options.html:
        require(not options.table, "--html writes the page alone: ask for --table in a command of its own")
        write_page(options, runs, metrics)
    else:
        compare(options, runs, [name for name in metrics if name in logged])


def default_metrics(runs: list[RunFolder], score: str | None) -> list[str]:
    def logged(metric: str) -> list[float]:
        return [row[metric] for run in runs for row in run.curve if row.get(metric) is not None]

    if score == "reward" or not (score or accuracy_tells(logged("eval/accuracy"), logged("eval/reward"))):
        return ["eval/reward", *PLOTTED[1:]]
    return list(PLOTTED)


def compare(options: argparse.Namespace, runs: list[RunFolder], metrics: list[str]) -> None:
    require_writable(options.picture, "--picture", OWN_FIGURES)
    if options.table:
        require_writable(options.table, "--table", OWN_TABLES)
    is_drawable = options.width is None or NARROWEST <= options.width <= WIDEST
    require(is_drawable, f"--width is in inches, from {NARROWEST} to {WIDEST}")

    for run in runs:
        if not run.curve:
            say(f"{run.path} has logged no step yet, and is left out")
    groups = grouped([run for run in runs if run.curve])
    require(groups, "there is nothing to report yet")
    attach_labels(groups, options.labels)
    baseline = choose(groups, options.baseline, "--baseline") if options.baseline else groups[0]
    summary = Summary(groups, baseline, options.score, options.at)
    say(f"{summary.text()}\n")
    if options.table:
        require(summary.results, f"{options.table} would be empty, since no group has a held-out score")
        summary.write(options.table)
        say(f"The table is in {options.table}")
    if metrics:
        plot(options.picture, {group.label: group.curves for group in groups}, metrics, options.x, options.width)
        say(f"The curves are in {options.picture}")


def require_writable(path: Path, flag: str, formats: dict[str, bytes]) -> None:
    """`formats` has a pattern for each suffix, which only an earlier report matches. Nothing else is overwritten."""
    suffix = path.suffix.lower()
    require(suffix in formats, f"{flag} {path}: the name must end in one of {', '.join(formats)}")
    if path.exists():
        is_report = re.match(formats[suffix], path.read_bytes(), re.DOTALL)
        require(is_report, f"{path} exists and is no report: choose another {flag}")


def show_episodes(run: RunFolder, step: int) -> None:
    path = run.path / "extremes.jsonl"
    episodes = _episodes_of(path, step)
    if not episodes:
        episodes = _episodes_of(run.path / "samples.jsonl", step)
        require(episodes, f"{run.path} has no graded episode of step {step}")
        say(f"{path} lacks step {step}, so these are chosen from the {len(episodes)} in samples.jsonl")
    ranked = sorted(episodes, key=lambda episode: episode["reward"])
    for title, episode in (("best", ranked[-1]), ("worst", ranked[0])):
        say(f"\n==== {run.path}, step {step}: the {title} episode, with a reward of {episode['reward']:g}")
        for message in episode["messages"]:
            calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
            text = f"{message.get('content') or ''}{calls}".replace("\n", "\n" + " " * 12)
            say(f"{message['role']:>10}: {text}")


def _episodes_of(path: Path, step: int) -> list[dict[str, Any]]:
    records = read_records(path) if path.exists() else ()
    return [record for record in records if record["step"] == step and record.get("reward") is not None]

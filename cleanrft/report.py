"""Compare runs, finished or not: a table, and their curves as a picture. Runs that differ only by seed form a group."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from cleanrft.curves import plot, require_own_picture
from cleanrft.page.writer import add_page_options, write_page
from cleanrft.runs import RunFolder, grouped, read_records, read_run, series
from cleanrft.scores import (
    Problem,
    difference_interval,
    paired_differences,
    read_problems,
    score_interval,
    wilson_interval,
)
from utils.errors import require
from utils.job import say

HELD_OUT = ("eval/accuracy", "eval/loss")
PLOTTED = (*HELD_OUT, "reward/mean", "loss", "grad_norm")


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser("cleanrft report", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="an --output-dir")
    parser.add_argument("--picture", type=Path, default=Path("report.png"), help="where the curves go, as a PNG")
    parser.add_argument("--metrics", nargs="+", help=f"those to draw (default: {', '.join(PLOTTED)})")
    parser.add_argument("--episodes", type=int, metavar="STEP", help="show that step's best and worst episode instead")
    add_page_options(parser)
    options = parser.parse_args(words)
    runs = [read_run(folder) for folder in {folder.resolve(): folder for folder in options.runs}.values()]
    if options.episodes is not None:
        for run in runs:
            show_episodes(run, options.episodes)
        return

    logged = {name for run in runs for step in run.curve for name in step}
    unknown = sorted(set(options.metrics or ()) - logged)
    require(not unknown, f"no run has logged {', '.join(unknown)}")
    if options.html:
        write_page(options, runs, options.metrics or PLOTTED)
        return

    for run in runs:
        if not run.curve:
            say(f"{run.path} has logged no step yet, and is left out")
    groups = grouped([run for run in runs if run.curve])
    require(groups, "there is nothing to report yet")
    require_own_picture(options.picture)
    say(as_table([summary(label, members) for label, members in groups.items()]))
    if len(runs) == 2:
        show_difference(*runs)
    if metrics := [name for name in options.metrics or PLOTTED if name in logged]:
        plot(options.picture, {label: [run.curve for run in members] for label, members in groups.items()}, metrics)
        say(f"\nThe curves are in {options.picture}")


def with_spread(values: list[float], style: str) -> str:
    spread = f" ± {statistics.stdev(values):{style}}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{style}}{spread}"


def summary(label: str, runs: list[RunFolder]) -> dict[str, str]:
    """A row of the table. Scores are those of the last step that all of the group's runs have evaluated."""
    curves = [run.curve for run in runs]
    row = {"runs": label, "seeds": ",".join(str(run.flags.get("seed")) for run in runs)}
    row["steps"] = ",".join(dict.fromkeys(str(curve[-1]["step"]) for curve in curves))
    if rewards := series(curves, "reward/mean"):
        row["last reward"] = with_spread(rewards[max(rewards)], ".3f")
    for metric in HELD_OUT:
        if scores := series(curves, metric):
            first, last = min(scores), max(scores)
            style = ".1%" if metric == "eval/accuracy" else ".3f"
            row["held-out at first"] = with_spread(scores[first], style)
            row["at last"] = f"{with_spread(scores[last], style)} ({metric.removeprefix('eval/')}, step {last})"
            counts = series(curves, "eval/n").get(last)
            is_one_set = sum("/avg@" in name for name in curves[0][0]) <= 1  # a mean over sets is no share of tasks
            if metric == "eval/accuracy" and counts and is_one_set:  # seeds share their tasks, and do not narrow it
                low, high = wilson_interval(statistics.fmean(scores[last]), int(min(counts)))
                sets = last_evaluation(runs[0]) if len(runs) == 1 else {}
                if len(sets) == 1:  # several episodes of a task narrow it
                    low, high = score_interval(*sets.values())
                row["95% interval"] = f"{low:.0%} to {high:.0%} on {int(min(counts))} tasks"
            break
    return row


def last_evaluation(run: RunFolder) -> dict[str, list[Problem]]:
    """Empty for a run that has kept none, as those of SFT and of earlier releases."""
    step = max(series([run.curve], "eval/accuracy"), default=None)
    path = run.path / "eval" / f"step_{step}.jsonl"
    return read_problems(path) if path.exists() else {}


def show_difference(first: RunFolder, second: RunFolder) -> None:
    """Of their last evaluations, task by task."""
    before, after = last_evaluation(first), last_evaluation(second)
    if not (before and after):
        return
    rows = []
    for name in before | after:
        own_tasks = before.get(name, []), after.get(name, [])
        differences = paired_differences(*own_tasks)
        row = {"set": name, "tasks": f"{len(differences)} shared of {len(own_tasks[0])} and {len(own_tasks[1])}"}
        if differences:
            low, high = difference_interval(differences)
            row["better"] = str(sum(difference > 0 for difference in differences))
            row["worse"] = str(sum(difference < 0 for difference in differences))
            row["difference"] = f"{100 * statistics.fmean(differences):+.1f} points"
            row["95% interval"] = f"{100 * low:+.1f} to {100 * high:+.1f}"
        rows.append(row)
    say(f"\n{second.path} against {first.path}, paired by task:\n{as_table(rows)}")


def score_table(metrics: dict[str, float], path: Path, samples: int) -> str:
    """Of one evaluation, whose episodes are in `path`."""
    rows = []
    for name, problems in read_problems(path).items():
        own = {key.removeprefix(f"eval/{name}/"): score for key, score in metrics.items()}
        average = f"avg@{samples}"
        low, high = score_interval(problems)
        row = {"set": name, "tasks": str(len(problems)), average: f"{own[average]:.1%}"}
        row["95% interval"] = f"{low:.1%} to {high:.1%}"
        row |= {key: f"{score:.1%}" for key, score in own.items() if key.startswith("pass@") and key != "pass@1"}
        rows.append(row)
    return as_table(rows)


def as_table(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, *([row.get(name, "-") for name in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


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

"""Joining the runs' data with the markup, the style and the scripts beside this file."""

import argparse
import base64
import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cleanrft.page.sample import Sample, embedded, is_held_out, read_episodes
from cleanrft.runs import Curve, RunFolder
from utils.errors import require
from utils.job import say

MAX_EPISODES, MAX_MEGABYTES = 10_000, 40  # of held-out episodes, and as much again of training episodes
MAX_POINTS = 2_000  # of a curve
SCRIPTS = ("common.js", "curves.js", "groups.js", "reader.js", "controls.js")
START = (
    b'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="cleanrft report">\n'
)


def add_page_options(parser: argparse.ArgumentParser) -> None:
    page = parser.add_argument_group("the page")
    page.add_argument("--html", type=Path, metavar="FILE", help="write a page with the episodes instead")


def write_page(options: argparse.Namespace, runs: list[RunFolder], metrics: Sequence[str]) -> None:
    """`metrics` are the curves that show at first."""
    path = options.html
    if path.exists():
        with path.open("rb") as file:
            require(file.read(len(START)) == START, f"{path} exists and is no report: choose another --html")
    parent = os.path.commonpath([run.path.resolve().parent for run in runs])
    described = [describe(run, parent) for run in runs]
    episodes, notes = choose_episodes(runs)
    summary = embedded({"runs": described, "metrics": list(metrics), "notes": notes})

    body, style = source("page.html"), source("page.css")
    script = b"\n".join(map(source, SCRIPTS))
    policy = "default-src 'none'; base-uri 'none'; form-action 'none'"
    policy += f"; style-src {only(style)}; script-src {only(script)}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as page:
        page.write(START + f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'.encode())
        page.write(b"<style>%b</style>\n%b" % (style, body))
        page.write(b'<script type="application/json" id="summary">%b</script>\n' % summary)
        page.write(b'<script type="application/json" id="records">[%b]</script>\n' % b",\n".join(episodes))
        page.write(b"<script>%b</script>\n" % script)
    for note in notes:
        say(note)
    say(f"Open {path} in a browser for the curves and {len(episodes):,} episodes")


def source(name: str) -> bytes:
    return Path(__file__).with_name(name).read_text("utf-8").encode()  # with the line ends that a browser hashes


def only(code: bytes) -> str:
    """How a Content-Security-Policy allows this code and no other."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(code).digest()).decode()}'"


def describe(run: RunFolder, parent: str) -> dict[str, Any]:
    flags = {name: str(value) for name, value in run.flags.items()}
    names = sorted({name for step in run.curve for name in step} - {"step"})
    curves = {name: points(run.curve, name) for name in names}
    return {"name": os.path.relpath(run.path.resolve(), parent), "flags": flags, "curves": curves}


def points(curve: Curve, metric: str) -> list[tuple[int, float]]:
    """A long curve keeps its ends, and the lowest and the highest point of each stretch, so that no spike is lost."""
    logged = [(step["step"], step[metric]) for step in curve if isinstance(step.get(metric), int | float)]
    finite = [(step, value) for step, value in logged if math.isfinite(value)]
    if len(finite) <= MAX_POINTS:
        return finite
    width = math.ceil(2 * len(finite) / MAX_POINTS)
    kept = {finite[0], finite[-1]}
    for start in range(0, len(finite), width):
        by_value = sorted(finite[start : start + width], key=lambda point: point[1])
        kept |= {by_value[0], by_value[-1]}
    return sorted(kept)


def choose_episodes(runs: list[RunFolder]) -> tuple[list[bytes], list[str]]:
    """Each episode as JSON, and a note on each kind of which there are too many."""
    held_out, training = (Sample(MAX_EPISODES, MAX_MEGABYTES * 10**6) for _ in range(2))
    for number, run in enumerate(runs):
        for record in read_episodes(run.path):
            record["run"] = number
            if is_held_out(record):  # a task stays at every step and in every run, or nowhere
                held_out.offer(f"{record.get('group')}", record)
            else:
                training.offer(f"{number} {record['step']} {record.get('group')}", record)
    notes = []
    kinds = [(held_out, "held-out", "the same tasks at every step"), (training, "training", "whole groups")]
    for sample, kind, how in kinds:
        if sample.episodes < sample.offered:
            notes.append(
                f"The page holds a random sample of {sample.episodes:,} of the {sample.offered:,} {kind} episodes: "
                f"{how}. Its limit is {MAX_EPISODES:,} such episodes or {MAX_MEGABYTES} MB."
            )
    return held_out.lines() + training.lines(), notes

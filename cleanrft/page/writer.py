"""Joining the runs' data with the markup, the style and the scripts beside this file."""

import argparse
import base64
import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cleanrft.page.choice import choice_notes, chosen_episodes, step_range
from cleanrft.page.episodes import half_written_steps
from cleanrft.page.sample import Sample, embedded
from cleanrft.runs import Curve, RunFolder
from utils.errors import require
from utils.job import say
from utils.redaction import hide

MAX_EPISODES, MAX_MEGABYTES = 10_000, 40  # of held-out episodes, and as much again of training episodes
MAX_POINTS = 2_000  # of a curve
SCRIPTS = ("common.js", "curves.js", "runs.js", "groups.js", "reader.js", "view.js", "controls.js")
START = (
    b'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="cleanrft report">\n'
)


def add_page_options(parser: argparse.ArgumentParser) -> None:
    page = parser.add_argument_group("the page")
    page.add_argument("--html", type=Path, metavar="FILE", help="write a page with the episodes instead")
    steps_help = "hold only the episodes of these steps or ranges, such as 0 90-100"
    page.add_argument("--steps", type=step_range, nargs="+", default=[], metavar="STEP", help=steps_help)
    set_help = "hold only these sets: held-out, train, or a name of --eval-sets"
    page.add_argument("--set", nargs="+", default=[], metavar="NAME", help=set_help)
    search_help = "hold only the problems and groups that have this phrase, and always its first use"
    page.add_argument("--search", default="", metavar="PHRASE", help=search_help)
    page.add_argument("--no-sample", action="store_true", help="hold all chosen episodes, however large the page gets")


def write_page(options: argparse.Namespace, runs: list[RunFolder], metrics: Sequence[str]) -> None:
    """`metrics` are the curves that show at first."""
    path = options.html
    if path.exists():
        with path.open("rb") as file:
            require(file.read(len(START)) == START, f"{path} exists and is no report: choose another --html")
    parent = os.path.commonpath([run.path.resolve().parent for run in runs])
    described = [describe(run, parent) for run in runs]
    samples = draw_samples(options, runs)
    episodes = [line for sample in samples.values() for line in sample.lines()]
    sampled = {kind: sample for kind, sample in samples.items() if sample.episodes < sample.offered}
    notes = choice_notes(options) + sample_notes(sampled)
    for run in described:
        for step in run["halfWritten"]:
            notes.append(f"The evaluation of {run['name']} at step {step} is half written: it has no score.")
    choice = {"phrase": options.search, "hasAllSteps": not options.steps, "sampledKinds": list(sampled)}
    summary = embedded({"runs": described, "metrics": list(metrics), "notes": notes} | choice)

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
        say(hide(note))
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
    name = os.path.relpath(run.path.resolve(), parent)
    return {"name": name, "flags": flags, "curves": curves, "halfWritten": half_written_steps(run)}


def points(curve: Curve, metric: str) -> list[tuple[int, float | None]]:
    """None stands for a value that is not finite.

    A long curve keeps its ends, and of each stretch the lowest point, the highest and the first None: no spike is lost.
    """
    values = {logged["step"]: logged[metric] for logged in curve if metric in logged}
    steps = sorted(step for step, value in values.items() if isinstance(value, int | float | None))
    finite = {step: values[step] for step in steps if values[step] is not None and math.isfinite(values[step])}
    if len(steps) > MAX_POINTS:
        width = math.ceil(2 * len(steps) / MAX_POINTS)
        kept = [steps[0], steps[-1]]
        for start in range(0, len(steps), width):
            stretch = steps[start : start + width]
            by_value = sorted((step for step in stretch if step in finite), key=lambda step: finite[step])
            not_finite = [step for step in stretch if step not in finite]
            kept += by_value[:1] + by_value[-1:] + not_finite[:1]
        steps = sorted(set(kept))
    return [(step, finite.get(step)) for step in steps]


def draw_samples(options: argparse.Namespace, runs: list[RunFolder]) -> dict[str, Sample]:
    episodes, first_uses = chosen_episodes(options, runs)
    max_episodes = math.inf if options.no_sample else MAX_EPISODES
    max_bytes = math.inf if options.no_sample else MAX_MEGABYTES * 10**6
    samples = {kind: Sample(max_episodes, max_bytes, pinned=first_uses) for kind in ("held-out", "training")}
    for episode in episodes:
        samples["held-out" if episode.problem else "training"].offer(episode)
    return samples


def sample_notes(sampled: dict[str, Sample]) -> list[str]:
    if not sampled:
        return []
    shares = [f"{sample.episodes:,} of the {sample.offered:,} {kind} episodes" for kind, sample in sampled.items()]
    return [
        f"The page holds a random sample: {' and '.join(shares)}. Counts, lists such as "
        '"right less often", and a first use are of the sample. --search PHRASE makes its first use exact. '
        "For exact lists, choose fewer episodes with --steps and --set, or add --no-sample."
    ]

"""Finding and reading run folders, those of runs that are still going too."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic_core

from cleanrft.starts import Start, over_time, read_starts
from utils.errors import RunError, require
from utils.job import say

Curve = list[dict[str, Any]]  # the metrics of each step
DESCRIPTIONS = ("config.yaml", "run.json")
TRACES = (".lock", "run.json", "metrics.jsonl")  # of a run, from its first moment on


@dataclass
class RunFolder:
    path: Path
    flags: dict[str, Any]  # with digests of the code and the data. One that a resume changed reads `1e-05→2e-05@11`
    curve: Curve
    starts: list[Start] = field(default_factory=list)

    @property
    def last_step(self) -> int:
        return self.curve[-1]["step"]

    def settings_at(self, step: int) -> dict[str, Any]:
        """Those of the start that ran this step."""
        begun = [start for start in self.starts[1:] if start.step <= step]
        return (begun[-1] if begun else self.starts[0]).settings


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = _parsed(line)
                int(record["step"])
            except (ValueError, KeyError, TypeError):
                if not line.endswith("\n"):  # it is being written
                    return
                raise RunError(f"{path} line {number} is damaged: delete that line") from None
            yield record


def _parsed(line: str) -> Any:
    """Most of a report's time goes here. Pydantic's parser is faster, but refuses some of what models write."""
    try:
        return pydantic_core.from_json(line, cache_strings="keys")
    except ValueError:  # such as half a surrogate pair
        return json.loads(line)


def read_metrics(folder: Path) -> Curve:
    path = folder / "metrics.jsonl"
    return list(read_records(path)) if path.exists() else []


def read_run(folder: Path) -> RunFolder:
    curve = read_metrics(folder)
    starts = read_starts(folder, last_step=curve[-1]["step"] if curve else 0)
    return RunFolder(folder, over_time(starts), curve, starts)


def find_runs(folders: list[Path]) -> list[RunFolder]:
    """Each folder is a run, or holds runs at any depth. A run that is reached twice counts once."""
    found: dict[Path, Path] = {}
    for folder in folders:
        require(folder.is_dir(), f"{folder} is no folder")
        inside = list(_run_folders(folder, visited=set()))
        require(inside, f"{folder} is no run folder, and holds none: a run has config.yaml and run.json")
        for path in inside:
            found.setdefault(path.resolve(), path)
    return [read_run(path) for path in found.values()]


def _run_folders(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:  # a link may lead back up
        return
    visited.add(folder.resolve())
    if all((folder / name).is_file() for name in DESCRIPTIONS):
        yield folder
        return
    children = [child for child in folder.iterdir() if child.is_dir() and not child.name.startswith(".")]
    inside = [run for child in sorted(children, key=_numbers_in_order) for run in _run_folders(child, visited)]
    if not inside and any((folder / name).exists() for name in TRACES):
        say(f"{folder} lacks config.yaml or run.json, and is left out")
    yield from inside


def _numbers_in_order(path: Path) -> list[str | float]:
    """A key that puts seed_2 before seed_10, and 5e-06 before 1e-05."""
    pieces = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", path.name)
    return [float(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def series(curves: list[Curve], metric: str, x: str = "step") -> dict[int, list[float]]:
    """Each curve's value, at each step at which all have one."""
    by_step = [{row.get(x, 0): row[metric] for row in curve if row.get(metric) is not None} for curve in curves]
    return {step: [own[step] for own in by_step] for step in by_step[0] if all(step in own for own in by_step)}

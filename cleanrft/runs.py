"""Reading run folders, those of runs that are still going too, and grouping them by what sets them apart."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils.config import read_preset
from utils.errors import RunError, require
from utils.logger import read_description
from utils.redaction import hidden_flag

Curve = list[dict[str, Any]]  # the metrics of each step
SAME_EXPERIMENT = ("seed", "output_dir", "run_name", "project", "logger", "server_port", "keep_checkpoints")


@dataclass
class RunFolder:
    path: Path
    flags: dict[str, Any]  # with a digest of the script and of the task file, under their names
    curve: Curve


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                int(record["step"])
            except (ValueError, KeyError, TypeError):
                if not line.endswith("\n"):  # it is being written
                    return
                raise RunError(f"{path} line {number} is damaged: delete that line") from None
            yield record


def read_metrics(folder: Path) -> Curve:
    path = folder / "metrics.jsonl"
    return list(read_records(path)) if path.exists() else []


def read_run(folder: Path) -> RunFolder:
    is_run = (folder / "config.yaml").is_file() and (folder / "run.json").is_file()
    require(is_run, f"{folder} is no run folder: it lacks config.yaml or run.json")
    stored = read_preset(str(folder / "config.yaml"))  # this fills in the secrets that it takes from the environment
    flags = {name: hidden_flag(name, value) for name, value in stored.items()}
    for start in read_description(folder)["starts"]:
        flags |= {name: digest[:6] for name, digest in start["source"].items()}
    scripts = [name for name in flags if name.endswith(".py") and "/" not in name]
    flags["script"] = "+".join(scripts) or "unrecorded"  # so a format 1 run, which lacks later flags, stands apart
    return RunFolder(folder, flags, read_metrics(folder))


def grouped(runs: list[RunFolder]) -> dict[str, list[RunFolder]]:
    """Each group holds the seeds of one experiment, and is named by the flags in which the experiments differ."""
    values: dict[str, set[str]] = {}
    for run in runs:
        for name, value in run.flags.items():
            values.setdefault(name, set()).add(str(value))
    differing = [name for name in values if len(values[name]) > 1 and name not in SAME_EXPERIMENT]
    groups: dict[str, list[RunFolder]] = {}
    for run in runs:
        label = " ".join(f"{name}={run.flags[name]}" for name in differing if name in run.flags)
        groups.setdefault(label or "all", []).append(run)
    return groups


def series(curves: list[Curve], metric: str, x: str = "step") -> dict[int, list[float]]:
    """Each curve's value, at each step at which all have one."""
    by_step = [{row.get(x, 0): row[metric] for row in curve if row.get(metric) is not None} for curve in curves]
    return {step: [own[step] for own in by_step] for step in by_step[0] if all(step in own for own in by_step)}

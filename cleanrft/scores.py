"""Scores with their 95% intervals, from a run's evaluation episodes. The unit is the problem, and not the episode."""

import json
import math
from pathlib import Path
from statistics import NormalDist, fmean, pvariance
from typing import NamedTuple

from cleanrft.runs import read_records

Z = NormalDist().inv_cdf(0.975)


class Problem(NamedTuple):
    row: str  # as JSON
    outcomes: list[bool]  # of its episodes

    @property
    def share(self) -> float:
        return fmean(self.outcomes)


def read_problems(path: Path) -> dict[str, list[Problem]]:
    """Of each set in an `eval/step_N.jsonl`."""
    sets: dict[str, dict[int, Problem]] = {}
    for record in read_records(path):
        new = Problem(json.dumps(record["row"], sort_keys=True), [])
        sets.setdefault(record["set"], {}).setdefault(record["group"], new).outcomes.append(record["correct"])
    return {name: list(problems.values()) for name, problems in sets.items()}


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Where the share would be on all such tasks, given it on `count` of them."""
    centre = share + Z**2 / (2 * count)
    half_width = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return max((centre - half_width) / scale, 0), min((centre + half_width) / scale, 1)


def score_interval(problems: list[Problem]) -> tuple[float, float]:
    """Wilson's, for as many single episodes as would vary as much. With one episode a problem, that is their number."""
    shares = [problem.share for problem in problems]
    mean, variance = fmean(shares), pvariance(shares)
    worth = mean * (1 - mean) / variance if variance else 1  # of one problem, in independent episodes
    return wilson_interval(mean, len(problems) * min(worth, len(problems[0].outcomes)))


def paired_differences(first: list[Problem], second: list[Problem]) -> list[float]:
    """The second share less the first, for each row that both have. A row that stands twice counts once."""

    def by_row(problems: list[Problem]) -> dict[str, float]:
        outcomes: dict[str, list[bool]] = {}
        for problem in problems:
            outcomes.setdefault(problem.row, []).extend(problem.outcomes)
        return {row: fmean(own) for row, own in outcomes.items()}

    before, after = by_row(first), by_row(second)
    return [after[row] - before[row] for row in before if row in after]


def difference_interval(differences: list[float]) -> tuple[float, float]:
    """Bonett and Price's: one problem more is won by each side, so that few changes do not give a narrow interval."""
    padded = [*differences, 1, -1]
    half_width = Z * math.sqrt(pvariance(padded) / len(padded))
    return max(fmean(padded) - half_width, -1), min(fmean(padded) + half_width, 1)

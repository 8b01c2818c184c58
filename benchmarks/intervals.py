"""How often the 95% intervals of `cleanrft report` hold the truth, in a seeded simulation.

    python benchmarks/intervals.py

Each trial draws new problems, new seeds and new episodes. A case is one choice of the number of problems, the episodes
of each, the score, the problems' difficulties and the second model's gain. Cases with several seeds also choose how
much a seed matters. The width is the mean, over that of a normal interval that knows the true standard error.
"""

import itertools
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib.record import provenance, report
from cleanrft.intervals import Estimate, Z, difference_estimate, score_estimate
from utils.lifetime import run_program

PROBLEMS, SAMPLES, SCORES = (30, 100, 500), (1, 4, 16, 32), (0.05, 0.3, 0.7)
DIFFICULTIES = ("alike", "bell", "U-shaped", "all or nothing", "half impossible")
GAINS = ("none", "dense", "proportional", "sparse", "both ways")
SEEDS, SEED_EFFECTS = (2, 3, 5, 10), (0.0, 0.02, 0.08)
LOWEST, HIGHEST = 0.92, 0.99


class Case(NamedTuple):
    problems: int
    samples: int
    score: float
    difficulty: str
    gain: str | None = None  # None is a single score
    seeds: int = 1
    seed_effect: float = 0.0  # the standard deviation of the share by which a seed scales all pass rates down


def pass_rates(case: Case, rng: np.random.Generator) -> np.ndarray:
    """Of the problems of one trial. Their expectation is the case's score."""
    score, count = case.score, case.problems
    if case.difficulty == "alike":
        return np.full(count, score)
    if case.difficulty == "bell":
        return rng.beta(8 * score, 8 * (1 - score), count)
    if case.difficulty == "U-shaped":
        return rng.beta(0.7 * score, 0.7 * (1 - score), count)
    if case.difficulty == "all or nothing":  # but for a tenth of the problems
        return np.where(rng.random(count) < 0.1, score, rng.random(count) < score)
    possible = max(0.5, score / 0.8)
    return np.where(rng.random(count) < possible, rng.beta(3 * score, 3 * (possible - score), count), 0)


def after_gain(case: Case, rates: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """The second model's pass rates, and the true difference."""
    chance = rng.random(case.problems)
    if case.gain == "dense":
        return rates + 0.1 * (1 - rates), 0.1 * (1 - case.score)
    if case.gain == "proportional":
        return 0.8 * rates, -0.2 * case.score
    if case.gain == "sparse":  # one problem in twenty is solved for good
        return np.where(chance < 0.05, 1, rates), 0.05 * (1 - case.score)
    if case.gain == "both ways":  # a third of the problems get new pass rates
        return np.where(chance < 1 / 3, pass_rates(case, rng), rates), 0
    return rates, 0


def evaluated(case: Case, rates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The shares of right episodes, as [seeds, problems]."""
    losses = case.seed_effect * rng.normal(3, 1, (case.seeds, 1))
    return rng.binomial(case.samples, rates * (1 - losses).clip(0, 1)) / case.samples


def trial(case: Case, rng: np.random.Generator) -> tuple[Estimate, float]:
    """An estimate, and the truth."""
    kept = 1 - 3 * case.seed_effect  # of the pass rates, by the mean seed
    rates = pass_rates(case, rng)
    before = evaluated(case, rates, rng)
    if case.gain is None:
        return score_estimate(before, case.samples), kept * case.score
    new_rates, difference = after_gain(case, rates, rng)
    return difference_estimate(before, evaluated(case, new_rates, rng), case.samples), kept * difference


def simulate(case: Case, trials: int, rng: np.random.Generator) -> tuple[float, float]:
    """The coverage and the relative width."""
    outcomes = [trial(case, rng) for _ in range(trials)]
    coverage = statistics.fmean(estimate.low <= truth <= estimate.high for estimate, truth in outcomes)
    width = statistics.fmean(estimate.high - estimate.low for estimate, _ in outcomes)
    error = statistics.pstdev(estimate.mean for estimate, _ in outcomes)
    return coverage, width / (2 * Z * error) if error else math.inf


def kinds() -> Iterator[tuple[str, list[Case]]]:
    grid = [Case(*choice) for choice in itertools.product(PROBLEMS, SAMPLES, SCORES, DIFFICULTIES)]
    yield "score", grid
    for gain in GAINS:
        yield f"difference, gain: {gain}", [case._replace(gain=gain) for case in grid]
    smaller = list(itertools.product((30, 300), (1, 8), (0.1, 0.5), ("bell", "U-shaped")))
    for seeds in SEEDS:
        grid = [Case(*choice, seeds=seeds, seed_effect=effect) for choice in smaller for effect in SEED_EFFECTS]
        yield f"score, {seeds} seeds", grid
        yield f"difference, {seeds} seeds", [case._replace(gain=gain) for case in grid for gain in ("none", "dense")]


def measure(cases: list[Case], trials: int, rng: np.random.Generator) -> dict[str, float]:
    coverages, widths = [], []
    for case in cases:
        coverage, width = simulate(case, trials, rng)
        coverages.append(coverage)
        widths.append(width)
        if not LOWEST <= coverage <= HIGHEST:
            print(f"{coverage:.1%} {case}", file=sys.stderr)
    return {
        "cases": len(cases),
        "under 92%": sum(coverage < LOWEST for coverage in coverages),
        "over 99%": sum(coverage > HIGHEST for coverage in coverages),
        "lowest, %": round(100 * min(coverages), 1),
        "median, %": round(100 * statistics.median(coverages), 1),
        "median width": round(statistics.median(widths), 2),
    }


def main(trials: int = 1000, seed: int = 0, save: bool = False) -> None:
    rng = np.random.default_rng(seed)
    result = provenance() | {name: measure(cases, trials, rng) for name, cases in kinds()}
    report("intervals", result, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

"""The time of BOTS's selector in a large pool.

python benchmarks/bots_selection.py
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import bots_selector as bots
from benchmarks.lib.record import provenance, report
from utils.lifetime import run_program


def selector_seconds(tasks: int) -> float:
    """The median of nine rounds of one update and one selection of 32."""
    rng = np.random.default_rng(0)
    selector, chosen, times = bots.Selector(bots.Args(), np.sort(rng.random((tasks, 2)))), list(range(32)), []
    for step in range(9):
        start = time.perf_counter()
        selector.update(chosen, rng.random(32).tolist())
        chosen = selector.select(32 * step, 32)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(tasks: int = 1_000_000, save: bool = False) -> None:
    result = provenance() | {f"{tasks:,} tasks": {"seconds to update and select": selector_seconds(tasks)}}
    report("bots_selection", result, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

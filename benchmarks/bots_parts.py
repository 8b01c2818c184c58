"""The selector's time over a million tasks, and the maths grader against published labels and gold answers.

python benchmarks/bots_parts.py
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import bots_selector as bots
from benchmarks.lib.record import DATA, provenance, read_rows, report
from tasks import maths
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


def grade(row: dict[str, Any], answer: str) -> float:
    """The recipe's reward for a reply that boxes `answer`."""
    env = maths.Environment(row)
    env.step(rf"So it is $\boxed{{{answer}}}$.")
    return env.reward()


def main(data: Path = DATA, save: bool = False) -> None:
    result = provenance() | {"seconds to update and select, 1,000,000 tasks": round(selector_seconds(10**6), 3)}
    agreed = []
    for row in read_rows(data / "gsm8k_model_solutions.jsonl"):
        task = {"question": row["question"], "answer": row["ground_truth"].rpartition("A:")[2]}
        for attempt in (value for value in row.values() if isinstance(value, dict)):
            _, found, answer = attempt["solution"].rpartition("A:")
            agreed.append((grade(task, answer.strip()) if found else 0) == attempt["is_correct"])
    result["gsm8k_model_solutions"] = {"labels": len(agreed), "agreed": sum(agreed)}
    for name in ("math500", "aime24"):
        rows = read_rows(data / f"{name}.jsonl")
        others = [(row, other["answer"]) for row, other in zip(rows, rows[1:], strict=False)]
        result[name] = {
            "answers": len(rows),
            "gold accepted": sum(grade(row, row["answer"]) == 1 for row in rows),
            "the next row's answer accepted, though written differently": [
                [row["answer"], other] for row, other in others if other != row["answer"] and grade(row, other) == 1
            ],
        }
    report("bots_parts", result, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

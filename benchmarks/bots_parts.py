"""The maths grader against published labels and gold answers.

python benchmarks/bots_parts.py
"""

import itertools
import sys
from pathlib import Path
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib.record import DATA, provenance, read_rows, report
from tasks import maths
from utils.lifetime import run_program


def grade(row: dict[str, Any], answer: str) -> float:
    """The recipe's reward for a reply that boxes `answer`."""
    env = maths.Environment(row)
    env.step(rf"So it is $\boxed{{{answer}}}$.")
    return env.reward()


def agreement(verdicts: list[bool]) -> dict[str, int]:
    return {"cases": len(verdicts), "as expected": sum(verdicts)}


def main(data: Path = DATA, save: bool = False) -> None:
    result = provenance()
    agreed = []
    for row in read_rows(data / "gsm8k_model_solutions.jsonl"):
        task = {"question": row["question"], "answer": row["ground_truth"].rpartition("A:")[2]}
        for attempt in (value for value in row.values() if isinstance(value, dict)):
            _, found, answer = attempt["solution"].rpartition("A:")
            agreed.append((grade(task, answer.strip()) if found else 0) == attempt["is_correct"])
    result["GSM8K: models' answers, against the publisher's labels"] = agreement(agreed)
    for name in ("math500", "aime24"):
        rows = read_rows(data / f"{name}.jsonl")
        result[f"{name}: the gold answer is right"] = agreement([grade(row, row["answer"]) == 1 for row in rows])
        pairs = [(row, other["answer"]) for row, other in itertools.pairwise(rows) if other["answer"] != row["answer"]]
        result[f"{name}: the next row's answer is wrong"] = agreement([grade(*pair) == 0 for pair in pairs])
    report("bots_parts", result, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

"""A task for the test bed: reverse a number. Its length sets the difficulty, since pretraining has few long ones."""

import random
import shlex
from collections.abc import Sequence

from benchmarks.lib import testbed
from tasks import maths

Rows = list[dict[str, str]]
LEARNABLE = range(8, 13)
HOPELESS = range(16, 19)
MOSTLY_SHORT = [length for length in range(3, 15) for _ in range(round(100 * 0.65 ** (length - 3)))]
PRETRAINING_STEPS = {"weak": 80, "start": 110, "strong": 400}
LIMITS = "--max-turns 1 --max-response-tokens 24 --max-model-len 1024"


def numbers(purpose: str, count: int, lengths: Sequence[int], taken: Rows) -> Rows:
    """Rows that are not among those `taken`, with the lengths in turn."""
    rng = random.Random(purpose)
    excluded = {row["problem"] for row in taken}
    rows: Rows = []
    while len(rows) < count:
        digits = "".join(rng.choices("123456789", k=lengths[len(rows) % len(lengths)]))
        if digits not in excluded:
            rows.append({"problem": digits, "answer": digits[::-1]})
    return rows


def task_sets() -> dict[str, Rows]:
    sets: dict[str, Rows] = {}
    for purpose, count, lengths in (
        ("held_out", 400, LEARNABLE),
        ("validation", 400, LEARNABLE),
        ("learnable", 300, LEARNABLE),
        ("hopeless", 1200, HOPELESS),
        ("pretraining", 20_000, MOSTLY_SHORT),
    ):
        sets[purpose] = numbers(purpose, count, lengths, taken=[row for rows in sets.values() for row in rows])
    return sets


def prompt(row: dict[str, str]) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{row['problem']}\n{maths.INSTRUCTION}"}]


def solution(row: dict[str, str]) -> str:
    return rf"\boxed{{{row['answer']}}}"


class Environment:
    """This file as a `--task`."""

    def __init__(self, row: dict[str, str]) -> None:
        self.row, self.reply = row, ""

    def prompt(self) -> list[dict[str, str]]:
        return prompt(self.row)

    def step(self, reply: str) -> None:
        self.reply = reply

    def reward(self) -> float:
        return float(self.reply == solution(self.row))


def pretrain(experiment: str, rows: Rows, models: Sequence[str]) -> None:
    """Train those of the weak, the starting and the strong model, each into a folder of its name."""
    conversations = [[*prompt(row), {"role": "assistant", "content": solution(row)}] for row in rows]
    flags = testbed.pretraining(experiment, conversations)
    runs = {f"{experiment}/{model}": f"{flags} --total-steps {PRETRAINING_STEPS[model]}" for model in models}
    testbed.run_all("sft_fsdp", runs)


def grpo_flags(experiment: str, scored_on: str) -> str:
    """Pretrain the starting model, and return the flags of GRPO on the learnable tasks."""
    sets = task_sets()
    pretrain(experiment, sets["pretraining"], ["start"])
    training, scored = (
        testbed.write_rows(testbed.RUNS / experiment / f"{name}.jsonl", sets[name]) for name in ("learnable", scored_on)
    )
    data = f"--task {shlex.quote(__file__)} --dataset {training} --eval-dataset {scored} --eval-size 0"
    settings = "--tasks-per-step 8 --group-size 8 --learning-rate 1e-4 --weight-decay 0"
    return f"--model {testbed.final(f'{experiment}/start')} {data} {LIMITS} {settings}"

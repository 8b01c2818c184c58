"""The demo: sums that a small model gets wrong in its head, and a calculator that it must learn to call.

    accelerate launch grpo_multistep.py --config configs/grpo_multistep/demo.yaml

The call has a short syntax of its own, which `step` reads. On a CPU a JSON call would take three times as long.
"""

import random
import re
from typing import Any

from tasks.calculator import OPERATIONS, calculate, last_number
from utils.chat import alternating

# User and assistant in turn. It is unlike the questions, so that the untrained model only now and then follows it.
WORKED_EXAMPLE = [
    "Kim has 631 boxes with 245 cups in each. How many cups is that?",
    *["calc(631 * 245)", "154595", "The answer is 154595."],
]


def generate_rows(count: int = 1000) -> list[dict[str, Any]]:
    rng = random.Random(0)
    rows = []
    for _ in range(count):
        symbol = rng.choice("+-*")
        right, left = sorted(rng.sample(range(1000, 10000), 2))
        rows.append({"question": f"What is {left} {symbol} {right}?", "answer": OPERATIONS[symbol](left, right)})
    return rows


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.question, self.answer = row["question"], int(row["answer"])
        self.calculated = self.correct = self.well_written = False

    def prompt(self) -> list[dict[str, Any]]:
        system = {"role": "system", "content": "Use the calculator."}
        return [system, *alternating([*WORKED_EXAMPLE, self.question])]

    def step(self, reply: str) -> str | None:
        if call := re.search(r"calc\(([^()]{1,200})\)", reply):
            step, result = calculate(call[1])
            self.calculated = step is not None
            return result
        self.correct = last_number(reply) == self.answer  # in any wording
        self.well_written = re.fullmatch(r"The answer is \d+\.", reply.strip()) is not None
        return None

    def reward(self) -> dict[str, float]:
        return {
            "answer": float(self.correct),
            "format": 0.1 * (self.correct and self.well_written),
            "tool": 0.2 * self.calculated,
        }

    def demonstration(self) -> list[str]:
        return [f"The answer is {self.answer}."]

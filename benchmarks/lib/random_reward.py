"""The task file of the GRPO workloads: a given prompt, and a random reward, so that no group is skipped."""

import random
from typing import Any

from tasks import calculator
from utils.chat import Message

ANY_PROBLEM = calculator.generate_rows(1)[0]  # the calculator works alike for all


def make_row(prompt: list[Message], has_calculator: bool) -> dict[str, Any]:
    """Without a calculator an episode is one turn."""
    return {"prompt": prompt, "has_calculator": has_calculator}


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.row = row
        self.calculator = calculator.Environment(ANY_PROBLEM)

    def prompt(self) -> list[Message]:
        return self.row["prompt"]

    def step(self, reply: str) -> str | None:
        return self.calculator.step(reply) if self.row["has_calculator"] else None

    def reward(self) -> float:
        return random.random()

"""One maths problem, one reply, and an answer in a box. It reads rows of GSM8K, MATH and their like.

accelerate launch grpo_multistep.py --config configs/grpo_multistep/standard.yaml --task boxed_maths --dataset FILE
"""

import re
from typing import Any

from tasks.math_grader import MathGrader
from tasks.math_notation import count_parts
from tasks.maths import asked_mark, given_answer, last_boxed, read_answer, read_prompt, written_answer
from utils.chat import strip_reasoning

INSTRUCTION = r"Think step by step, and put the final answer in \boxed{}."
GRADER = MathGrader(seconds=5)


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.messages = read_prompt(row, "question")
        self.mark = asked_mark(self.messages)
        if not self.mark:
            self.messages[-1]["content"] += "\n" + INSTRUCTION
        self.answer = read_answer(row, "solution" if "solution" in row and "answer" not in row else "answer")
        self.solution = next((row[name] for name in ("solution", "answer") if isinstance(row.get(name), str)), "")
        self.given: str | None = None

    def prompt(self) -> list[dict[str, Any]]:
        return self.messages

    def step(self, reply: str) -> None:
        self.given = given_answer(reply, self.mark, count_parts(self.answer))

    def reward(self) -> bool | None:
        """None where the grader ran out of time: the episode is then left out."""
        return GRADER.equal(self.given, self.answer) if self.given else False

    def demonstration(self) -> list[str]:
        """The row's own solution, which then ends as the prompt asks. GSM8K's <<calculator notes>> are left out."""
        steps = re.sub(r"<<[^<>]*>>", "", self.solution).partition("####")[0].strip()
        if self.mark and self.mark in steps:
            stated = given_answer(steps, self.mark)
        else:  # not a list of boxes, which would change the text by which CHORD's checkpoints know their experts
            stated = last_boxed(strip_reasoning(steps))
        if stated == self.answer:
            return [steps]
        ending = written_answer(self.answer, self.mark)
        return [ending if steps in ("", self.answer) else f"{steps}\n{ending}"]

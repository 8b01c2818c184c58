"""Reverse a text, character by character. The reward is how alike the reply and the reversed text are.

accelerate launch grpo_multistep.py --config configs/grpo_multistep/reverse_text.yaml
"""

import difflib
import re
from typing import Any

from utils.chat import strip_reasoning
from utils.data import text_cell

SYSTEM_PROMPT = "Write the text backwards, character by character, between <reversed_text> tags."


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.text = text_cell(row, "prompt" if "prompt" in row else "text")
        self.given = ""

    def prompt(self) -> list[dict[str, Any]]:
        return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": self.text}]

    def step(self, reply: str) -> None:
        tagged = re.search(r"<reversed_text>(.*?)</reversed_text>", strip_reasoning(reply), re.DOTALL)
        self.given = tagged[1].strip() if tagged else ""

    def reward(self) -> float:
        return difflib.SequenceMatcher(None, self.given, self.text[::-1]).ratio()

    def demonstration(self) -> list[str]:
        return [f"<reversed_text>{self.text[::-1]}</reversed_text>"]

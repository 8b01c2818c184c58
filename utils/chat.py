"""Chat messages as text, for task files."""

import re
from typing import Any

Message = dict[str, Any]
# gpt-oss reasons in a channel of its own.
ANALYSIS_CHANNEL = re.compile(r"<\|channel\|>analysis<\|message\|>.*?(?:<\|end\|>|$)", re.DOTALL)


def strip_reasoning(reply: str) -> str:
    """Drop all up to the last `</think>` (a template may open the block itself), and any block that never closes."""
    reply = ANALYSIS_CHANNEL.sub("", reply).rpartition("<|channel|>final<|message|>")[2]
    after_reasoning = reply.rpartition("</think>")[2]
    return after_reasoning.partition("<think>")[0]


def alternating(texts: list[str]) -> list[Message]:
    """Messages of the user and the assistant in turn."""
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]

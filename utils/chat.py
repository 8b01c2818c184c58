"""Chat messages as text, for task files."""

from typing import Any

Message = dict[str, Any]


def strip_reasoning(reply: str) -> str:
    """Drop all up to the last `</think>`, and a thought that never closes. A task gets every model's in these tags."""
    after_reasoning = reply.rpartition("</think>")[2]
    return after_reasoning.partition("<think>")[0]


def alternating(texts: list[str]) -> list[Message]:
    """Messages of the user and the assistant in turn."""
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]

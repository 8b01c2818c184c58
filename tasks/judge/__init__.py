"""A second model that grades, for any task. docs/own_task.md shows how to use it."""

from tasks.judge.client import Judge

__all__ = ["Judge"]

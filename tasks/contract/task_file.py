"""A task file defines problems. A task is one of them: a row of data, which each episode's environment gets."""

import contextlib
import copy
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtime.chat.template import Chat
from runtime.chat.tool_formats import ToolFormat
from runtime.engine.rollouts import closing
from tasks.contract.agent import AgentEnvironment
from tasks.contract.environment import Limits, TaskEnvironment, optional
from utils.data import DataRow
from utils.episodes import Episode
from utils.formats import column_key
from utils.job import say


@dataclass
class TaskFile:
    path: Path
    environment: Callable[..., Any]  # the file's `Environment`, which takes a row
    chat: Chat
    tool_format: ToolFormat
    limits: Limits
    generate_rows: Callable[[], Iterable[Any]] | None = None
    held_out_rows: Callable[[list[Any]], list[Any]] | None = None
    columns: dict[str, str] = field(default_factory=dict)  # a name that the task reads, and the data's own for it
    row_options: list[str] = field(default_factory=list)  # the given options that only `generate_rows` takes
    skipped_media: bool = False  # whether a row was skipped for a column, such as an image, that the task ignores

    @property
    def renamed(self) -> dict[str, str]:
        return {name: column_key(column) for name, column in self.columns.items() if column_key(column) != name}

    def wrap(self, own: Any, episode: Episode) -> contextlib.AbstractContextManager[TaskEnvironment]:
        kind = TaskEnvironment if callable(getattr(own, "prompt", None)) else AgentEnvironment
        return closing(kind(own, episode, self.chat, self.tool_format, self.limits))


@dataclass
class Task:
    file: TaskFile
    row: dict[str, Any]  # as it was read
    key: int = 0  # tasks with one key are the same problem, and stay on one side of the split
    has_split_key: bool = False  # the key is the file's own, and not that of the prompt

    def _renamed_row(self) -> dict[str, Any]:
        """The file's own rows lack the columns of a user's evaluation set, and stay as they are."""
        return self.row | {name: self.row[column] for name, column in self.file.renamed.items() if column in self.row}

    def own_row(self) -> DataRow:
        """A copy, so that no episode reaches another's."""
        return DataRow(copy.deepcopy(self._renamed_row()))

    def environment(self) -> Any:
        """A new one of the file's own."""
        return self.file.environment(self.own_row())

    def open(self, episode: Episode) -> contextlib.AbstractContextManager[TaskEnvironment]:
        """The environment of one episode. It is closed when the block ends, or the episode runs out of time."""
        return self.file.wrap(self.environment(), episode)

    def demonstrate(self) -> Episode | None:
        """The file's `demonstration()`, played and graded; None where it has none."""
        episode = Episode(group=0)
        with self.open(episode) as env:
            demonstration = optional(env.own, "demonstration")
            if not demonstration:
                return None
            episode.messages, episode.tokens = env.prompt()
            env.play_written(env.call(demonstration))
            episode.set_reward(env.reward())
            episode.correct = env.correct
        return episode

    def show(self) -> None:
        """For `--inspect`. An agent runs up to its first call."""
        with self.open(Episode(group=0)) as env:
            _, tokens = env.prompt()
        say(f"\n{self.file.chat.decode(tokens)}«trained: each sampled reply»\n{self}")
        with contextlib.suppress(Exception):  # the check at the start reports those that fail
            if episode := self.demonstrate():  # it shows the reference answer as the task has parsed it
                say(f"Its demonstration ends with: {episode.messages[-1]['content']}")

    def __repr__(self) -> str:
        """Checkpoints know their data by it."""
        return stable_text(self._renamed_row())


def stable_text(value: Any) -> str:
    """The same in every process."""

    def as_text(part: Any) -> Any:
        return sorted(map(repr, part)) if isinstance(part, set | frozenset) else re.sub(r" at 0x\w+", "", repr(part))

    return json.dumps(value, default=as_text, skipkeys=True, ensure_ascii=False)

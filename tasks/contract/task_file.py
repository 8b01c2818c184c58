"""A task file defines problems. A `Task` is one of them: a row of data, which each episode's environment gets."""

import asyncio
import contextlib
import copy
import functools
import inspect
import json
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runtime.chat.call_syntax import Schema
from runtime.chat.template import Chat
from runtime.chat.tool_formats import ToolFormat
from runtime.engine import scheduler
from tasks.contract.agent import AgentEnvironment
from tasks.contract.alarms import OwnCall
from tasks.contract.drawing import Draws
from tasks.contract.environment import Limits, TaskEnvironment, optional, task_at_fault
from tasks.contract.supervisor import Supervisor, unwrapped
from utils.chat import Message
from utils.data import DataRow
from utils.episodes import Episode, TaskError
from utils.errors import require
from utils.flags import EpisodeFlags
from utils.formats import column_key
from utils.job import say
from utils.lineage import PART_COLUMN, read_digests, row_digest, text_digest

ROW_SEED = "row_seed"  # the column that seeds an environment which draws its problem
Replies = Callable[[Any], Iterable[str | Message]]


@dataclass
class TaskFile:
    path: Path
    environment: Callable[..., Any]  # the file's `Environment`, which takes a row
    chat: Chat
    tool_format: ToolFormat
    limits: Limits
    timing: EpisodeFlags
    generate_rows: Callable[[], Iterable[Any]] | None = None
    held_out_rows: Callable[[list[Any]], list[Any]] | None = None
    grade_group: Callable[[list[Any], list[Any]], Any] | None = None
    expert_messages: Callable[[DataRow], list[Message]] | None = None
    check_at_start: Callable[[list[Any]], object] | None = None  # gets the problems
    parts: dict[str, "TaskFile"] = field(default_factory=dict)  # of a mixture
    sources: dict[str, Path] = field(default_factory=dict)  # the file and the neighbours that it imports, by name
    columns: dict[str, str] = field(default_factory=dict)  # a name that the task reads, and the data's own for it
    row_options: list[str] = field(default_factory=list)  # the given options that only `generate_rows` takes
    fixed_flags: list[str] = field(default_factory=list)  # that a resume may not change
    trained_rows: set[int] = field(default_factory=set)  # their digests, once the rows are split
    held_out: list["Task"] = field(default_factory=list)  # all that the split keeps out of training
    skipped_media: bool = False  # whether a row was skipped for a column, such as an image, that the task ignores
    ungraded: dict[int, tuple[TaskEnvironment, Supervisor]] = field(default_factory=dict)  # by the `id` of the episode

    @property
    def renamed(self) -> dict[str, str]:
        return {name: column_key(column) for name, column in self.columns.items() if column_key(column) != name}

    @property
    def own_class(self) -> Any:
        return getattr(self.environment, "func", self.environment)  # it may be a partial

    @property
    def is_agent(self) -> bool:
        return not callable(getattr(self.own_class, "prompt", None))

    @property
    def demonstrates(self) -> bool:
        return optional(self.own_class, "demonstration") is not None

    @functools.cached_property
    def model_digests(self) -> set[int]:
        """Of what the starting model has been trained on."""
        return read_digests(self.chat.model)

    def part_of(self, row: dict[str, Any]) -> "TaskFile":
        """The file whose functions apply to the row."""
        return self.parts.get(str(dict(row).get(PART_COLUMN)), self)

    async def build(self, row: DataRow, supervisor: Supervisor) -> TaskEnvironment:
        draws = Draws(dict(row).get(ROW_SEED))  # asking the row itself may count as reading the column

        def construct() -> None:
            supervisor.own = draws.call(self.environment, row)

        await supervisor.call(construct)
        kind = AgentEnvironment if self.is_agent else TaskEnvironment
        return kind(supervisor, draws, self.chat, self.tool_format, self.limits)


@dataclass
class Task:
    file: TaskFile
    row: dict[str, Any]  # as it was read
    key: int = 0  # those with one key are the same problem, and stay on one side of the split
    has_split_key: bool = False  # the key is the file's own, and not that of the prompt
    wording: tuple[int, ...] = ()  # of its prompt
    position: int = 0  # of its row in the source, where skipped rows count too
    key_position: int = 0  # of the first row with its `split_key`, if it has one
    source_size: int = 1  # that source's rows

    def _renamed_row(self) -> dict[str, Any]:
        """The file's own rows lack the columns of a user's evaluation set, and stay as they are."""
        return self.row | {name: self.row[column] for name, column in self.file.renamed.items() if column in self.row}

    @property
    def plain_row(self) -> dict[str, Any]:
        """As JSON can hold it: an object is text, and a NaN is None."""
        return json.loads(stable_text(self.row), parse_constant=lambda _: None)

    @property
    def digests(self) -> set[int]:
        """What a model knows it by: its row, its question, and the last message of its prompt."""
        row = json.loads(repr(self), parse_constant=lambda _: None)
        question = [text_digest(row["question"])] if isinstance(row.get("question"), str) else []
        return {row_digest(row), *question, *self.wording[-2:-1]}

    def own_row(self) -> DataRow:
        """A copy, so that no episode reaches another's."""
        return DataRow(copy.deepcopy(self._renamed_row()))

    def changed(self, **cells: Any) -> "Task":
        """The same problem with other or further cells, such as a hint. Their names are those that the task reads."""
        in_the_data = {self.file.renamed[name]: value for name, value in cells.items() if name in self.file.renamed}
        return replace(self, row=self.row | cells | in_the_data)

    def environment(self) -> Any:
        """A new one of the file's own."""
        return Draws(self.row.get(ROW_SEED)).call(self.file.environment, self.own_row())

    @property
    def _grader(self) -> Callable[..., Any] | None:
        return self.file.part_of(self.row).grade_group

    @contextlib.asynccontextmanager
    async def open(self, episode: Episode) -> AsyncIterator[TaskEnvironment]:
        """The environment of one episode. It is closed when the block ends, or else after `grade_group`."""
        file = self.file
        async with Supervisor(episode, file.timing, inline=file.timing.debug and not file.is_agent) as supervisor:
            env = await file.build(self.own_row(), supervisor)
            supervisor.awaits_grade = self._grader is not None
            yield env
            if episode.failed:
                return
            if self._grader:
                supervisor.stays_open = True
                file.ungraded[id(episode)] = env, supervisor
            else:
                await env.record_metrics()

    def grading(self, episodes: list[Episode]) -> scheduler.Play | None:
        """What is left to do once the episodes have ended, if the file grades them together."""
        return self.grade_group(episodes) if self._grader else None

    async def grade_group(self, episodes: list[Episode]) -> None:
        """Add the file's grades to the rewards. The episodes that have failed take no part."""
        opened = [self.file.ungraded.pop(id(episode)) for episode in episodes if id(episode) in self.file.ungraded]
        if not opened:
            return
        try:
            async with Supervisor(opened[0][1].episode, self.file.timing) as grader:
                grades = await self._grades(grader, [env for env, _ in opened])
        except TaskError as error:
            grades = [error] * len(opened)

        async def finish(env: TaskEnvironment, supervisor: Supervisor, grade: Any) -> None:
            supervisor.stays_open = supervisor.awaits_grade = False
            with contextlib.suppress(TaskError):
                async with supervisor:
                    with task_at_fault():
                        supervisor.episode.add_reward(unwrapped(grade))
                    supervisor.episode.correct = await env.is_correct()
                    await env.record_metrics()

        await asyncio.gather(*(finish(*one, grade) for one, grade in zip(opened, grades, strict=True)))

    async def _grades(self, supervisor: Supervisor, envs: list[TaskEnvironment]) -> list[Any]:
        assert self._grader
        owns = [env.own.part_env if self.file.parts else env.own for env in envs]
        bound = functools.partial(self._grader, owns, [env.own_transcript for env in envs])
        grades = await supervisor.run(
            OwnCall(bound, self._grader), in_main_thread=not inspect.iscoroutinefunction(bound)
        )
        with task_at_fault():
            grades = list(grades)
            require(len(grades) == len(envs), f"grade_group() gave {len(grades)} grades for {len(envs)} episodes")
        return grades

    async def play_scripted(self, episode: Episode, replies: Replies, graded: bool = False) -> None:
        """An episode of written replies. `replies` gets the file's environment, and runs as the task's code does."""
        async with self.open(episode) as env:
            if self.file.is_agent:  # once it is prompted, `run` holds the episode's thread
                written = await env.call_own(replies, env.own)
            episode.messages, episode.tokens = await env.prompt()
            if not self.file.is_agent:
                written = await env.call_own(replies, env.own)
            await env.play_written(written)
            if graded:
                episode.set_reward(await env.reward())
                episode.correct = await env.is_correct()
        await self.grade_group([episode])

    def play_written(self, replies: Replies, graded: bool = False) -> Episode:
        """The same, for a caller that is no coroutine."""
        episode = Episode(group=0)
        scheduler.wait(scheduler.submit(self.play_scripted(episode, replies, graded)))
        return episode

    def demonstrate(self, replies: Sequence[Message] = ()) -> Episode:
        """Those replies, or else the file's `demonstration()`, run through the environment and graded."""
        return self.play_written(lambda own: replies or own.demonstration(), graded=True)

    def opening(self) -> tuple[list[Message], list[Schema]]:
        """The prompt and the tools, as the task gives them; none if it fails. An agent runs up to its first call."""

        async def ask() -> tuple[list[Message], list[Schema]]:
            async with self.open(Episode(group=0)) as env:
                await env.prompt()
                return env.own_transcript, env.tool_schemas

        with contextlib.suppress(TaskError):
            return scheduler.wait(scheduler.submit(ask()))
        return [], []

    def show(self) -> None:
        """For `--inspect`."""
        opening = self.play_written(lambda _: [])
        say(f"\n{self.file.chat.decode(opening.tokens)}«trained: each sampled reply»\n{self}")
        if self.file.demonstrates:  # it shows the reference answer as the task has parsed it
            with contextlib.suppress(TaskError):  # the check at the start reports those that fail
                say(f"Its demonstration ends with: {self.demonstrate().messages[-1]['content']}")

    def __repr__(self) -> str:
        """Checkpoints know their data by it."""
        return stable_text(self._renamed_row())


def wording(prompt: list[Message]) -> tuple[int, ...]:
    """The digest of each system's or user's message, and last that of all of them together."""
    texts = [message["content"] for message in prompt if message["role"] in ("system", "user")]
    return (*map(text_digest, texts), text_digest(" ".join(texts))) if texts else ()


def stable_text(value: Any) -> str:
    """The same in every process."""

    def as_text(part: Any) -> Any:
        return sorted(map(repr, part)) if isinstance(part, set | frozenset) else re.sub(r" at 0x\w+", "", repr(part))

    return json.dumps(value, default=as_text, skipkeys=True, ensure_ascii=False)

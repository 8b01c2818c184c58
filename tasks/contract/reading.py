"""Rows of data into `Task`s, with the checks that each gets before any weights load."""

import contextlib
import json
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from runtime.chat.row_meaning import check_task
from runtime.chat.template import BREAK
from runtime.model.packing import common_prefix
from tasks.contract.environment import optional
from tasks.contract.loading import call_own, own_traceback
from tasks.contract.runners import EpisodeThread
from tasks.contract.supervisor import Supervisor
from tasks.contract.task_file import ROW_SEED, Task, TaskFile, stable_text, wording
from utils.chat import Message
from utils.data import DataRow, UnusableRow, numbered, usable_rows
from utils.episodes import Episode, Outage, TaskError
from utils.errors import RunError, require
from utils.files import suffix
from utils.flags import DataFlags
from utils.formats import DELIMITERS, Located, column_key
from utils.job import progress, say
from utils.seeds import derive_seed, seed_everything
from utils.sources import Source

RowCheck = Callable[[DataRow], object]  # reads the columns that a recipe needs, and may raise `UnusableRow`
DEMONSTRATIONS_CHECKED = 50
SECOND_LOOKS = 20  # at rows, to tell whether their prompts are random
SEAM_TOKENS = 32  # more than the tokens that a text may gain where it is cut


def read_tasks(args: DataFlags, file: TaskFile, check_row: RowCheck | None = None) -> list[Task]:
    """Those of `--dataset`, or else the file's own."""
    seed_everything("rows")  # so that every rank, and a resume, has the same
    if args.dataset:
        unused = ", ".join(file.row_options)
        require(not unused, f"--task-args {unused}: only the file's own rows take that, and not a --dataset")
        tasks = read_source(file, args.training_source(args.dataset), check_row)
    else:
        generate_rows = file.generate_rows
        if generate_rows is None:
            raise RunError(f"{file.path} has no `generate_rows()`: give a --dataset")
        rows = call_own(file.path, "generate_rows", lambda: list(generate_rows()))
        if not _are_plain(rows):  # a checkpoint cannot tell such rows from others
            file.fixed_flags.append("task_args")
        tasks = _Reader(file, check_row, generated=True).read(numbered(rows, "task"), str(file.path))
    if file.is_agent:  # its tools show only once it runs; those of any other task have shown by now
        file.tool_format.note_tools()
    seed_drawn_problems(args, tasks)
    check_at_start(tasks)
    describe(tasks)
    return tasks


def seed_drawn_problems(args: DataFlags, tasks: list[Task]) -> None:
    """Where the environment draws the problem, its prompt cannot name it. Its row does, and seeds the draw."""
    if args.split_rule != "problems" or ROW_SEED in tasks[0].row:
        return
    distinct_rows = len({repr(task) for task in tasks})
    second_looks = _second_looks(tasks)
    if len(tasks) > 1 and distinct_rows == 1:
        say(f"All {len(tasks)} rows are alike, so each gets a `{ROW_SEED}`, which seeds its environment")
    elif any((first.key, first.wording) != (second.key, second.wording) for first, second in second_looks):
        say(f"The prompt of a row is not always the same, so each gets a `{ROW_SEED}`, which seeds its environment")
    else:
        return
    keys_hold = distinct_rows > 1 and all(first.key == second.key for first, second in second_looks)
    rows_tell = 2 * distinct_rows > len(tasks)
    for task in tasks:
        task.row[ROW_SEED] = derive_seed(task) % 2**31 if rows_tell else task.position
        task.wording = ()
        if not (task.has_split_key and keys_hold):
            task.key, task.has_split_key = derive_seed(task), False


def _second_looks(tasks: list[Task]) -> list[tuple[Task, Task]]:
    sample = random.Random(0).choices(tasks, k=SECOND_LOOKS)
    return [(task, again) for task in sample if (again := as_task(task.file, task.row))]


def describe(tasks: list[Task]) -> None:
    _say_tool_format(tasks[0])
    _check_demonstrations(tasks)


def check_at_start(tasks: list[Task]) -> None:
    file = tasks[0].file
    if own_check := file.check_at_start:
        call_own(file.path, "check_at_start", lambda: own_check(tasks))


def _are_plain(rows: list[Any]) -> bool:
    objects: list[Any] = []
    json.dumps(rows, default=objects.append, skipkeys=True)
    return not objects


def read_source(file: TaskFile, source: Source, check_row: RowCheck | None = None) -> list[Task]:
    has_tables = any(suffix(path) in DELIMITERS for path in source.files() or [])
    rows = source.rows(_some_columns(file) if has_tables else ())
    return _Reader(file, check_row, generated=False).read(rows, source.name, source.remarks)


class _EmptyRow(DataRow):
    def __contains__(self, name: object) -> bool:
        self.read.add(column_key(name))
        return False


def _some_columns(file: TaskFile) -> set[str]:
    """Those that the task asks for until it misses one. They tell a table's header from a title above it."""
    row = _EmptyRow({})
    try:
        _look_at(file, row)
    except TaskError as error:  # the real rows will show whether the task is at fault
        if isinstance(error.cause, KeyError):  # `format(**row)` asks for a column without a word to the row
            row.read.update(column_key(name) for name in error.cause.args)
    if not row.read:
        return set(file.renamed.values())
    return row.read | set(file.columns.values())


class _Look(NamedTuple):
    own: Any  # the file's environment, which is closed
    prompt: str | None  # an agent has none until it runs
    wording: tuple[int, ...]
    split_key: str | None


def _look_at(file: TaskFile, row: DataRow) -> _Look:
    """On an episode's thread, but in one go and without a loop, which would take most of the time."""

    async def look() -> _Look:
        async with Supervisor(Episode(group=0), file.timing, inline=True) as supervisor:
            env = await file.build(row, supervisor)
            messages, prompt = ([], None) if file.is_agent else await env.rendered_prompt()
            split_key = optional(env.own, "split_key")
            own_key = stable_text(await supervisor.call(split_key)) if split_key else None
            return _Look(env.own, prompt, wording(messages), own_key)

    thread = EpisodeThread.borrow()
    ending = thread.submit(lambda: look().send(None)).result().cause  # inline code never waits for a loop
    thread.give_back()
    if isinstance(ending, StopIteration):
        return ending.value
    raise ending


class _Reader:
    """Builds, prompts and closes each row once. An error other than `UnusableRow` may pass, so its row stays."""

    def __init__(self, file: TaskFile, check_row: RowCheck | None, generated: bool) -> None:
        self.file, self.check_row, self.generated = file, check_row, generated
        self.errors: list[BaseException] = []
        self.counted_prompt, self.counted_tokens = "", 0
        self.rows_read = 0
        self.key_positions: dict[int, int] = {}

    def read(self, rows: Iterable[Located], name: str, remarks: Sequence[str] = ()) -> list[Task]:
        tasks = list(usable_rows(progress(rows, "rows"), self._as_task, name, remarks))
        for task in tasks:
            task.source_size = self.rows_read
        if self.errors:
            failure = f"{self.file.path}: Environment failed on {len(self.errors)} of {len(tasks)} rows"
            require(len(self.errors) < len(tasks), f"{failure}: {own_traceback(self.errors[0])}")
            say(f"warning: {failure}: {self.errors[0]!r}")
        return tasks

    def _as_task(self, row: DataRow) -> Task:
        task = Task(self.file, dict(row), position=self.rows_read)
        self.rows_read += 1
        if self.generated:
            row.read.update(row)  # they are the file's own business
        else:
            for column in self.file.renamed.values():
                _require_column(row, column)
                row.read.add(column)
        try:
            self.try_out(task, row)
        except TaskError as failure:
            error = failure.cause
            if isinstance(error, UnusableRow | RunError):
                raise error from None
            require(not isinstance(error, Outage), str(error))
            if isinstance(error, KeyError) and error.args and not self.generated:
                _require_column(row, str(error.args[0]))
            self.errors.append(error)
            task.key = derive_seed(task)
            row.read.update(row)
        try:
            check_task({name: value for name, value in row.items() if name not in row.read})
        except UnusableRow:
            self.file.skipped_media = True
            raise
        if self.check_row:
            self.check_row(row)
        return task

    def try_out(self, task: Task, row: DataRow) -> None:
        """Find the task's key, and tell `row` what the environment has read of its own copy."""
        own_row = task.own_row()
        own, prompt, task.wording, split_key = _look_at(self.file, own_row)
        if split_key is not None:  # before the row can be skipped for its length
            task.key_position = self.key_positions.setdefault(derive_seed(split_key), task.position)
        if prompt is not None:
            self._require_room(prompt)
            if BREAK in prompt:  # such as in a prompt that was stored with its template applied
                row.notes.add("special tokens are spelt out, and read as text; give plain messages")
        # Of a row that is kept for later, or taken whole, any column may be in use.
        is_kept = any(value is own_row for value in getattr(own, "__dict__", {}).values())
        used = set(own_row) if is_kept or not own_row.read else set(own_row.read)
        cells = {name: value for name, value in task.own_row().items() if name in used} if prompt is None else None
        task.key = derive_seed(split_key or prompt or stable_text(cells))  # an agent has no prompt yet
        task.has_split_key = split_key is not None
        row.read |= used
        row.notes |= own_row.notes

    def _require_room(self, prompt: str) -> None:
        """Tokenising is slow. Most prompts begin as one that has been counted, and a further token takes a byte."""
        limit = self.file.limits.max_model_len
        shared = common_prefix(prompt, self.counted_prompt)
        most_tokens = self.counted_tokens + len(prompt[shared:].encode()) + SEAM_TOKENS
        if self.counted_prompt and most_tokens < limit:
            return
        self.counted_prompt, self.counted_tokens = prompt, len(self.file.chat.encode(prompt))
        if self.counted_tokens >= limit:
            raise UnusableRow(f"the prompt is too long for --max-model-len {limit}")


def as_task(file: TaskFile, cells: dict[str, Any]) -> Task | None:
    """A row of other data, if it has what the task needs."""
    task, reader = Task(file, dict(cells)), _Reader(file, check_row=None, generated=True)
    with contextlib.suppress(TaskError, UnusableRow):
        reader.try_out(task, DataRow(cells))
        return task
    return None


def _require_column(row: DataRow, column: str) -> None:
    if column not in row:
        raise UnusableRow(f"no {column!r} column, only {', '.join(list(row)[:10])}")


def _say_tool_format(task: Task) -> None:
    with contextlib.suppress(TaskError):  # a row that fails has been reported
        if task.file.is_agent or getattr(_look_at(task.file, task.own_row()).own, "tools", None):
            say(f"Tool calls are in {task.file.tool_format.description}")


def _check_demonstrations(tasks: list[Task]) -> None:
    """Can the data's own reference answers earn the reward?"""
    if not tasks[0].file.demonstrates:
        return
    sample = random.Random(0).sample(tasks, min(len(tasks), DEMONSTRATIONS_CHECKED))
    if missed := missed_rewards([(task, ()) for task in sample]):
        share = f"{len(missed)} of {len(sample)} sampled reference answers ({len(missed) / len(sample):.0%})"
        say(f"warning: {share} would not earn the full reward, such as {missed[0]}")


def missed_rewards(attempts: Iterable[tuple[Task, Sequence[Message]]]) -> list[str]:
    """How each attempt ends that is not correct. One without replies is the task's own demonstration."""
    missed = []
    for task, replies in attempts:
        try:
            episode = task.demonstrate(replies)
        except TaskError as error:
            missed.append(repr(error.cause)[:200])
            continue
        if not episode.correct:
            missed.append(repr(episode.messages[-1]["content"])[-200:])
    return missed

"""Rows to imitate, from a task's `demonstration()` or from conversations, in the very tokens of an episode."""

import contextlib
import itertools
import random
from collections import defaultdict
from typing import NamedTuple

from runtime.chat import conversations, masking, played, row_meaning
from runtime.chat.call_syntax import Schema
from tasks.contract.reading import DEMONSTRATIONS_CHECKED, missed_rewards
from tasks.contract.task_file import Task, last_request, request_key
from utils.chat import Message
from utils.data import DataRow, UnusableRow, numbered, usable_rows
from utils.episodes import Row, TaskError
from utils.errors import require
from utils.job import progress, say
from utils.sources import Source


class Expert(NamedTuple):
    rows: list[Row]  # one, unless an agent has rewritten its history
    task: Task | None = None  # the problem that it solves, where that is known
    replies: tuple[Message, ...] = ()  # none where they are the task's own demonstration


class Experts:
    """Makes expert rows for `tasks`, and leaves out those that ask what one of the `held_out` tasks asks."""

    def __init__(self, tasks: list[Task], held_out: list[Task]) -> None:
        self.file = tasks[0].file
        self.asking: dict[int, list[Task]] = defaultdict(list)
        for task in tasks:
            for key in task.request_keys():
                self.asking[key].append(task)
        self.held_out = {key for task in held_out for key in task.request_keys()}
        # A request that most tasks share, as when a game hides its problem, gives none away.
        self.held_out -= {key for key, same in self.asking.items() if len(same) > max(len(tasks) / 2, 1)}
        self.usual_tools = _opening(tasks[0])[1]

    def demonstrated(self, tasks: list[Task], name: str) -> list[Row]:
        problem = f"{self.file.path} has no `demonstration()`: add one, or give an --expert-dataset"
        require(self.file.demonstrates, problem)

        def convert(row: DataRow) -> Expert:
            return self._demonstration(row["task"])

        rows = numbered(({"task": task} for task in progress(tasks, "demonstrations")), "task")
        return [row for expert in usable_rows(rows, convert, name) for row in expert.rows]

    def read(self, source: Source) -> list[Row]:
        rows = progress(source.rows(conversations.COLUMNS), "expert rows")
        experts = list(usable_rows(rows, self._from_data, source.name, source.remarks))
        _say_missed_rewards(experts)
        return [row for expert in experts for row in expert.rows]

    def _demonstration(self, task: Task) -> Expert:
        self._require_unseen(task.request)
        try:
            episode = task.play_written(lambda own: own.demonstration())
        except TaskError as error:
            raise UnusableRow(f"its demonstration failed: {error.cause!r}"[:200]) from error
        if not episode.turns:
            raise UnusableRow("its demonstration is empty")
        return Expert([self._fitting(row.tokens, row.trained) for row in episode.rows()], task)

    def _from_data(self, row: DataRow) -> Expert:
        if "prompt_messages" in row:
            return self._from_episode(row)
        row_meaning.check_demonstration(row)
        task = Task(self.file, dict(row))
        prompt, tools = _opening(task)  # none, unless the row has the task's columns too
        if prompt:
            self._require_unseen(request_key(last_request(prompt)))
        try:
            messages, own_tools = self._conversation(row)
        except UnusableRow:
            if not (prompt and self.file.demonstrates) or self.file.expert_messages:
                raise
            row.read.update(row)
            row.notes.add("it holds no conversation, so the task's `demonstration()` is trained")
            return self._demonstration(task)
        if isinstance(messages, str):
            tokens, trained = masking.text_example(self.file.chat, messages, row.notes)
            return Expert([self._fitting(tokens, masking.trained_positions(trained))])

        opening, rest = _at_first_reply(messages)
        request = last_request(opening)
        self._require_unseen(request_key(request))
        replies = tuple(message for message in rest if message["role"] == "assistant")
        if prompt and request in last_request(prompt):
            row.read.update(row)
        elif len(same := self.asking.get(request_key(request), [])) == 1:
            (task,) = same
            prompt, tools = _opening(task)
        else:
            return Expert([self._render(opening, own_tools or self._tools_for(opening, replies), rest)])
        if len(opening) > 1 or not prompt:  # only a bare request is put as the task would put it
            prompt = opening
        return Expert([self._render(prompt, own_tools or tools, rest)], task, replies)

    def _from_episode(self, row: DataRow) -> Expert:
        """A line of a run's eval/ or train/, which has been graded already."""
        examples = played.played_examples(self.file.chat, row)
        self._require_unseen(request_key(last_request(row["messages"][: row["prompt_messages"]])))
        return Expert([self._fitting(tokens, masking.trained_positions(trained)) for tokens, trained in examples])

    def _conversation(self, row: DataRow) -> tuple[list[Message] | str, list[Schema]]:
        if self.file.expert_messages:
            return [conversations.read_message(message) for message in self.file.expert_messages(row)], []
        return conversations.read_conversation(row)

    def _tools_for(self, opening: list[Message], replies: tuple[Message, ...]) -> list[Schema]:
        """A row that lists no tools gets those of the task, unless it calls others."""
        names = {tool.get("function", tool).get("name") for tool in self.usual_tools}
        called = {call["function"]["name"] for reply in replies for call in reply.get("tool_calls", [])}
        lists_tools = any("<tools>" in message["content"] for message in opening)
        return self.usual_tools if called <= names and not lists_tools else []

    def _render(self, opening: list[Message], tools: list[Schema], rest: list[Message]) -> Row:
        """Piece by piece, as an episode grows, so that no template rewrites an earlier turn."""
        chat, tool_format = self.file.chat, self.file.tool_format
        tokens = chat.prompt(*tool_format.write_prompt(opening, tools))
        trained: list[int] = []
        rest = conversations.with_tool_names(conversations.unwrapped_results(chat, rest, tool_format.native))
        for is_reply, run in itertools.groupby(rest, key=lambda message: message["role"] == "assistant"):
            messages = list(run)
            if not is_reply:
                tokens += chat.follow_up(tokens[-1], tool_format.write(messages, [])[0])
                continue
            if len(messages) > 1:
                raise UnusableRow("one reply follows another, which no episode has")
            sampled = tool_format.as_sampled(messages[0], tokens, tools).tokens
            if messages[0].get("weight") != 0:
                trained += range(len(tokens), len(tokens) + len(sampled))
            tokens += sampled
        return self._fitting(tokens, trained)

    def _fitting(self, tokens: list[int], trained: list[int]) -> Row:
        length, limit = trained[-1] + 1, self.file.limits.max_model_len
        if length > limit:
            raise UnusableRow(f"the demonstration is too long for --max-model-len {limit}")
        return Row(tokens[:length], trained, {})

    def _require_unseen(self, request: int | None) -> None:
        if request in self.held_out:
            raise UnusableRow("its request is held out for evaluation")


def _opening(task: Task) -> tuple[list[Message], list[Schema]]:
    with contextlib.suppress(TaskError):
        return task.opening()
    return [], []


def _at_first_reply(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    for index, message in enumerate(messages):
        if index > 0 and message["role"] == "assistant" and message.get("weight") != 0:
            return messages[:index], messages[index:]
    raise UnusableRow("no reply to train on")


def _say_missed_rewards(experts: list[Expert]) -> None:
    """Play a sample's replies through the environment."""
    known = [(expert.task, expert.replies) for expert in experts if expert.task]
    if not known:
        say("note: no expert's conversation is of one of the task's problems, so their rewards cannot be checked")
        return
    sample = random.Random(0).sample(known, min(len(known), DEMONSTRATIONS_CHECKED))
    missed = missed_rewards(sample)
    found = f"{len(missed)} of {len(sample)} sampled expert rows would not earn the full reward"
    say(f"warning: {found}, such as {missed[0]}" if missed else found)

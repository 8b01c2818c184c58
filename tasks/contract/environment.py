"""One episode of a task file: its tools are called, and its results checked, on the recipe's behalf."""

import contextlib
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pydantic
import transformers

from runtime.chat.call_syntax import Call, Schema
from runtime.chat.conversations import read_message
from runtime.chat.template import Chat
from runtime.chat.tool_formats import ToolFormat, cut_to
from tasks.contract.worker import Worker
from utils.chat import Message
from utils.data import UnusableRow
from utils.episodes import Completion, Outage, TaskError, checked_reward
from utils.errors import RunError, require
from utils.redaction import hide

MAX_ERROR_CHARS = 300
ABSENT = object()


def optional(owner: Any, name: str) -> Any:
    """A member of the contract that only counts as a function or a method: tasks have attributes of their own."""
    member = getattr(owner, name, None)
    return member if inspect.isroutine(member) else None


def _are_dictionaries(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


@contextlib.contextmanager
def task_at_fault() -> Iterator[None]:
    """Around our handling of what the task has returned."""
    try:
        yield
    except TaskError:
        raise
    except Exception as error:
        raise TaskError(error) from None


@functools.lru_cache(maxsize=256)
def _schema(function: Callable[..., Any]) -> Schema:
    schema = transformers.utils.get_json_schema(function)
    schema["function"].pop("return", None)  # templates would print it, and models have not seen that
    return schema


class Limits(NamedTuple):
    """In tokens."""

    max_model_len: int
    max_response_tokens: int
    max_observation_tokens: int = sys.maxsize


class Observation(NamedTuple):
    messages: list[Message]
    tokens: list[int]


class TaskEnvironment:
    """The file's `Environment` as a recipe plays it. Any attribute that this class lacks is the task's own."""

    def __init__(self, own: Any, worker: Worker, chat: Chat, tool_format: ToolFormat, limits: Limits) -> None:
        self._own, self._worker, self._episode = own, worker, worker.episode
        self._chat, self._tool_format, self._limits = chat, tool_format, limits
        self._file = inspect.getfile(type(own))
        self._functions: dict[str, Any] = {}  # the tools that we call, by name
        self._schemas: list[Schema] = []
        self._transcript: list[Message] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._own, name, value)

    @property
    def own(self) -> Any:
        return self._own

    @property
    def own_transcript(self) -> list[Message]:
        """All messages so far. Each reply has its `token_ids`."""
        return [dict(message) for message in self._transcript]

    async def call_own(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Any further method of the task, on the episode's thread and within its time."""
        return await self._worker.call(function, *arguments)

    # ---- The opening ----

    async def prompt(self) -> Observation:
        with task_at_fault():
            opening = self._opening(await self._first_messages())
            if len(opening.tokens) >= self._limits.max_model_len:
                raise UnusableRow(f"the prompt is too long for --max-model-len {self._limits.max_model_len}")
        self._transcript += opening.messages
        return opening

    async def rendered_prompt(self) -> str:
        """For the check of every row at the start, which has no time to tokenise."""
        with task_at_fault():
            messages, schemas = self._tool_format.write_prompt(await self._first_messages(), self._schemas)
            return self._chat.render(self._chat.escape(messages), prompt=True, tools=schemas)

    async def _first_messages(self) -> list[Message]:
        messages = await self._worker.call(self._own.prompt)
        problem = f'{self._file}: prompt() must return messages, such as [{{"role": "user", "content": "Hi"}}]'
        require(_are_dictionaries(messages), problem)
        for tool in getattr(self._own, "tools", None) or []:
            if isinstance(tool, dict):  # a schema is only shown: `step` gets the replies that call it
                self._schemas.append(tool)
                continue
            schema = self._schema_of(tool)
            self._functions[schema["function"]["name"]] = tool
            self._schemas.append(schema)
        if self._functions:
            self._tool_counts()
        return [read_message(message) for message in messages]

    def _opening(self, messages: list[Message]) -> Observation:
        written, schemas = self._tool_format.write_prompt(messages, self._schemas)
        return Observation(written, self._chat.prompt(written, schemas))

    def _schema_of(self, tool: Any) -> Schema:
        try:
            return _schema(getattr(tool, "__func__", tool))  # all episodes share a method's function
        except Exception as error:
            advice = "a tool is a function with type hints, and a docstring whose `Args:` describes each argument"
            raise RunError(f"{self._file}: {advice}: {error}") from error

    # ---- A turn ----

    def read_reply(self, completion: Completion) -> tuple[Completion, str]:
        """The part of a completion that counts, and its text, with any thought between <think> tags."""
        return completion, self._tool_format.tagged(self._episode.tokens, self._chat.decode(completion.text_tokens))

    async def step(self, reply: str, finished: bool = True) -> Observation | None:
        """What follows the episode's last turn: its calls' results, or the task's observation. None ends the episode.

        A reply that was not `finished` takes no action.
        """
        sampled = self._episode.tokens[self._episode.turns[-1].start :]
        self._transcript.append({"role": "assistant", "content": reply, "token_ids": sampled})
        with task_at_fault():
            observation = await self._respond(reply, finished)
        if observation:
            self._transcript += observation.messages
        return observation

    async def _respond(self, reply: str, finished: bool) -> Observation | None:
        messages = await self._following_messages(reply) if finished else None
        if messages is None:
            return None
        return Observation(messages, self._chat.follow_up(self._episode.tokens[-1], messages))

    async def _following_messages(self, reply: str) -> list[Message] | None:
        calls = self._tool_format.read(reply, self._schemas).calls if self._functions else []
        if calls:
            results = []
            for number, call in enumerate(calls):
                result = {"role": "tool", "name": str(call.name), "tool_call_id": f"call{number:05}"}
                results.append(result | {"content": await self._run_tool(call)})
            return self._written_to_fit(results)
        if not callable(getattr(self._own, "step", None)):
            return None
        observation = await self._worker.call(self._own.step, reply)
        if observation is None:
            return None
        require(not isinstance(observation, tuple), f"{self._file}: step() must return text, messages or None")
        if isinstance(observation, dict) and "role" in observation:
            observation = [observation]
        if _are_dictionaries(observation) and all("role" in message for message in observation):
            return self._written_to_fit([read_message(message) for message in observation])
        return [{"role": "user", "content": str(observation)}]

    async def play_written(self, replies: Iterable[str]) -> None:
        """Go on with these in the place of sampled replies, until the task ends the episode."""
        with task_at_fault():
            for written in replies:
                completion, reply = self.read_reply(self._chat.scripted(written, self._episode.tokens))
                self._episode.add_turn(completion, reply)
                observation = await self.step(reply)
                if observation is None:
                    return
                self._episode.observe(*observation)

    def _tool_counts(self) -> dict[str, int]:
        return self._episode.info.setdefault("tools", {"calls": 0, "errors": 0, "cut": 0})

    def _count_tool_error(self, problem: str) -> str:
        self._tool_counts()["errors"] += 1
        self._episode.info["tool_error"] = hide(f"error: {problem}")[:MAX_ERROR_CHARS]
        return self._episode.info["tool_error"]

    async def _run_tool(self, call: Call) -> str:
        """The tool's result, or a short error for the model to read."""
        self._tool_counts()["calls"] += 1
        if call.name is None:
            return self._count_tool_error("the call is malformed")
        if call.name not in self._functions:
            return self._count_tool_error(f"the tools are {', '.join(self._functions)}")
        if not isinstance(call.arguments, dict):
            return self._count_tool_error("the arguments are not an object")
        checked = pydantic.validate_call(config={"arbitrary_types_allowed": True})(self._functions[call.name])
        try:
            result = await self._worker.call(checked, **call.arguments)
        except TaskError as error:
            if error.overdue or isinstance(error.cause, Outage):
                raise
            return self._count_tool_error(_in_short(error.cause))
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    def _written_to_fit(self, messages: list[Message]) -> list[Message]:
        """In the tool format, with results cut to leave room for a whole reply, or for half of the context left."""
        results = [message for message in messages if message["role"] == "tool"]
        if results:
            emptied = [
                message | {"content": " [cut]"} if message["role"] == "tool" else message for message in messages
            ]
            markup = self._chat.follow_up(self._episode.tokens[-1], self._tool_format.write(emptied, [])[0])
            left = self._limits.max_model_len - len(self._episode.tokens) - len(markup)
            room = left - min(self._limits.max_response_tokens, left // 2)
            for result in results:
                self._cut(result, min(room // len(results), self._limits.max_observation_tokens))
        return self._tool_format.write(messages, [])[0]

    def _cut(self, result: Message, limit: int) -> None:
        fitted = cut_to(self._chat, result["content"], limit)
        if fitted != result["content"]:
            result["content"] = fitted
            self._episode.info["cut"] = True
            if self._functions:
                self._tool_counts()["cut"] += 1

    # ---- The grade ----

    async def reward(self) -> float | dict[str, float]:
        """A task that has only a `grade_group` starts from 0."""
        with task_at_fault():
            self._own.truncated = self._episode.truncated
            if not callable(getattr(self._own, "reward", None)):
                return 0.0
            return checked_reward(await self._worker.call(self._own.reward))

    async def is_correct(self) -> bool:
        """Once the episode has its reward."""
        with task_at_fault():
            correct = await self._worker.call(getattr, self._own, "correct", ABSENT)
            self._episode.correct_by_reward = correct is ABSENT
            if correct is ABSENT:
                return self._episode.reward >= 1
            return bool(await self._worker.call(correct) if callable(correct) else correct)


def _in_short(error: BaseException) -> str:
    if isinstance(error, pydantic.ValidationError):
        return "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
    return f"{type(error).__name__}: {error}"

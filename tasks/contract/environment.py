"""One episode of a task file: its tools are called, and its results checked, on the recipe's behalf."""

import contextlib
import copy
import functools
import inspect
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pydantic
import transformers

from runtime.chat.call_syntax import Call, Schema
from runtime.chat.conversations import read_message
from runtime.chat.replies import Reply
from runtime.chat.template import Chat
from runtime.chat.tool_formats import ToolFormat, cut_to
from tasks.contract.alarms import OwnCall
from tasks.contract.drawing import Draws
from tasks.contract.supervisor import Supervisor
from utils.chat import Message
from utils.data import UnusableRow
from utils.episodes import Completion, NoReward, Outage, TaskError, checked_reward
from utils.errors import RunError, require
from utils.redaction import hide, hide_within

MAX_ERROR_CHARS = 300
USUAL_TOKEN_CHARS = 4
ABSENT = object()
_checking_arguments = pydantic.validate_call(config={"arbitrary_types_allowed": True})


def optional(owner: Any, name: str) -> Any:
    """A member of the contract that only counts as a function or a method: tasks have attributes of their own."""
    member = getattr(owner, name, None)
    return member if inspect.isroutine(member) else None


def wanted_by(function: Callable[..., Any], **offers: Any) -> dict[str, Any]:
    """Those that the function has a parameter for."""
    return {name: value for name, value in offers.items() if name in inspect.signature(function).parameters}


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


class EndEpisode(Exception):
    """A tool raises this to end its episode, which is then graded as usual and is not truncated."""


class Tool(NamedTuple):
    """A tool whose schema is given, and not read from its function, which gets the arguments as they were written."""

    schema: Schema
    function: Callable[..., Any]


class Limits(NamedTuple):
    """In tokens."""

    max_model_len: int
    max_response_tokens: int
    max_observation_tokens: int = sys.maxsize


class Observation(NamedTuple):
    messages: list[Message]
    tokens: list[int]


class TaskEnvironment:
    """The file's `Environment` as a recipe drives it. Any attribute that this class lacks is the task's own."""

    def __init__(
        self, supervisor: Supervisor, draws: Draws, chat: Chat, tool_format: ToolFormat, limits: Limits
    ) -> None:
        self._own, self._supervisor, self._episode, self._draws = supervisor.own, supervisor, supervisor.episode, draws
        self._chat, self._tool_format, self._limits = chat, tool_format, limits
        self._file = inspect.getfile(type(self._own))
        self._functions: dict[str, Tool | Callable[..., Any]] = {}  # the tools that we call, by name
        self._schemas: list[Schema] = []
        self._transcript: list[Message] = []
        self._failed_calls: list[int] = []  # the places of their results in the transcript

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
        """All messages so far, the same under any tool format. Each reply has its `token_ids`."""
        transcript = copy.deepcopy(self._transcript)
        for place in self._failed_calls:
            transcript[place]["is_error"] = True
        return transcript

    @property
    def tool_schemas(self) -> list[Schema]:
        """Once it has been prompted."""
        return self._schemas

    async def call_own(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Any further method of the task, on the episode's thread and within its time."""
        return await self._supervisor.call(function, *arguments)

    # ---- The opening ----

    async def prompt(self) -> Observation:
        with task_at_fault():
            messages = await self._first_messages()
            opening = self._opening(messages)
            if len(opening.tokens) >= self._limits.max_model_len:
                raise UnusableRow(f"the prompt is too long for --max-model-len {self._limits.max_model_len}")
        self._transcript += messages
        self._episode.prompt_messages, self._episode.tools = len(opening.messages), self._schemas
        return opening

    async def rendered_prompt(self) -> tuple[list[Message], str]:
        """The messages and their text, for the check of every row at the start, which has no time to tokenise."""
        with task_at_fault():
            messages = await self._first_messages()
            written, schemas = map(self._chat.escape, self._tool_format.write_prompt(messages, self._schemas))
            return messages, self._chat.render(written, prompt=True, tools=schemas)

    async def _first_messages(self) -> list[Message]:
        messages = await self._supervisor.call(self._draws.call, self._own.prompt)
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
        if isinstance(tool, Tool):
            schema = tool.schema if "function" in tool.schema else {"type": "function", "function": tool.schema}
            require("name" in schema["function"], f"{self._file}: the schema of a Tool has no `name`")
            return schema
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
        try:
            with task_at_fault():
                return await self._respond(reply, finished)
        except TaskError as error:
            if isinstance(error.cause, EndEpisode):
                return None
            raise

    async def _respond(self, reply: str, finished: bool) -> Observation | None:
        if not finished:
            return None
        parts = self._tool_format.read(reply, self._schemas) if self._functions else None
        messages = await self._run_calls(parts) if parts and parts.calls else await self._own_step(reply)
        return None if messages is None else self._observation_to_fit(messages)

    async def _run_calls(self, reply: Reply) -> list[Message]:
        ids = [f"call{number:05}" for number in range(len(reply.calls))]
        self._record_calls(reply.text, dict(zip(ids, reply.calls, strict=True)))
        results = []
        for call_id, call in zip(ids, reply.calls, strict=True):
            errors_before = self._tool_counts()["errors"]
            content = hide(await self._run_tool(call))
            results.append({"role": "tool", "name": str(call.name), "tool_call_id": call_id, "content": content})
            if self._tool_counts()["errors"] > errors_before:
                self._failed_calls.append(len(self._transcript))
            self._transcript.append(results[-1])  # now, since the next call may end the episode
        return results

    def _record_calls(self, text: str, calls: dict[str, Call]) -> None:
        """With the last reply of the transcript. A malformed call is only in its `content`."""
        entries = []
        for call_id, call in calls.items():
            if call.name and isinstance(call.arguments, dict):
                entries.append({"id": call_id, "type": "function", "function": copy.deepcopy(call._asdict())})
        if entries:
            self._transcript[-1] |= {"text": text, "tool_calls": entries}

    async def _own_step(self, reply: str) -> list[Message] | None:
        if not callable(getattr(self._own, "step", None)):
            return None
        observation = await self._supervisor.call(self._own.step, reply)
        if observation is None:
            return None
        require(not isinstance(observation, tuple), f"{self._file}: step() must return text, messages or None")
        if isinstance(observation, dict) and "role" in observation:
            observation = [observation]
        if _are_dictionaries(observation) and all("role" in message for message in observation):
            messages = [read_message(message) for message in observation]
        else:
            messages = [{"role": "user", "content": str(observation)}]
        messages = hide_within(messages)
        self._transcript += messages
        return messages

    async def play_written(self, replies: Iterable[str | Message]) -> None:
        """Go on with these in the place of sampled replies, until the task ends the episode."""
        with task_at_fault():
            for written in [replies] if isinstance(replies, str | dict) else replies:
                message = {"content": written} if isinstance(written, str) else _as_reply(written)
                sampled = self._tool_format.as_sampled(message, self._episode.tokens, self._schemas)
                completion, reply = self.read_reply(sampled)
                self._episode.add_turn(completion, reply)
                observation = await self.step(reply)
                if observation is None:
                    return
                self._episode.observe(*observation)

    def _tool_counts(self) -> dict[str, int]:
        return self._episode.info.setdefault("tools", {"calls": 0, "errors": 0, "cut": 0})

    def _count_tool_error(self, problem: str) -> str:
        self._tool_counts()["errors"] += 1
        error = hide(f"error: {problem}")
        if len(error) > MAX_ERROR_CHARS:  # a traceback ends with its cause
            error = f"{error[: MAX_ERROR_CHARS // 3]} [cut] {error[-MAX_ERROR_CHARS * 2 // 3 :]}"
        self._episode.info["tool_error"] = error
        return error

    async def _run_tool(self, call: Call) -> str:
        """The tool's result, or a short error for the model to read."""
        self._tool_counts()["calls"] += 1
        if call.name is None:
            return self._count_tool_error("the call is malformed")
        if call.name not in self._functions:
            return self._count_tool_error(f"the tools are {', '.join(self._functions)}")
        if not isinstance(call.arguments, dict):
            return self._count_tool_error("the arguments are not an object")
        tool = self._functions[call.name]
        function = tool.function if isinstance(tool, Tool) else _checking_arguments(tool)
        try:
            result = await self._supervisor.call(function, **call.arguments)
        except TaskError as error:
            if error.overdue or isinstance(error.cause, Outage | NoReward | EndEpisode):
                raise
            return self._count_tool_error(_in_short(error.cause))
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    def _observation(self, messages: list[Message]) -> Observation:
        written, _ = self._tool_format.write(messages, [])
        return Observation(written, self._chat.follow_up(self._episode.tokens[-1], written))

    def _observation_to_fit(self, messages: list[Message]) -> Observation:
        """With results cut to leave room for a whole reply, or for half of the context left."""
        results = [message for message in messages if message["role"] == "tool"]
        if not results:
            return self._observation(messages)
        emptied = [message | {"content": " [cut]"} if message["role"] == "tool" else message for message in messages]
        left = self._limits.max_model_len - len(self._episode.tokens) - len(self._observation(emptied).tokens)
        room = left - min(self._limits.max_response_tokens, left // 2)
        limit = min(room // len(results), self._limits.max_observation_tokens)  # of each result
        if sum(len(result["content"]) for result in results) <= USUAL_TOKEN_CHARS * limit:
            whole = self._observation(messages)
            if len(whole.tokens) <= limit:  # as it mostly is, and then no result is tokenised a second time
                return whole
        for result in results:
            self._cut(result, limit)
        return self._observation(messages)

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
            options = wanted_by(self._own.reward, episode=self._episode)
            if "transcript" in inspect.signature(self._own.reward).parameters:  # only then is it worth its copy
                options["transcript"] = self.own_transcript
            method = self._own.reward
            call = OwnCall(functools.partial(method, **options), name=getattr(method, "__func__", None))
            return checked_reward(await self._supervisor.run(call))

    async def is_correct(self) -> bool | None:
        """Once the episode has its reward. Where the group is still to be graded, that asks again."""
        if self._supervisor.awaits_grade:
            return False
        with task_at_fault():
            correct = await self._supervisor.call(getattr, self._own, "correct", ABSENT)
            self._episode.correct_by_reward = correct is ABSENT
            if correct is ABSENT:
                return self._episode.reward >= 1
            verdict = await self._supervisor.call(correct) if callable(correct) else correct
            return None if isinstance(verdict, float) and math.isnan(verdict) else bool(verdict)

    async def record_metrics(self) -> None:
        """Once the episode has all of its reward. None, or a number that is not finite, stands for no value."""
        if metrics := optional(self._own, "metrics"):
            with task_at_fault():
                given = await self._supervisor.call(metrics, **wanted_by(metrics, episode=self._episode))
                are_numbers = isinstance(given, dict) and not any(isinstance(value, str) for value in given.values())
                require(are_numbers, f"{self._file}: metrics() must return a dictionary of numbers, not {given!r:.200}")
                numbers = {str(name): float(value) for name, value in given.items() if value is not None}
                self._episode.info["metrics"] = {name: value for name, value in numbers.items() if math.isfinite(value)}


def _as_reply(written: Any) -> Message:
    problem = "demonstration() must return the expert's replies alone, each as text or as an assistant's message"
    require(isinstance(written, dict) and written.get("role", "assistant") == "assistant", problem)
    return read_message({"role": "assistant"} | written)


def _in_short(error: BaseException) -> str:
    if isinstance(error, pydantic.ValidationError):
        return "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
    return f"{type(error).__name__}: {error}"

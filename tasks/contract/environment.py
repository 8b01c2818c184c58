"""One episode of a task file: its tools are called, and its results checked, on the recipe's behalf."""

import asyncio
import functools
import inspect
import json
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import pydantic
import transformers

from runtime.chat.conversations import read_message
from runtime.chat.template import Chat
from runtime.chat.tool_formats import Call, Schema, ToolFormat, cut_to
from utils.chat import Message
from utils.data import UnusableRow
from utils.episodes import Episode
from utils.errors import RunError, require

MAX_ERROR_CHARS = 300
_starting_loop = threading.Lock()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all episodes, so that they can share an async client."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def optional(owner: Any, name: str) -> Any:
    """A member of the contract that only counts as a function or a method: tasks have attributes of their own."""
    member = getattr(owner, name, None)
    return member if inspect.isroutine(member) else None


def _are_dictionaries(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


class Limits(NamedTuple):
    """In tokens."""

    max_model_len: int
    max_response_tokens: int
    max_observation_tokens: int = sys.maxsize


class TaskEnvironment:
    """The file's `Environment`, which is `own`, as a recipe plays it."""

    def __init__(self, own: Any, episode: Episode, chat: Chat, tool_format: ToolFormat, limits: Limits) -> None:
        self.own, self.episode = own, episode
        self.chat, self.tool_format, self.limits = chat, tool_format, limits
        self.file = inspect.getfile(type(own))
        self.tools: dict[str, Any] = {}
        self.tool_schemas: list[Schema] = []
        self.awaited: Future[Any] | None = None

    def may_use_tools(self) -> bool:
        return bool(getattr(self.own, "tools", None))

    def call(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """A plain or async function of the task."""
        result = function(*arguments, **options)
        if not inspect.iscoroutine(result):
            return result
        with _starting_loop:
            loop = _event_loop()
        self.awaited = asyncio.run_coroutine_threadsafe(result, loop)
        return self.awaited.result()

    def prompt(self) -> tuple[list[Message], list[int]]:
        """The messages that open the episode, and their tokens."""
        messages = self.call(self.own.prompt)
        problem = f'{self.file}: prompt() must return messages, such as [{{"role": "user", "content": "Hi"}}]'
        require(_are_dictionaries(messages), problem)
        for tool in getattr(self.own, "tools", None) or []:
            if isinstance(tool, dict):  # a schema is only shown: `step` gets the replies that call it
                self.tool_schemas.append(tool)
                continue
            schema = self._schema(tool)
            self.tools[schema["function"]["name"]] = tool
            self.tool_schemas.append(schema)
        if self.tools:
            self.count_tools()
        return self._opening(messages)

    def count_tools(self) -> dict[str, int]:
        return self.episode.info.setdefault("tools", {"calls": 0, "errors": 0, "cut": 0})

    def _opening(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        written, schemas = self.tool_format.write_prompt([read_message(one) for one in messages], self.tool_schemas)
        tokens = self.chat.prompt(written, schemas)
        if len(tokens) >= self.limits.max_model_len:
            raise UnusableRow(f"the prompt is too long for --max-model-len {self.limits.max_model_len}")
        return written, tokens

    def _schema(self, tool: Any) -> Schema:
        try:
            schema = transformers.utils.get_json_schema(tool)
        except Exception as error:
            advice = "a tool is a function with type hints, and a docstring whose `Args:` describes each argument"
            raise RunError(f"{self.file}: {advice}: {error}") from error
        schema["function"].pop("return", None)  # templates would print it, and models have not seen that
        return schema

    def step(self, reply: str) -> list[Message] | None:
        """The messages that follow a reply: its calls' results, or the task's observation. None ends the episode."""
        calls = self.tool_format.read(reply, self.tool_schemas).calls if self.tools else []
        if calls:
            results = []
            for number, call in enumerate(calls):
                result = {"role": "tool", "name": str(call.name), "tool_call_id": f"call{number:05}"}
                results.append(result | {"content": self._run_tool(call)})
            return self._written_to_fit(results)
        observation = self.call(self.own.step, reply) if callable(getattr(self.own, "step", None)) else None
        if observation is None:
            return None
        require(not isinstance(observation, tuple), f"{self.file}: step() must return text, messages or None")
        if _are_dictionaries(observation) and all("role" in message for message in observation):
            return self._written_to_fit([read_message(message) for message in observation])
        return [{"role": "user", "content": str(observation)}]

    def play_written(self, replies: Iterable[str]) -> None:
        """Go on with these in the place of sampled replies, until the task ends the episode."""
        for reply in replies:
            self.episode.add_turn(self.chat.scripted(reply), reply)
            observation = self.step(reply)
            if observation is None:
                return
            self.episode.observe(observation, self.chat.follow_up(self.episode.tokens[-1], observation))

    def _run_tool(self, call: Call) -> str:
        """The tool's result, or a short error for the model to read."""
        self.count_tools()["calls"] += 1
        if call.name is None:
            problem = "the call is malformed"
        elif call.name not in self.tools:
            problem = f"the tools are {', '.join(self.tools)}"
        elif not isinstance(call.arguments, dict):
            problem = "the arguments are not an object"
        else:
            checked = pydantic.validate_call(config={"arbitrary_types_allowed": True})(self.tools[call.name])
            try:
                result = self.call(checked, **call.arguments)
                return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
            except pydantic.ValidationError as error:
                problem = "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
        self.count_tools()["errors"] += 1
        return f"error: {problem}"[:MAX_ERROR_CHARS]

    def _written_to_fit(self, messages: list[Message]) -> list[Message]:
        """In the tool format, with results cut to leave room for a whole reply, or for half of the context left."""
        results = [message for message in messages if message["role"] == "tool"]
        if results:
            emptied = [
                message | {"content": " [cut]"} if message["role"] == "tool" else message for message in messages
            ]
            markup = self.chat.follow_up(self.episode.tokens[-1], self.tool_format.write(emptied, [])[0])
            left = self.limits.max_model_len - len(self.episode.tokens) - len(markup)
            room = left - min(self.limits.max_response_tokens, left // 2)
            for result in results:
                self._cut(result, min(room // len(results), self.limits.max_observation_tokens))
        return self.tool_format.write(messages, [])[0]

    def _cut(self, result: Message, limit: int) -> None:
        fitted = cut_to(self.chat, result["content"], limit)
        if fitted != result["content"]:
            result["content"] = fitted
            self.episode.info["cut"] = True
            if self.tools:
                self.count_tools()["cut"] += 1

    def reward(self) -> Any:
        self.own.truncated = self.episode.truncated
        return self.call(self.own.reward)

    @property
    def correct(self) -> bool:
        """Once the reward is set."""
        correct = getattr(self.own, "correct", self.episode.reward >= 1)
        return bool(self.call(correct) if callable(correct) else correct)

    def close(self) -> None:
        if self.awaited:
            self.awaited.cancel()  # it is still running if the episode ran out of time
        if hasattr(self.own, "close"):
            self.call(self.own.close)

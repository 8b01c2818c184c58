"""How a model is told of tools, and how its calls are read. Prompt and parser always share one format."""

import copy
import importlib.util
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from runtime.chat.conversations import read_message, tools_as_text
from runtime.chat.masking import render_last_reply
from runtime.chat.template import MAX_TEXT_CHARS, Chat
from utils.chat import Message, strip_reasoning
from utils.errors import RunError, require

Schema = dict[str, Any]
CALL_BLOCK = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
LENIENT_CALL_BLOCK = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
MAX_TOKEN_CHARS = 256  # more than any token has; it bounds how much of a huge result is tokenised
TEXT_INSTRUCTION = '\nTo call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'
VLLM_PARSERS = ("llama3_json", "qwen3_xml", "glm45", "olmo3", "pythonic", "mistral")  # tried in this order
PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Look a word up.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string"}, "count": {"type": "integer"}}},
    },
}


class Call(NamedTuple):
    name: str | None  # None where the call could not be read
    arguments: Any


class Reply(NamedTuple):
    text: str  # without reasoning and calls
    calls: list[Call]


Parser = Callable[[str, list[Schema]], Reply]
UNREADABLE = Call(None, None)
PROBE_CALLS = [Call("look_up", {"word": "tree", "count": 2})]


@dataclass
class ToolFormat:
    description: str
    parser: Parser
    native: bool  # the chat template writes tools, calls and results
    without_reasoning: Callable[[str], str] = strip_reasoning
    instruction: str = TEXT_INSTRUCTION  # follows the tools, in the text format

    def write(self, messages: list[Message], schemas: list[Schema]) -> tuple[list[Message], list[Schema] | None]:
        """The messages and the tools to give the template."""
        if self.native:
            return messages, schemas or None
        messages = tools_as_text(copy.deepcopy(messages), schemas)
        if schemas:
            messages[0]["content"] += self.instruction
        return _joined(messages), None

    def write_prompt(self, messages: list[Message], schemas: list[Schema]) -> tuple[list[Message], list[Schema] | None]:
        """The same for a prompt. One that has written its tools and calls itself keeps the role of its results."""
        if self.native or schemas or any("tool_calls" in message for message in messages):
            return self.write(messages, schemas)
        return _joined(messages), None

    def read(self, reply: str, schemas: list[Schema]) -> Reply:
        """A call that is only drafted in the reasoning does not count."""
        text = self.without_reasoning(reply)
        if not schemas:
            return Reply(text, [])
        try:
            return self.parser(text, schemas)
        except Exception:  # each library has its own errors
            return Reply("", [UNREADABLE])


def _joined(messages: list[Message]) -> list[Message]:
    """Several results in a row become one message, since some templates insist that roles alternate."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            joined[-1] = {"role": "user", "content": f"{joined[-1]['content']}\n{message['content']}"}
        else:
            joined.append({"role": message["role"], "content": message["content"]})
    return joined


def call_blocks(reply: str) -> list[str]:
    """What stands between each pair of <tool_call> tags."""
    return [block for block, closing_tag in CALL_BLOCK.findall(reply) if closing_tag]


def parse_hermes(reply: str, schemas: list[Schema]) -> Reply:
    """A call that lacks its closing tag ends where the next begins."""
    calls = []
    for block in LENIENT_CALL_BLOCK.findall(reply):
        try:
            call = json.loads(block)
        except (ValueError, RecursionError):
            call = None
        is_call = isinstance(call, dict) and isinstance(call.get("name"), str)
        calls.append(Call(call["name"], call.get("arguments", {})) if is_call else UNREADABLE)
    return Reply(LENIENT_CALL_BLOCK.sub("", reply).strip(), calls)


def _transformers_parser(chat: Chat) -> Parser:
    def parse(reply: str, schemas: list[Schema]) -> Reply:
        message = chat.tokenizer.parse_response(reply, prefix="", tools=schemas)
        functions = [call["function"] for call in message.get("tool_calls") or []]
        calls = [Call(str(function["name"]), function.get("arguments") or {}) for function in functions]
        return Reply(message.get("content") or "", calls)

    return parse


def _vllm_request(schemas: list[Schema]) -> Any:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    return ChatCompletionRequest(messages=[], tools=schemas or None)


def _vllm_parser(chat: Chat, name: str) -> Parser:
    def parse(reply: str, schemas: list[Schema]) -> Reply:
        from vllm.tool_parsers import ToolParserManager

        request = _vllm_request(schemas)
        parser = ToolParserManager.get_tool_parser(name)(chat.tokenizer, request.tools)  # it holds state
        found = parser.extract_tool_calls(reply, request)
        calls = [Call(call.function.name, json.loads(call.function.arguments)) for call in found.tool_calls]
        return Reply(found.content or "", calls)

    return parse


def _vllm_reasoning_parser(chat: Chat, name: str) -> Callable[[str], str]:
    from vllm.reasoning import ReasoningParserManager

    def without_reasoning(reply: str) -> str:
        parser = ReasoningParserManager.get_reasoning_parser(name)(chat.tokenizer)
        _, content = parser.extract_reasoning(reply, _vllm_request([]))
        return content or ""

    try:
        without_reasoning("a reply")
    except Exception as error:
        raise RunError(f"--reasoning-parser {name} does not work for this model: {error}") from error
    return without_reasoning


def _templates_own_call(chat: Chat) -> str | None:
    """A call as the template writes it; None unless the template also shows the tool, and then a result."""
    function = PROBE_CALLS[0]._asdict()
    call = read_message({"role": "assistant", "tool_calls": [{"id": "call00001", "function": function}]})
    result = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": "a plant"}
    try:
        text, start = render_last_reply(chat, [{"role": "user", "content": "?"}, call], [PROBE_SCHEMA])
        shows_result = "a plant" in chat.decode(chat.follow_up(chat.stop_ids[0], [result]))
    except RunError:
        return None
    if "look_up" not in text[:start] or not shows_result:
        return None
    reply = text[start:]
    for stop in chat.stop_texts:
        reply = reply.removesuffix(stop)
    return reply


def hermes_format(chat: Chat) -> ToolFormat:
    """For a task that reads <tool_call> blocks itself, and says so in its prompt. Other calls must not be shown."""
    native = parse_hermes(_templates_own_call(chat) or "", []).calls == PROBE_CALLS
    description = "the model's own, which is Hermes" if native else "the text format"
    return ToolFormat(description, parse_hermes, native, instruction="")


def _candidates(chat: Chat) -> Iterator[ToolFormat]:
    if getattr(chat.tokenizer, "response_template", None):
        yield ToolFormat("the model's own, read by transformers", _transformers_parser(chat), native=True)
    yield ToolFormat("the model's own, which is Hermes", parse_hermes, native=True)
    for name in VLLM_PARSERS if importlib.util.find_spec("vllm") else ():
        yield ToolFormat(f"the model's own, read by vLLM's {name}", _vllm_parser(chat, name), native=True)


def choose_format(chat: Chat, tool_parser: str | None = None, reasoning_parser: str | None = None) -> ToolFormat:
    """The first parser that reads back a call that the model's own template wrote; or else the text format."""
    if tool_parser or reasoning_parser:
        require(importlib.util.find_spec("vllm"), "the parsers that you named need vLLM")
    own_call = _templates_own_call(chat)

    def fits(candidate: ToolFormat) -> bool:
        return own_call is not None and candidate.read(own_call, [PROBE_SCHEMA]).calls == PROBE_CALLS

    if tool_parser:
        chosen = ToolFormat(f"the model's own, read by vLLM's {tool_parser}", _vllm_parser(chat, tool_parser), True)
        require(
            fits(chosen), f"--tool-call-parser {tool_parser} cannot read the calls that the model's template writes"
        )
    else:
        reason = "no parser reads the model's own" if own_call else "the chat template has none of its own"
        text_format = ToolFormat(f"the text format, since {reason}", parse_hermes, native=False)
        chosen = next(filter(fits, _candidates(chat)), text_format)
    if reasoning_parser:
        chosen.without_reasoning = _vllm_reasoning_parser(chat, reasoning_parser)
    return chosen


def cut_to(chat: Chat, text: str, limit: int) -> str:
    """At most `limit` tokens of the text, and a mark if it had more."""
    limit = max(limit, 0)
    tokens = chat.encode(chat.escape(text[: min((limit + 1) * MAX_TOKEN_CHARS, MAX_TEXT_CHARS // 2)]))
    return text if len(tokens) <= limit else chat.decode(tokens[:limit]) + " [cut]"

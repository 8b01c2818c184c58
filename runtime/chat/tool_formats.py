"""How a model is told of tools, and how its calls are read. Prompt and parser always share one format."""

import copy
import importlib.util
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime.chat.call_syntax import HERMES, MALFORMED, MARK, PROBE_CALL, CallSyntax, Schema, guess_syntaxes, json_call
from runtime.chat.conversations import tools_as_text, unwrapped_results
from runtime.chat.masking import PROBE_SCHEMA, own_call, reasoning_of, reply_examples
from runtime.chat.replies import END_THINK, THINK, Block, Reply, read_reply
from runtime.chat.template import MAX_TEXT_CHARS, Chat, Joined
from utils.chat import Message, alternating
from utils.episodes import Completion
from utils.errors import RunError, require

MAX_TOKEN_CHARS = 256  # more than any token has; it bounds how much of a huge result is tokenised
TEXT_INSTRUCTION = '\nTo call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'
VLLM_PARSERS = ("olmo3", "pythonic")  # for calls that are written as Python
Parser = Callable[[str, list[Schema]], tuple[str, list[dict[str, Any]]]]  # a library's: the text, and the functions


@dataclass
class ToolFormat:
    chat: Chat
    description: str = "the text format"
    native: bool = False  # the chat template writes tools, calls and results
    syntax: CallSyntax | None = HERMES
    parser: Parser | None = None  # in the place of `syntax`
    tag_thought: Callable[[str], str] | None = None  # by --reasoning-parser, in the place of the template's marks
    instruction: str = TEXT_INSTRUCTION  # follows the tools, in the text format
    prompting: dict[str, Any] = field(default_factory=dict)  # the arguments of `as_trained`, for the run's export

    def note_tools(self) -> None:
        """The run shows tools or their results, so its export must write them as the run does."""
        if not self.native:
            self.prompting["tool_instruction"] = self.instruction

    def write(self, messages: list[Message], schemas: list[Schema]) -> tuple[list[Message], list[Schema] | None]:
        """The messages and the tools to give the template."""
        if self.native:
            return messages, schemas or None
        if schemas or any(message["role"] == "tool" for message in messages):
            self.note_tools()
        messages = tools_as_text(copy.deepcopy(messages), schemas, self.chat.around_call)
        if schemas:
            messages[0]["content"] += self.instruction
        return _joined(messages), None

    def write_prompt(self, messages: list[Message], schemas: list[Schema]) -> tuple[list[Message], list[Schema] | None]:
        """The same for a prompt. One that has written its tools and calls itself keeps the role of its results."""
        if self.native or schemas or any("tool_calls" in message for message in messages):
            return self.write(unwrapped_results(self.chat, messages, self.native), schemas)
        return _joined(messages), None

    def as_sampled(self, reply: Message, prompt: Sequence[int], schemas: list[Schema]) -> Completion:
        """A written reply, with any reasoning and calls, as the model would have sampled it after `prompt`."""
        reply = {"role": "assistant"} | reply | {"weight": 1}
        if self.native and reply.get("tool_calls"):  # only the template can write them
            exchange = [*alternating(["?"]), reply]
            ((tokens, trained),) = reply_examples(self.chat, exchange, schemas, notes=set(), as_sampled=True)
            sampled = list(itertools.compress(tokens, trained))
            return Completion(sampled, logprobs=[0.0] * len(sampled), finished=True)
        thought = f"{THINK}\n{reasoning_of(reply)}\n{END_THINK}\n\n" if reasoning_of(reply) else ""
        (as_text,) = tools_as_text([reply], [], self.chat.around_call)
        return self.chat.scripted(thought + as_text["content"], prompt)

    def tagged(self, prompt: Sequence[int], sampled: str) -> str:
        """The reply as a task gets it: all of its thought is between <think> tags, even if the prompt opened it."""
        if self.tag_thought:
            return self.tag_thought(sampled)
        marks = self.chat.thought_marks
        opened = marks.opened_by(self.chat.end_of_prompt(prompt))
        return read_reply(opened + sampled, marks, self.syntax, []).tagged

    def read(self, tagged: str, schemas: list[Schema]) -> Reply:
        """Without schemas, all but the thought is text."""
        reply = read_reply(tagged, self.chat.thought_marks, self.syntax, schemas)
        if not schemas:
            return reply._replace(text=reply.answer.strip(), blocks=[])
        if self.parser:
            reply = self._parsed_by_library(reply, self.parser, schemas)
        if reply.blocks and self.chat.special.search(reply.text):  # the header of a call, as gpt-oss writes one
            return reply._replace(text="")
        return reply

    def _parsed_by_library(self, reply: Reply, parser: Parser, schemas: list[Schema]) -> Reply:
        try:
            text, functions = parser(reply.answer, schemas)
        except Exception:  # each library has its own errors
            return reply._replace(text="", blocks=[Block(reply.answer, [MALFORMED])])
        calls = [json_call(function) for function in functions]
        if not calls and self._begins_call(reply.answer):  # the libraries take a broken call for text
            calls = [MALFORMED]
        return reply._replace(text=text.strip(), blocks=[Block(reply.answer, calls)] if calls else [])

    def _begins_call(self, answer: str) -> bool:
        _, written = own_call(self.chat) or ("", "")
        before_name = written.rpartition(self.chat.thought_marks.closing)[2].partition(str(PROBE_CALL.name))[0]
        mark = re.search(MARK, before_name)
        return mark is not None and mark[0] in answer


def _joined(messages: list[Message]) -> list[Message]:
    """Several results in a row become one message, since some templates insist that roles alternate."""
    joined: list[Message] = []
    for role, run in itertools.groupby(messages, key=lambda message: message["role"]):
        texts = [message["content"] for message in run]
        if role == "user" and len(texts) > 1:
            whole = Joined("\n".join(texts))
            whole.parts, texts = texts, [whole]
        joined += [{"role": role, "content": text} for text in texts]
    return joined


def _transformers_parser(chat: Chat) -> Parser:
    def parse(answer: str, schemas: list[Schema]) -> tuple[str, list[dict[str, Any]]]:
        message = chat.tokenizer.parse_response(answer, prefix="", tools=schemas)
        return message.get("content") or "", [call["function"] for call in message.get("tool_calls") or []]

    return parse


def _vllm_request(schemas: list[Schema]) -> Any:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    return ChatCompletionRequest(messages=[], tools=schemas or None)


def _vllm_format(chat: Chat, name: str) -> ToolFormat:
    def parse(answer: str, schemas: list[Schema]) -> tuple[str, list[dict[str, Any]]]:
        from vllm.tool_parsers import ToolParserManager

        request = _vllm_request(schemas)
        parser = ToolParserManager.get_tool_parser(name)(chat.tokenizer, request.tools)  # it holds state
        found = parser.extract_tool_calls(answer, request)
        return found.content or "", [call.function.model_dump() for call in found.tool_calls]

    return ToolFormat(chat, f"the model's own, read by vLLM's {name}", native=True, syntax=None, parser=parse)


def _vllm_reasoning_parser(chat: Chat, name: str) -> Callable[[str], str]:
    from vllm.reasoning import ReasoningParserManager

    def tag_thought(reply: str) -> str:
        parser_class = ReasoningParserManager.get_reasoning_parser(name)
        parser = parser_class(chat.tokenizer, chat_template_kwargs=chat.template_kwargs)
        thought, content = parser.extract_reasoning(reply, _vllm_request([]))
        return f"{THINK}{thought}{END_THINK}{content or ''}" if thought else content or ""

    try:
        tag_thought("a reply")
    except Exception as error:
        raise RunError(f"--reasoning-parser {name} does not work for this model: {error}") from error
    return tag_thought


def _read_own_call(candidate: ToolFormat) -> Reply | None:
    """A call that the template wrote; None unless the template also shows the tool, and then a result."""
    chat = candidate.chat
    prompt, written = own_call(chat) or ("", "")
    if str(PROBE_CALL.name) not in prompt:
        return None
    result = {"role": "tool", "name": PROBE_CALL.name, "tool_call_id": "call00001", "content": "a plant"}
    try:
        shows_result = "a plant" in chat.decode(chat.follow_up(chat.stop_ids[0], [result]))
    except RunError:
        return None
    if not shows_result:
        return None
    for stop in chat.stop_texts:
        written = written.removesuffix(stop)
    return candidate.read(candidate.tagged(chat.encode(prompt), written), [PROBE_SCHEMA])


def _fits(candidate: ToolFormat) -> bool:
    reply = _read_own_call(candidate)
    return reply is not None and reply.calls == [PROBE_CALL]


def hermes_format(chat: Chat) -> ToolFormat:
    """For a task that reads <tool_call> blocks itself, and says so in its prompt. Other calls must not be shown."""
    native = ToolFormat(chat, "the model's own, which is Hermes", native=True)
    return native if _fits(native) else ToolFormat(chat, instruction="")


def _candidates(chat: Chat, written_call: str) -> Iterator[ToolFormat]:
    yield ToolFormat(chat, "the model's own, which is Hermes", native=True)
    for syntax in guess_syntaxes(written_call):
        yield ToolFormat(chat, "the model's own, as its chat template writes them", native=True, syntax=syntax)
    if getattr(chat.tokenizer, "response_template", None):
        parser = _transformers_parser(chat)
        yield ToolFormat(chat, "the model's own, read by transformers", native=True, syntax=None, parser=parser)
    for name in VLLM_PARSERS if importlib.util.find_spec("vllm") else ():
        yield _vllm_format(chat, name)


def choose_format(chat: Chat, tool_parser: str | None = None, reasoning_parser: str | None = None) -> ToolFormat:
    """The first that reads back a call that the model's own template wrote; or else the text format."""
    if tool_parser or reasoning_parser:
        require(importlib.util.find_spec("vllm"), "the parsers that you named need vLLM")
    if tool_parser:
        chosen = _vllm_format(chat, tool_parser)
        problem = f"--tool-call-parser {tool_parser} cannot read the calls that the model's template writes"
        require(_fits(chosen), problem)
    elif own := _read_own_call(ToolFormat(chat, syntax=None)):
        text_format = ToolFormat(chat, "the text format, since no parser reads the model's own")
        chosen = next(filter(_fits, _candidates(chat, own.answer)), text_format)
    else:
        chosen = ToolFormat(chat, "the text format, since the chat template has none of its own")
    if reasoning_parser:
        chosen.tag_thought = _vllm_reasoning_parser(chat, reasoning_parser)
    return chosen


def cut_to(chat: Chat, text: str, limit: int) -> str:
    """At most `limit` tokens of the text, and a mark if it had more."""
    limit = max(limit, 0)
    tokens = chat.encode(chat.escape(text[: min((limit + 1) * MAX_TOKEN_CHARS, MAX_TEXT_CHARS // 2)]))
    return text if len(tokens) <= limit else chat.decode(tokens[:limit]) + " [cut]"

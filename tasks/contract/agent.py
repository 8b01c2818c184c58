"""An agent written against the OpenAI client, as a task: `Environment.run(self, client)`.

Each episode has a Chat Completions endpoint of its own on loopback. The agent's calls become the episode's turns, so
the run's engine samples them with the run's settings, and sampled tokens are kept.
"""

import inspect
import json
import queue
import secrets
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from runtime.chat.conversations import read_message
from runtime.chat.tool_formats import Schema
from tasks.contract.environment import TaskEnvironment
from utils.chat import Message
from utils.errors import require

Response = tuple[int, dict[str, Any]]  # an HTTP status and its body


@dataclass
class AgentCall:
    messages: list[Message]
    tools: list[Schema]
    response: queue.SimpleQueue[Response] = field(default_factory=queue.SimpleQueue)


@dataclass
class Context:
    """A call and its reply. A later call that begins with both continues these very tokens."""

    said: list[Any]
    tools: list[Schema]
    tokens: list[int]
    messages: list[Message]  # for the transcript


def _refusal(message: str) -> Response:
    return 400, {"error": {"message": message, "type": "invalid_request_error"}}


def _gist(message: Message) -> Any:
    """What stays of a message on its way through an agent."""
    return message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", [])]


def _read(message: dict[str, Any]) -> Message:
    if message.get("role") == "assistant" and not (
        message.get("tool_calls") or str(message.get("content") or "").strip()
    ):
        return {"role": "assistant", "content": ""}  # a model may say nothing, which a data set may not
    return read_message(message | {"role": "system"} if message.get("role") == "developer" else message)


class Endpoint(ThreadingHTTPServer):
    """Puts each call into `calls`, and holds its connection until the call has a response."""

    block_on_close = False

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = f"/{secrets.token_hex(16)}/v1"  # other users of the machine cannot guess it
        self.url = f"http://127.0.0.1:{self.server_port}{self.root}"
        self.calls: queue.SimpleQueue[AgentCall | BaseException | None] = queue.SimpleQueue()
        self.ended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # HTTPServer's own would look up a host name each time
        self.server_port = self.socket.getsockname()[1]

    def answer(self, path: str, body: Any) -> Response:
        if path != f"{self.root}/chat/completions":
            return _refusal("only Chat Completions is served")
        if body.get("n") not in (None, 1):
            return _refusal("n must be 1")
        call = AgentCall([_read(message) for message in body["messages"]], body.get("tools") or [])
        self.calls.put(call)
        while not self.ended.is_set() or not call.response.empty():
            try:
                return call.response.get(timeout=0.1)
            except queue.Empty:
                continue
        return _refusal("the episode has ended")


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint

    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body = self.server.answer(self.path, request)
        except Exception as error:
            status, body = _refusal(f"the request cannot be read: {error!r}")
        kind, text = "application/json", json.dumps(body)
        if status == 200 and request.get("stream"):  # the whole reply is one chunk
            (choice,) = body["choices"]
            chunk = body | {"object": "chat.completion.chunk", "choices": [choice | {"delta": choice["message"]}]}
            kind, text = "text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: Any) -> None:
        pass


class AgentEnvironment(TaskEnvironment):
    endpoint: Endpoint | None = None

    def may_use_tools(self) -> bool:
        return True

    def prompt(self) -> tuple[list[Message], list[int]]:
        """Start the agent, and wait for its first call."""
        self.endpoint = Endpoint()
        self.contexts: list[Context] = []
        threading.Thread(target=self._run_agent, args=(self.endpoint,), daemon=True).start()
        require(self._next_call(), f"{self.file}: run() returned without calling the client")
        if self.tool_schemas:
            self.count_tools()
        return self._opening(self.pending.messages)

    def _run_agent(self, endpoint: Endpoint) -> None:
        import openai

        options: dict[str, Any] = {"base_url": endpoint.url, "api_key": "none", "timeout": None, "max_retries": 0}
        plain_http: dict[str, Any] = {"trust_env": False, "verify": False}  # no proxy, and no certificates to load

        async def run_async() -> None:
            async with openai.AsyncOpenAI(
                **options, http_client=openai.DefaultAsyncHttpxClient(**plain_http)
            ) as client:
                await self.own.run(client)

        try:
            if inspect.iscoroutinefunction(self.own.run):
                self.call(run_async)
            else:
                with openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(**plain_http)) as client:
                    self.own.run(client)
            endpoint.calls.put(None)
        except BaseException as error:
            endpoint.calls.put(error)

    def _next_call(self) -> bool:
        """Wait for it. False means that the agent has returned."""
        assert self.endpoint
        event = self.endpoint.calls.get()
        if isinstance(event, BaseException):
            raise event
        if event:
            self.pending, self.tool_schemas = event, event.tools
        return event is not None

    def step(self, reply: str) -> list[Message] | None:
        """Give the agent the reply. Its next call decides what the next turn follows."""
        episode, call = self.episode, self.pending
        episode.turns[-1].sequence = episode.tokens  # the episode's tokens may move on to another context
        message = self._as_openai_message(reply)
        said = [_gist(one) for one in [*call.messages, _read(message)]]
        self.contexts.append(Context(said, call.tools, episode.tokens, episode.messages))
        call.response.put((200, self._completion(message)))
        if not self._next_call():
            return None

        said = [_gist(one) for one in self.pending.messages]
        for context in reversed(self.contexts):
            added = self.pending.messages[len(context.said) :]
            extends = context.tools == self.pending.tools and said[: len(context.said)] == context.said
            if extends and added and all(one["role"] in ("user", "tool") for one in added):
                episode.tokens, episode.messages = context.tokens, context.messages
                return self.tool_format.write(added, [])[0]
        episode.info["earlier_contexts"] = [*episode.info.get("earlier_contexts", []), episode.messages]
        episode.messages, schemas = self.tool_format.write(self.pending.messages, self.pending.tools)
        episode.tokens = self.chat.prompt(episode.messages, schemas)
        return []

    def _as_openai_message(self, reply: str) -> dict[str, Any]:
        """As from a server, a reply with a malformed call reaches the agent as text."""
        text, calls = self.tool_format.read(reply, self.tool_schemas)
        malformed = sum(call.name is None or not isinstance(call.arguments, dict) for call in calls)
        if calls:
            counts = self.count_tools()
            counts["calls"] += len(calls)
            counts["errors"] += malformed
        if malformed or not calls:
            return {"role": "assistant", "content": self.tool_format.without_reasoning(reply)}
        written = []
        for index, call in enumerate(calls):
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            call_id = f"c{len(self.episode.turns):04}{index:04}"
            written.append({"index": index, "id": call_id, "type": "function", "function": function})
        return {"role": "assistant", "content": text or None, "tool_calls": written}

    def _completion(self, message: dict[str, Any]) -> dict[str, Any]:
        turn = self.episode.turns[-1]
        usage = {"prompt_tokens": turn.start, "completion_tokens": len(turn.logprobs)}
        reason = "tool_calls" if "tool_calls" in message else "stop"
        return {
            "id": f"turn-{len(self.episode.turns)}",
            "object": "chat.completion",
            "created": 0,
            "model": self.chat.tokenizer.name_or_path,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    def close(self) -> None:
        if self.endpoint:
            self.endpoint.ended.set()
            self.endpoint.shutdown()
            self.endpoint.server_close()
        super().close()

"""The tools of an MCP server, for a task file: `tools = mcp_tools("python server.py")`. See examples/mcp_task.py."""

import asyncio
import functools
import json
import os
import shlex
from concurrent.futures import Future
from typing import Any

from runtime.engine.scheduler import LoopThread
from tasks.contract import Tool
from utils.episodes import Outage
from utils.errors import RunError, import_extra, require
from utils.redaction import hide

mcp = import_extra("mcp", "tasks")
START_SECONDS = 120


class ToolError(Exception):
    """What the server says about a call that failed. The model reads it."""


def mcp_tools(server: str, *names: str) -> list[Tool]:
    """`server` is a command, or a URL. With `names`, only those tools are given."""
    tools = connect(server).tools
    unknown = ", ".join(name for name in names if name not in tools)
    require(not unknown, hide(f"the MCP server `{server}` has no tool {unknown}, only {', '.join(tools)}"))
    return [tools[name] for name in names or tools]


class Connection:
    """All episodes of a rank share it until the run ends. It has its own loop, which no task's code can block."""

    def __init__(self, server: str) -> None:
        self.server, self.loop = server, LoopThread("mcp").loop
        listed: Future[dict[str, Tool]] = Future()
        self.holding = asyncio.run_coroutine_threadsafe(self.hold(listed), self.loop)
        try:
            self.tools = listed.result(START_SECONDS)
        except Exception as error:
            self.holding.cancel()
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise RunError(hide(f"the MCP server `{server}` did not list its tools: {cause!r}")) from error

    def new_client(self) -> Any:
        if self.server.startswith(("http://", "https://")):
            return mcp.Client(self.server, keep_open_on_network_error=True)
        command, *arguments = shlex.split(self.server)
        # By default `mcp` passes few variables on. One of ours marks the processes that must end with the run.
        return mcp.Client(mcp.StdioServerParameters(command=command, args=arguments, env=dict(os.environ)))

    async def hold(self, listed: Future[dict[str, Tool]]) -> None:
        """The client must be opened and closed by one coroutine."""
        try:
            async with self.new_client() as self.client:
                pages = [await self.client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await self.client.list_tools(cursor=pages[-1].next_cursor))
                listed.set_result({tool.name: self.as_tool(tool) for page in pages for tool in page.tools})
                await asyncio.Event().wait()
        except Exception as error:
            listed.set_exception(error)

    def as_tool(self, tool: Any) -> Tool:
        schema = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        return Tool(schema, functools.partial(self.call, tool.name))

    async def call(self, name: str, /, **arguments: Any) -> str:
        request = asyncio.run_coroutine_threadsafe(self.client.call_tool(name, arguments), self.loop)
        try:
            result = await asyncio.wrap_future(request)
        except mcp.MCPError as error:
            if isinstance(error, mcp.ConnectionClosedError | mcp.SessionNotFoundError):  # no fault of the model's
                raise Outage(f"the MCP server `{self.server}` is gone: {error}") from error
            raise
        parts = [getattr(getattr(part, "resource", part), "text", f"[{part.type}]") for part in result.content]
        if not parts and result.structured_content is not None:
            parts = [json.dumps(result.structured_content, ensure_ascii=False)]
        if result.is_error:
            raise ToolError("\n".join(parts))
        return "\n".join(parts)


connect = functools.cache(Connection)

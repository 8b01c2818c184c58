"""Real MCP servers, each in a process of its own."""

import shlex
import socket
import subprocess
import sys

import psutil
import pytest
import support
from adapter_support import call, play_tasks, start

from tasks.mcp_tools import connect, mcp_tools
from utils.errors import RunError
from utils.guard import is_alive

SERVER = """
import asyncio, os, sys, time
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, arrived = MCPServer("test", log_level="CRITICAL"), []

@server.tool()
async def meet(name: str, count: int) -> str:
    '''Wait for the others.'''
    arrived.append(name)
    while len(arrived) < count:
        await asyncio.sleep(0.01)
    return f"hello {name}"

@server.tool()
def refuse() -> str:
    raise ToolError("not today")

@server.tool()
def draw():
    return ["a dot", Image(data=b"dot", format="png")]

@server.tool()
def crash() -> str:
    os._exit(1)

if sys.argv[1].isdigit():
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
    time.sleep(600)  # it outlives its input
"""
TASK = """
from tasks.mcp_tools import mcp_tools

def configure(server):
    Environment.server = server

def generate_rows():
    return [{"n": n} for n in range(32)]

class Environment:
    def __init__(self, row):
        self.n, self.tools = row["n"], mcp_tools(self.server)

    def prompt(self):
        return [{"role": "user", "content": f"Number {self.n}"}]

    def reward(self, transcript):
        return len(transcript[-1]["content"])
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """What starts the server. It is killed after the test."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "task.py").write_text(TASK)
    before = set(psutil.Process().children())
    yield [sys.executable, str(tmp_path / "server.py")]
    for child in set(psutil.Process().children()) - before:
        child.kill()
    connect.cache_clear()


def serve_on_loopback(command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = psutil.Process(subprocess.Popen([*command, str(port)]).pid)
    support.wait_until(lambda: any(one.status == "LISTEN" for one in process.net_connections()), "the server", 60)
    return f"http://127.0.0.1:{port}/mcp"


@pytest.mark.slow
@pytest.mark.parametrize("by_url", [False, True])
def test_one_server_serves_all_episodes_at_once_and_its_errors_are_observations(chat, command, by_url):
    server = serve_on_loopback(command) if by_url else shlex.join([*command, "stdio"])
    args, tasks = start(chat, "task.py", {"server": server}, flags="--rollout-timeout 60 --max-model-len 4000")
    assert sum(command[1] in child.cmdline() for child in psutil.Process().children() if is_alive(child)) == 1
    assert [tool.schema["name"] for tool in mcp_tools(server, "draw")] == ["draw"]
    with pytest.raises(RunError, match="has no tool paint, only meet, refuse"):
        mcp_tools(server, "paint")

    replies = [call("meet", name="Kim", count=64), call("refuse") + call("meet", count="x") + call("draw"), "Done"]
    episodes = play_tasks(chat, args, tasks, replies, group_size=2)
    assert [(one.reward, one.info["tools"]) for one in episodes] == [(4, {"calls": 4, "errors": 2, "cut": 0})] * 64
    shown = chat.decode(episodes[0].tokens)
    assert all(text in shown for text in ["Wait for the others.", "hello Kim", "not today", "a dot\n[image]"])

    for reply in (call("crash"), call("draw")):
        (episode,) = play_tasks(chat, args, tasks[:1], [reply, "Done"])
        assert episode.failed and episode.info["outage"] and "is gone" in episode.error


@pytest.mark.parametrize("server", ["no-such-command", "true", ""])
def test_a_server_that_does_not_start_gets_a_message(server):
    with pytest.raises(RunError, match=f"the MCP server `{server}` did not list its tools"):
        mcp_tools(server)


@pytest.mark.slow
def test_the_example_earns_its_reward_with_a_call(chat, command):
    _, tasks = start(chat, support.ROOT / "examples/mcp_task.py", {})
    episode = tasks[1].demonstrate()
    assert episode.reward == 1 and "meaning37" in episode.messages[-2]["content"]


def test_a_server_that_outlives_its_input_ends_with_a_killed_run(launch, command, tmp_path):
    server = shlex.quote("server=" + shlex.join([*command, "stdio"]))
    flags = f"--task {tmp_path}/task.py --task-args {server} --total-steps 1000 --max-model-len 2000"
    run = launch(flags, script="grpo_multistep.py")
    run.wait_for("eval")
    (server,) = {process for process in run.processes() if command[1] in process.cmdline()}
    server.parent().kill()
    run.fails()
    support.wait_until(lambda: not is_alive(server), "the server to end", 30)

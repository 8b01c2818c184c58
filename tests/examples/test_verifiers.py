"""examples/verifiers_task.py, with the real verifiers in an environment of its own."""

import json
import os
import site
import subprocess
import sys
import sysconfig
import uuid
import venv
from pathlib import Path

import psutil
from support import ROOT, wait_until

# Every Python of that environment notes where it connects to, and is stopped if that is not this machine.
WATCH = """
import os, sys

def note(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments
        host = address[0].decode() if isinstance(address[0], bytes) else address[0]
        with open(os.environ["HOSTS"], "a") as file:
            print(host, file=file)
        if host not in ("127.0.0.1", "localhost"):
            raise OSError(f"{host} is not this machine")

sys.addaudithook(note)
"""
PLAY = """
import json, sys, pytest
from adapter_support import call, play_tasks, start
from runtime.chat.template import Chat
from utils.errors import RunError

chat = Chat(sys.argv[1])
with pytest.raises(RunError, match="has a judge"):
    start(chat, "examples/verifiers_task.py", {"id": "verifiers_taskset", "task": {"judges": [{"id": "reference"}]}})
args, tasks = start(chat, "examples/verifiers_task.py", {"id": "verifiers_taskset", "count": 2})
look_up = call("glossary_look_up", word="word1")
episodes = play_tasks(chat, args, tasks[1:], [look_up, "It is meaning37."])
args.max_turns = 1
episodes += play_tasks(chat, args, tasks[:1], [look_up])
print(json.dumps([episode.transcript("train") for episode in episodes]))
"""


def test_a_taskset_plays_with_a_tool_call_on_this_machine_and_leaves_no_process(tiny, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (packages / "ours.pth").write_text("\n".join(site.getsitepackages()))  # so torch needs no second copy
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-qr", ROOT / "requirements/verifiers.txt"]
    subprocess.run(install, check=True)
    (packages / "watch.py").write_text(WATCH)
    (packages / "watch.pth").write_text("import watch")

    mark = uuid.uuid4().hex
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("", "tests/lib", "examples"))
    variables = {"PYTHONPATH": paths, "HOME": str(tmp_path), "HOSTS": str(tmp_path / "hosts"), "TEST_MARK": mark}
    ran = subprocess.run(
        [python, "-c", PLAY, tiny], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=400
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    right, cut_short = json.loads(ran.stdout.splitlines()[-1])
    assert (right["reward"], right.get("rewards")) == (1, {"meaning": 1}), ran.stdout + ran.stderr
    assert "meaning37" in right["messages"][-2]["content"] and right["tools"]["calls"] == 1
    assert (cut_short["reward"], cut_short["truncated"]) == (0, True)
    assert set((tmp_path / "hosts").read_text().split()) == {"127.0.0.1"}

    def marked():
        return [one for one in psutil.process_iter(["environ"]) if mark in (one.info["environ"] or {}).values()]

    wait_until(lambda: not marked(), "all processes to end", seconds=10)

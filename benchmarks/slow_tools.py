"""What a slow tool adds to a step: 32 episodes, each with two calls of a tool that sleeps for a second.

    python benchmarks/slow_tools.py --save

The model's replies are scripted, so that every episode makes both calls. The rest is `grpo_multistep.rollout`.
"""

import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import grpo_multistep as grpo
from benchmarks.lib.record import provenance, report
from benchmarks.lib.scripted import ScriptedEngine
from runtime.chat.template import Chat
from runtime.engine import scheduler
from tasks.contract import Task, load_task_file
from utils.errors import require
from utils.lifetime import run_program
from utils.run import Stopwatch


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.seconds, self.calls = row["seconds"], 0
        self.tools = [self.wait]

    def wait(self) -> str:
        """Wait a while."""
        time.sleep(self.seconds)
        self.calls += 1
        return "done"

    def prompt(self) -> list[dict[str, Any]]:
        return [{"role": "user", "content": "Wait twice."}]

    def reward(self) -> float:
        return self.calls


def main() -> None:
    result = provenance()
    args = grpo.Args(task=__file__, rollout="transformers", group_size=8, max_turns=2, max_response_tokens=64)
    args.max_model_len = 1024
    grpo.resolve_args(args)
    chat = Chat(args.model)
    file = load_task_file(args, chat, args.max_model_len, args.max_response_tokens)
    reply = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
    engine: Any = ScriptedEngine(chat, reply)
    for name, seconds in (("warm-up", 0), ("instant tool", 0), ("tool of 1 s", 1)):
        tasks = {group: Task(file, {"seconds": seconds}) for group in range(4)}
        clock = Stopwatch()
        episodes = scheduler.wait(grpo.rollout(args, engine, tasks))
        result[name] = {"rollout seconds": clock.elapsed()}
        require([episode.reward for episode in episodes] == [2] * 32, "an episode did not make its two calls")
    del result["warm-up"]
    report("slow_tools", result, "--save" in sys.argv)


if __name__ == "__main__":
    run_program(main)

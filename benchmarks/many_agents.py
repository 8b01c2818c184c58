"""Many agents of the OpenAI client at once, beside a plain task. Each episode has two scripted replies.

    python benchmarks/many_agents.py --save

All episodes wait for each reply together. The hard limit of open files is 1,024, and a run may take a minute.
"""

import resource
import statistics
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import grpo_multistep as grpo
from benchmarks.lib.record import provenance, report
from benchmarks.lib.scripted import ScriptedEngine
from runtime.chat.template import Chat
from runtime.chat.tool_formats import choose_format
from runtime.engine import scheduler
from tasks.contract import Limits, Task, TaskFile
from utils.chat import Message
from utils.errors import require
from utils.lifetime import run_program
from utils.run import Stopwatch

REPEATS = 5
AGAIN = "And the next?"


class Counting:
    def __init__(self, row: dict[str, Any]) -> None:
        self.messages = [{"role": "user", "content": f"Which number follows {row['number']}?"}]
        self.replies = 0

    def reward(self) -> float:
        return self.replies


class Plain(Counting):
    def prompt(self) -> list[Message]:
        return self.messages

    def step(self, reply: str) -> str | None:
        self.replies += 1
        return AGAIN if self.replies < 2 else None


class Agent(Counting):
    def run(self, client: Any) -> None:
        while self.replies < 2:
            reply = client.chat.completions.create(model="policy", messages=self.messages).choices[0].message.content
            self.messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": AGAIN}]
            self.replies += 1


def play(chat: Chat, environment: type, episodes: int, wait_seconds: float = 0.0) -> tuple[float, ScriptedEngine]:
    args = grpo.Args(group_size=8, episode_timeout=60)
    limits = Limits(args.max_model_len, args.max_response_tokens)
    file = TaskFile(Path(__file__), environment, chat, choose_format(chat), limits, args)
    engine: Any = ScriptedEngine(chat, "That is one more.", wait_seconds)
    tasks = {group: Task(file, {"number": group}) for group in range(episodes // 8)}
    clock = Stopwatch()
    played = scheduler.wait(grpo.rollout(args, engine, tasks))
    require([episode.reward for episode in played] == [2] * episodes, "an episode did not get its two replies")
    return clock.elapsed(), engine


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    result, chat = provenance(), Chat(grpo.Args.model)
    cases = {"512 episodes of a plain task": (Plain, 512), "64 agents": (Agent, 64), "512 agents": (Agent, 512)}
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(1 + REPEATS):  # the first round warms up
        for name, case in cases.items():
            seconds[name].append(play(chat, *case)[0])
    for name, case in cases.items():
        _, engine = play(chat, *case, wait_seconds=3)
        result[name] = {
            f"seconds, median of {REPEATS}": statistics.median(seconds[name][1:]),
            "per cent of a core while they wait": round(100 * max(engine.core_shares), 1),
        }
    report("many_agents", result, "--save" in sys.argv)


if __name__ == "__main__":
    run_program(main)

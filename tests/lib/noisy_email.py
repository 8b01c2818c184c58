"""email_agent.py with tool calls that are a hash of the reply, so that a random model earns varied rewards.

With FAULT=kill_judge, the judge's engine is killed before the second batch is judged.
"""

import os
import signal
import zlib

import psutil

import email_agent as agent
from tasks.mail.tools import as_call
from utils.lifetime import run_program


class Environment(agent.Environment):
    def step(self, reply):
        calls = [
            ("search", {"keywords": ["budget"]}),
            ("read", {"message_id": self.problem.gold}),
            ("answer", {"answer": self.problem.answer, "sources": []}),
            ("answer", {"answer": "no", "sources": []}),
        ]
        name, arguments = calls[zlib.crc32(reply.encode()) % 4]
        return super().step(as_call(name, **arguments))


def kill_judge_first(args, engine, tasks, evaluates=False, rollout=agent.rollout):
    if not evaluates and min(tasks) > 0:
        port = tasks[min(tasks)].environment().judge.url.rpartition(":")[2]
        (engine_process,) = [child for child in psutil.Process().children() if port in " ".join(child.cmdline())]
        os.killpg(engine_process.pid, signal.SIGKILL)
    return rollout(args, engine, tasks, evaluates)


if __name__ == "__main__":
    agent.Environment = Environment
    if os.environ["FAULT"] == "kill_judge":
        agent.rollout = kill_judge_first
    run_program(lambda: agent.main(agent.parse_args(agent.Args)))

"""selfplay_graph.py where a hash of each reply decides if the agent acts as the script would, or not at all."""

import zlib

import selfplay_graph as sp
from tasks.graph.planner import scripted_reply
from utils.lifetime import run_program


class Swarm(sp.Swarm):
    def run(self):
        for waiting in super().run():
            scripted = [scripted_reply(self, agent) for agent in waiting]
            yield waiting
            for agent, reply in zip(waiting, scripted, strict=True):
                if agent.tokens:  # it was sampled
                    noise = zlib.crc32(repr(agent.tokens).encode())
                    agent.messages[-1]["content"] = reply if noise % 6 else ""


if __name__ == "__main__":
    sp.Swarm = Swarm
    run_program(lambda: sp.main(sp.parse_args(sp.Args)))

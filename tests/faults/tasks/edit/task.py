from __future__ import annotations

import dataclasses
import pickle

from helpers import score


@dataclasses.dataclass
class State:
    n: int


def generate_rows(n=20):
    return [{"n": i} for i in range(n)]


class Environment:
    def __init__(self, row):
        self.n, self.reply = row["n"], ""

    def prompt(self):
        return [{"role": "user", "content": f"Number {self.n}"}]

    def step(self, reply):
        self.reply = reply

    def reward(self):
        return score(self.reply) * pickle.loads(pickle.dumps(State(2))).n

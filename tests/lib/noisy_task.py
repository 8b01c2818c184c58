"""A task file in which a random model earns varied rewards."""

import zlib

from tasks import calculator


def generate_rows(count=200):
    return calculator.generate_rows(count)


class Environment:
    """Observations, lengths and rewards are hashes of the replies, so groups vary and reruns repeat."""

    def __init__(self, row):
        self.question, self.noise, self.correct = row["question"], 0, False

    def prompt(self):
        return [{"role": "user", "content": self.question}]

    def step(self, reply):
        self.noise = zlib.crc32(reply.encode(), self.noise)
        self.correct = self.noise % 2 == 0
        return str(self.noise % 1000) if self.noise % 3 else None

    def reward(self):
        return self.noise % 5 / 4

import threading

ONCE = threading.Lock()
import itertools

CALLS = itertools.count()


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
        if next(CALLS) in (24, 25, 26, 27):  # four episodes of step 4 (with --eval-interval 0)
            while True:
                pass
        return len(self.reply) % 2

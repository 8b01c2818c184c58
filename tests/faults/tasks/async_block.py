import itertools
import time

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

    async def reward(self):
        if next(CALLS) == 3:
            time.sleep(10_000)  # one blocking call that hangs, such as requests.get with no timeout
        return 1.0

import signal
import time


def too_slow(*_):
    raise TimeoutError


signal.signal(signal.SIGALRM, too_slow)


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
        signal.alarm(1)
        try:
            time.sleep(3)
        except TimeoutError:
            return 0.0
        return 1.0

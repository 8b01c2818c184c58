import multiprocessing
import time


def generate_rows(n=20):
    return [{"n": i} for i in range(n)]


class Environment:
    def __init__(self, row):
        self.n, self.reply = row["n"], ""

    def prompt(self):
        return [{"role": "user", "content": f"Number {self.n}"}]

    def step(self, reply):
        self.reply = reply

    def reward(self):  # the usual way to put a time limit on model-written code
        p = multiprocessing.Process(target=time.sleep, args=(30,))
        p.start()
        p.join(0.5)
        p.terminate()
        return 0.0

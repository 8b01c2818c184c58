"""A task file of maths rows in which a random model passes now and then, and the grader sometimes fails."""

import math

import noisy_task

from tasks import maths


def generate_rows(per_level=10):
    return maths.generate_rows(per_level)


class Environment(noisy_task.Environment):
    def __init__(self, row):
        self.messages, self.noise, self.correct = maths.Environment(row).prompt(), 0, False

    def prompt(self):
        return self.messages

    def reward(self):
        return math.nan if self.noise % 7 == 1 else float(self.correct)

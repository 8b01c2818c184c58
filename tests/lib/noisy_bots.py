"""bots_selector.py in an environment where a random model passes now and then, and the grader sometimes fails."""

import math

import support

import bots_selector as bots


class Environment(support.NoisyEnvironment):
    def prompt(self):
        return self.task.prompt

    def reward(self):
        return math.nan if self.noise % 7 == 1 else float(self.correct)


if __name__ == "__main__":
    bots.Environment = Environment
    bots.run_program(lambda: bots.main(bots.parse_args(bots.Args)))

"""Do our GRPO and TRL's learn alike, when each samples for itself?

    python benchmarks/trl_curves.py --save

Bed      That of bots_methods.py, with its learnable tasks alone.
Arms     grpo_multistep.py and TRL's GRPOTrainer, with equal settings, for 150 steps of 8 x 8 episodes. Each draws
         its own batches, so equal seeds make no pair. Our recipe scores the models of both.
Gate     Each gains 10 points.
Primary  The mean heights of the held-out curves are within 3 points of each other.
"""

import sys
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib import reversal
from benchmarks.lib.experiment import Experiment, Options, last_of, mean_of
from utils.lifetime import run_program

NAME = "trl_curves"


def main(options: Options) -> None:
    experiment = Experiment(NAME, "grpo_multistep", options)
    flags = reversal.grpo_flags(NAME, experiment.scored_on)
    flags += " --rollout transformers --total-steps 150 --eval-interval 25"
    arms = experiment.run({"cleanrft": flags})
    arms |= experiment.run({"TRL": flags}, script="benchmarks.lib.trl_recipe")

    area = experiment.measure("area", arms, mean_of("eval/accuracy"))
    end = experiment.measure("final score", arms, last_of("eval/accuracy"))
    start = arms["cleanrft"][0][0]["eval/accuracy"]
    experiment.note("start", start)
    gain, apart = min(end.values()) - start, abs(area["cleanrft"] - area["TRL"])
    experiment.gate("each gains 0.1", gain, gain >= 0.1)
    experiment.check("primary", "the areas are within 0.03", apart, apart <= 0.03)
    experiment.finish(arms, ["eval/accuracy", "reward/mean"])


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Options, description=__doc__)))

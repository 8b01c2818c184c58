"""What does free-running cost in learning, against lock step?

    python benchmarks/lag.py --save

Bed      That of trl_curves.py, with its settings. Longer numbers are harder, and their groups finish later.
Arms     grpo_multistep.py with a vLLM server, in lock step and with --free-running, for 100 steps of 8 x 8 episodes.
Gate     Lock step gains 10 points, and its last 5 come after step 30. Free-running's samples are a step old or more.
Primary  The mean height of free-running's held-out curve, and its final score, are at most 5 points under lock step's.
"""

import sys
from pathlib import Path
from statistics import fmean

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib import reversal
from benchmarks.lib.experiment import Experiment, Options, last_of, mean_of
from utils.lifetime import run_program

NAME = "lag"
SERVER = "--rollout server --engine-cpu-cache-gb 0.25"


def main(options: Options) -> None:
    experiment = Experiment(NAME, "grpo_multistep", options)
    flags = f"{reversal.grpo_flags(NAME, experiment.scored_on)} {SERVER} --total-steps 100 --eval-interval 30"
    arms = experiment.run({"lock step": flags, "free-running": f"{flags} --free-running --max-staleness 2"})

    area = experiment.measure("area", arms, mean_of("eval/accuracy"))
    end = experiment.measure("final score", arms, last_of("eval/accuracy"))
    lag = experiment.measure("steps of lag", arms, mean_of("sampler/lag"))["free-running"]
    start, at_step_30 = (fmean(curve[step]["eval/accuracy"] for curve in arms["lock step"]) for step in (0, 30))
    experiment.note("start", start)
    gain, late_gain = end["lock step"] - start, end["lock step"] - at_step_30
    experiment.gate("lock step gains 0.1", gain, gain >= 0.1)
    experiment.gate("lock step gains 0.05 after step 30", late_gain, late_gain >= 0.05)
    experiment.gate("free-running lags a step or more", lag, lag >= 1)
    for name, scores in (("area", area), ("final score", end)):
        behind = scores["lock step"] - scores["free-running"]
        experiment.check("primary", f"{name}: free-running is at most 0.05 behind", behind, behind <= 0.05)
    experiment.finish(arms, ["eval/accuracy", "sampler/lag"])


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Options, description=__doc__)))

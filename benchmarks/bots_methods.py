"""Does BOTS find the few tasks that teach, in a pool where most do not?

    python benchmarks/bots_methods.py --save

Bed      A fifth of 1,500 numbers have a length that the model sometimes reverses, and the rest are too long for it.
         Pass rates are measured from a model with less pretraining and one with more. 400 learnable ones are held out.
Arms     Random selection; BOTS; BOTS with the pass rates dealt to the wrong tasks; random selection from the learnable
         fifth alone, as a ceiling. All take 60 steps of 8 x 8 episodes at one rate.
Gate     Random's effective ratio is under 0.35, and the ceiling's area is 5 points over random's.
Primary  The area under the held-out curve, as its mean height: BOTS over random on each of five seeds.
"""

import random
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib import reversal, testbed
from benchmarks.lib.experiment import Experiment, Options, last_of, mean_of
from benchmarks.lib.record import read_rows
from utils.lifetime import run_program

NAME = "bots_methods"
FOLDER = testbed.RUNS / NAME
SAMPLING = f"{testbed.SAMPLER} {reversal.LIMITS} --group-size 8"
TRAINING = "--feature-keys weak strong --total-steps 60 --learning-rate 1e-4"
EVALUATION = "--eval-size 0 --eval-samples 1 --eval-interval 5"


def with_pass_rates(rows: reversal.Rows) -> list[dict[str, Any]]:
    """Each row with a column for each model. BOTS is not shown the starting model's."""
    data = testbed.write_rows(FOLDER / "unmeasured.jsonl", rows)
    runs = {}
    for model in reversal.PRETRAINING_STEPS:
        flags = f"{SAMPLING} --model {testbed.final(f'{NAME}/{model}')} --dataset {data} --measure {model}"
        runs[f"{NAME}/{model}_rates"] = flags
    testbed.run_all("bots_selector", runs)
    measured: list[dict[str, Any]] = [{} for _ in rows]
    for run in runs:
        rated = read_rows(testbed.RUNS / run / "pass_rates.jsonl")
        measured = [row | with_rate for row, with_rate in zip(measured, rated, strict=True)]
    return measured


def with_shuffled_rates(pool: list[dict[str, Any]]) -> list[dict[str, Any]]:
    donors = random.Random(0).sample(pool, len(pool))
    return [row | {key: donor[key] for key in ("weak", "strong")} for row, donor in zip(pool, donors, strict=True)]


def main(options: Options) -> None:
    experiment = Experiment(NAME, "bots_selector", options)
    sets = reversal.task_sets()
    reversal.pretrain(NAME, sets["pretraining"], ["strong", "start", "weak"])
    pool = with_pass_rates(sets["learnable"] + sets["hopeless"])
    learnable, hopeless = pool[: len(sets["learnable"])], pool[len(sets["learnable"]) :]
    for part, rows in (("learnable", learnable), ("hopeless", hopeless)):
        rates = {model: round(fmean(row[model] for row in rows), 3) for model in reversal.PRETRAINING_STEPS}
        experiment.note(f"pass rates, {part}", rates)
    measuring = sum(testbed.seconds(f"{NAME}/{model}_rates") for model in ("weak", "strong"))
    experiment.note("seconds to measure the pass rates", round(measuring))

    scored = testbed.write_rows(FOLDER / f"{experiment.scored_on}.jsonl", sets[experiment.scored_on])
    common = f"{SAMPLING} {TRAINING} {EVALUATION} --model {testbed.final(f'{NAME}/start')} --eval-dataset {scored}"
    pools = {"pool": pool, "shuffled": with_shuffled_rates(pool), "learnable": learnable}
    data = {name: testbed.write_rows(FOLDER / f"{name}.jsonl", rows) for name, rows in pools.items()}
    arms = experiment.run(
        {
            "random": f"{common} --selector random --dataset {data['pool']}",
            "BOTS": f"{common} --selector bots --dataset {data['pool']}",
            "BOTS with shuffled rates": f"{common} --selector bots --dataset {data['shuffled']}",
            "ceiling": f"{common} --selector random --dataset {data['learnable']}",
        }
    )

    area = experiment.measure("area", arms, mean_of("eval/accuracy"))
    experiment.measure("final score", arms, last_of("eval/accuracy"))
    ratio = experiment.measure("effective ratio", arms, mean_of("selector/effective_ratio"))
    experiment.gate("random's effective ratio is under 0.35", ratio["random"], ratio["random"] < 0.35)
    headroom = area["ceiling"] - area["random"]
    experiment.gate("the ceiling's area is at least 0.05 over random's", headroom, headroom >= 0.05)
    experiment.compare("area", "BOTS", "random")
    experiment.compare("area", "BOTS", "BOTS with shuffled rates", kind="control")
    experiment.note("score at the start", arms["random"][0][0]["eval/accuracy"])
    experiment.note("seconds of a BOTS run", round(testbed.seconds(experiment.folder("BOTS", experiment.seeds[0]))))
    experiment.finish(arms, ["eval/accuracy", "selector/effective_ratio"])


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Options, description=__doc__)))

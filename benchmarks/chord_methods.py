"""Does CHORD learn both what only demonstrations show and what only rewards do?

    python benchmarks/chord_methods.py --save

Bed      The model is pretrained on a careless writer of terse thoughts. With three common tools it mixes up half of the
         names, and it hardly ever calls a rare fourth. The expert file has 32 rows, 26 of the fourth, with long
         thoughts in other words, and none of the names that get mixed up. The RL set and the 400 held-out tasks have
         each tool equally often.
Arms     GRPO, CHORD-mu and CHORD-phi, for 120 steps; SFT, stopped at its best validation step; and that SFT, then 60
         steps of GRPO. A step has 64 rows, sampled or expert. Each takes the better of two rates on the tuning seed.
Gate     GRPO gains 10 points on the three and stays under 10% on the fourth. SFT passes 50% on the fourth, and gains
         under 2 points on the three.
Primary  The final held-out score: CHORD-mu over both GRPO and SFT on each of five seeds.
"""

import sys
from pathlib import Path
from statistics import fmean

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib import testbed
from benchmarks.lib.experiment import Arms, Experiment, Options, last_of, values
from benchmarks.lib.tool_requests import (
    RARE,
    SAMPLING,
    ToolRequest,
    Writer,
    expert_demonstration,
    look_alike,
    pretrain,
    task_sets,
    tool_of,
)
from cleanrft.runs import Curve, series
from tasks.tool_calls import BUILT_IN_TOOLS
from utils.lifetime import run_program

NAME = "chord_methods"
FOLDER = testbed.RUNS / NAME
START = f"{NAME}/start"
WRITER = Writer(rare_call_rate=0.001, rambling_rate=0.15)
STEPS, RATES = 120, (1e-4, 3e-4)


def expert_rows(rows: list[ToolRequest]) -> list[ToolRequest]:
    rare = [row for row in rows if tool_of(row) == RARE]
    common = []
    for tool in (tool for tool in BUILT_IN_TOOLS if tool != RARE):
        common += [row for row in rows if tool_of(row) == tool and not look_alike(row)][:2]
    return [expert_demonstration(row) for row in rare + common]


def methods(sft_steps: int) -> dict[str, str]:
    mixed = "--tasks-per-step 14 --group-size 4 --expert-ratio 0.125"  # 56 episodes and 8 expert rows
    one_side = "--tasks-per-step 16 --group-size 4 --expert-ratio 0.5"  # 64 episodes at mu 0, or expert rows at mu 1
    switch = f"--mu-peak 1 --mu-hold-steps {sft_steps} --mu-decay-steps 0 --mu-valley 0"
    return {
        "GRPO": f"{one_side} --mu-peak 0 --mu-valley 0",
        "SFT": f"{one_side} --mu-peak 1 --mu-valley 1 --total-steps {sft_steps}",
        "SFT then GRPO": f"{one_side} {switch} --total-steps {sft_steps + STEPS // 2}",
        "CHORD-mu": f"{mixed} --mu-peak 0.9 --mu-decay-steps {STEPS // 2} --mu-valley 0.05",
        "CHORD-phi": f"{mixed} --phi --mu-peak 0.1 --mu-valley 0.1",
    }


def tuned_methods(experiment: Experiment, validating: str) -> dict[str, str]:
    """Each method's flags, with its rate. SFT goes first, since its best step is also where "SFT then GRPO" turns."""
    sft = f"{validating} {methods(STEPS)['SFT']} --eval-interval 10"
    trials = experiment.tune({"SFT": sft}, RATES)["SFT"]
    rates = {"SFT": max(RATES, key=lambda rate: max(values(trials[rate], "eval/accuracy")))}
    (runs,) = experiment.run({"SFT, validated": f"{sft} --learning-rate {rates['SFT']}"}).values()
    scores = series(runs, "eval/accuracy")
    sft_steps = max(list(scores)[1:], key=lambda step: fmean(scores[step]))

    flags = methods(sft_steps)
    others = {arm: f"{validating} {own} --eval-interval {STEPS}" for arm, own in flags.items() if arm != "SFT"}
    for arm, by_rate in experiment.tune(others, RATES).items():
        rates[arm] = max((values(curve, "eval/accuracy")[-1], rate) for rate, curve in by_rate.items())[1]
    experiment.note("SFT's best step", sft_steps)
    experiment.note("learning rates", rates)
    return {arm: f"{own} --learning-rate {rates[arm]}" for arm, own in flags.items()}


def score(runs: list[str], part: str, rows: list[ToolRequest], training: str) -> list[Curve]:
    """The final model of each run, on a part of the scored tasks."""
    flags = f"{SAMPLING} {training} --total-steps 0 --eval-dataset {testbed.write_rows(FOLDER / f'{part}.jsonl', rows)}"
    scorings = {f"{run}/{part}": f"{flags} --model {testbed.final(run)}" for run in runs}
    return list(testbed.run_all("mix_chord", scorings).values())


def sampled_rate(rows: list[ToolRequest], training: str) -> float:
    """The starting model's pass rate on the rare tool, at the temperature of training."""
    flags = f"{SAMPLING} {training} --model {testbed.final(START)} --mu-peak 0 --mu-valley 0 --learning-rate 0"
    flags += f" --dataset {testbed.write_rows(FOLDER / 'rare_training.jsonl', rows)} --eval-interval 0"
    flags += " --total-steps 20 --tasks-per-step 25 --group-size 4"
    (curve,) = testbed.run_all("mix_chord", {f"{START}/sampled": flags}).values()
    return fmean(values(curve, "reward/accuracy"))


def main(options: Options) -> None:
    experiment = Experiment(NAME, "mix_chord", options)
    sets = task_sets()
    pretrain(NAME, sets.pop("pretraining"), WRITER)
    sets["expert"] = expert_rows(sets["expert"])
    files = {name: testbed.write_rows(FOLDER / f"{name}.jsonl", rows) for name, rows in sets.items()}
    training = f"--dataset {files['training']} --expert-dataset {files['expert']}"
    common = f"{SAMPLING} {training} --model {testbed.final(START)} --total-steps {STEPS}"
    tuned = tuned_methods(experiment, f"{common} --eval-dataset {files['validation']}")
    common += f" --eval-dataset {files[experiment.scored_on]} --eval-interval 20"
    arms = experiment.run({arm: f"{common} {own}" for arm, own in tuned.items()})
    experiment.measure("final score", arms, last_of("eval/accuracy"))

    means = {}
    runs = [experiment.folder(arm, seed) for arm in arms for seed in experiment.seeds]
    for part, is_rare in (("common", False), ("rare", True)):
        rows = [row for row in sets[experiment.scored_on] if (tool_of(row) == RARE) == is_rare]
        scored = iter(score([START, *runs], f"{experiment.scored_on}_{part}", rows, training))
        before = values(next(scored), "eval/accuracy")[-1]
        after: Arms = {arm: [next(scored) for _ in experiment.seeds] for arm in arms}
        experiment.note(f"{part} at the start", before)
        means[part] = experiment.measure(part, after, last_of("eval/accuracy")) | {"start": before}
    rare_tasks = [row for row in sets["training"] if tool_of(row) == RARE]
    experiment.note("rare at the start, when sampled", sampled_rate(rare_tasks, training))

    rare = means["rare"]
    gain = {arm: mean - means["common"]["start"] for arm, mean in means["common"].items()}
    experiment.gate("GRPO gains at least 0.1 on the common tools", gain["GRPO"], gain["GRPO"] >= 0.1)
    experiment.gate("GRPO stays under 0.1 on the rare tool", rare["GRPO"], rare["GRPO"] < 0.1)
    experiment.gate("SFT passes 0.5 on the rare tool", rare["SFT"], rare["SFT"] > 0.5)
    experiment.gate("SFT gains under 0.02 on the common tools", gain["SFT"], gain["SFT"] < 0.02)
    experiment.compare("final score", "CHORD-mu", "GRPO")
    experiment.compare("final score", "CHORD-mu", "SFT")
    experiment.finish(arms, ["eval/accuracy"])


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Options, description=__doc__)))

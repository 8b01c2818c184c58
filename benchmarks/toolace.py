"""CHORD's own experiment, scaled down: train on ToolACE, and score on BFCL, which no arm sees.

    python benchmarks/toolace.py --data FOLDER --save

Model    SmolLM2-135M-Instruct in bfloat16, which is quick on a CPU with AVX512-BF16 or AMX, and slow on others.
Data     ToolACE's rows are shuffled once. 120 are for the warm start, the next 100 are the experts, and the rest are
         for RL. Rows that make no call, or are longer than the context, are skipped and counted by the recipe.
Start    30 supervised steps of 4 rows, so that GRPO has a reward to find. All arms and seeds begin with this model.
Arms     SFT, GRPO, CHORD-mu and CHORD-phi, with the mu and the expert ratio of the full-scale presets. Each takes 24
         steps of 4 problems x 8 episodes, or 4 expert rows, or both, at a learning rate of 2e-5 with a cosine decay.
         Nothing is tuned.
Score    The last step's greedy accuracy on 300 questions of BFCL that need a call, 100 of each of three categories.
Gate     GRPO's episodes earn a reward 5% of the time or more.
Report   Each arm minus the start, and minus GRPO, paired by question, with 95% intervals over questions and seeds.
         No ranking is claimed: the paper's RL arms lie within 1.4 points, which this cannot resolve.
"""

import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import bfcl
from benchmarks.lib import testbed
from benchmarks.lib.experiment import Experiment, Options, mean_of
from benchmarks.lib.record import DATA, read_rows
from benchmarks.tables import ROOT
from cleanrft.intervals import difference_estimate
from cleanrft.runs import read_records
from utils.lifetime import run_program

NAME = "toolace"
FOLDER = testbed.RUNS / NAME
START = "warm start"
WARM_ROWS, EXPERT_ROWS, QUESTIONS = 120, 100, 100
CATEGORIES = ("simple_python", "multiple", "parallel")
SAMPLING = "--rollout colocate --dtype bfloat16 --max-response-tokens 160"
BATCH = "--tasks-per-step 4 --group-size 8 --expert-ratio 0.111 --max-model-len 1536 --eval-interval 0 --decay cosine"
ARMS = {
    "SFT": "--mu-peak 1 --mu-valley 1",
    "GRPO": "--mu-peak 0 --mu-valley 0",
    "CHORD-mu": "--mu-peak 0.6 --mu-valley 0 --mu-decay-steps 5",  # over the first fifth of the run
    "CHORD-phi": "--phi --mu-peak 0.1 --mu-valley 0.1",
}


@dataclass
class Args(Options):
    data: Path = DATA  # holds toolace.json and bfcl/
    seeds: tuple[int, ...] = (0, 1, 2)
    pilot: tyro.conf.Suppress[bool] = False  # nothing is tuned


def train(experiment: Experiment, toolace: Path) -> dict[str, list[str]]:
    """Each arm's run folders, by seed."""
    rows = read_rows(toolace)
    random.Random(0).shuffle(rows)
    warm = testbed.write_rows(FOLDER / "warm.jsonl", rows[:WARM_ROWS])
    experts = testbed.write_rows(FOLDER / "experts.jsonl", rows[WARM_ROWS : WARM_ROWS + EXPERT_ROWS])
    problems = testbed.write_rows(FOLDER / "problems.jsonl", rows[WARM_ROWS + EXPERT_ROWS :])
    common = f"{SAMPLING} {BATCH} --dataset {problems}"

    warm_start = f"{common} {ARMS['SFT']} --expert-dataset {warm} --total-steps 30 --learning-rate 1e-4"
    experiment.run({START: warm_start}, seeds=(0,))
    start = experiment.folder(START, 0)

    common += f" --model {testbed.final(start)} --expert-dataset {experts} --total-steps 24 --learning-rate 2e-5"
    arms = experiment.run({arm: f"{common} {own}" for arm, own in ARMS.items()})
    sampling_arms = {arm: runs for arm, runs in arms.items() if arm != "SFT"}
    rewards = experiment.measure("training reward", sampling_arms, mean_of("reward/accuracy"))
    experiment.gate("GRPO's episodes earn a reward at least 5% of the time", rewards["GRPO"], rewards["GRPO"] >= 0.05)
    return {START: [start]} | {arm: [experiment.folder(arm, seed) for seed in experiment.seeds] for arm in arms}


def score(runs: dict[str, list[str]], questions_folder: Path) -> dict[str, np.ndarray]:
    """Whether each arm's final models are right: [seeds, categories x questions]."""
    questions = []
    for category in CATEGORIES:
        questions += random.Random(0).sample(bfcl.load_questions(questions_folder, category), QUESTIONS)
    file = testbed.write_rows(FOLDER / "bfcl.jsonl", questions)
    flags = f"{SAMPLING} --task {ROOT}/benchmarks/lib/bfcl_task.py --total-steps 0"
    flags += f" --dataset {file} --eval-dataset {file} --eval-size 0"
    folders = [folder for own in runs.values() for folder in own]
    testbed.run_all("grpo_multistep", {f"{one}/bfcl": f"{flags} --model {testbed.final(one)}" for one in folders})

    def verdicts(folder: str) -> list[float]:
        episodes = read_records(testbed.RUNS / folder / "bfcl/eval/step_0.jsonl")
        rewards = {episode["row"]["id"]: episode["reward"] for episode in episodes}
        return [rewards[question["id"]] for question in questions]

    return {arm: np.array([verdicts(folder) for folder in own]) for arm, own in runs.items()}


def main(args: Args) -> None:
    experiment = Experiment(NAME, "mix_chord", args)
    right = score(train(experiment, args.data / "toolace.json"), args.data / "bfcl")

    stored = experiment.result["arms"]
    for arm, own in right.items():
        by_category = own.reshape(len(own), len(CATEGORIES), QUESTIONS).mean(axis=2)  # [seeds, categories]
        scores = {"BFCL": own.mean(axis=1)} | dict(zip(CATEGORIES, by_category.T, strict=True))
        stored[arm] = {name: by_seed.round(4).tolist() for name, by_seed in scores.items()} | stored.pop(arm, {})

    pairs = [(arm, START) for arm in ARMS] + [(arm, "GRPO") for arm in ARMS if arm != "GRPO"]
    for arm, baseline in pairs:
        mean, low, high = (100 * bound for bound in difference_estimate(right[baseline], right[arm], samples=1))
        experiment.note(f"{arm} minus {baseline}, in points", f"{mean:+.1f} ({low:+.1f} to {high:+.1f})")
    experiment.finish()


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Args, description=__doc__)))

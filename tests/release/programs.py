"""`python programs.py TREE MODEL MODE NAME...` makes the named runs with the scripts in TREE, all in one process.

Each writes `runs/NAME` and `logs/NAME.txt` in the current folder. The modes are:

    start    the run's original command
    resume   the same with --resume
    config   no flags but the `config.yaml` that the run left in `recorded/NAME`
"""

import contextlib
import dataclasses
import importlib
import sys
import traceback
from pathlib import Path
from unittest import mock

import oracles
import stand_ins
import torch
from runs import RUNS_BY_NAME

# What CHANGELOG.md tells users to add to an earlier run's config, for each recipe that has the flag.
UPGRADE_STEPS = {
    "eval_choice": "--eval-choice first",
    "tool_call_newlines": "--tool-call-newlines",
    "max_held_out": "--split-rule sample --max-held-out 4",  # the --eval-size of all these runs
    "conversation_column": "--split-rule permutation",
    "mu_peak": "--split-rule shuffle --no-number-first-turn",
}


def arguments(recipe, model, mode, name):
    output = ["--output-dir", f"runs/{name}"]
    if mode == "config":
        flags = {field.name for field in dataclasses.fields(recipe.Args)}
        steps = [word for flag, words in UPGRADE_STEPS.items() if flag in flags for word in words.split()]
        return ["--config", f"recorded/{name}/config.yaml", *output, *steps]
    original = [
        *RUNS_BY_NAME[name].flags.split(),
        "--model",
        model,
        *output,
        "--save-interval",
        "2",
        "--keep-checkpoints",
        "0",
    ]
    return [*original, "--resume"] if mode == "resume" else original


def stand_in(tree, model, recipe, run):
    if run.oracle:
        return stand_ins.guided_sampler(tree, model, getattr(oracles, run.oracle))
    if run.script == "selfplay_graph":
        return stand_ins.noisy_swarm(tree, recipe)
    return contextlib.nullcontext()


def train(tree, model, mode, name):
    recipe = importlib.import_module(RUNS_BY_NAME[name].script)
    for module in (recipe, sys.modules["utils"]):
        assert Path(module.__file__).is_relative_to(tree), f"{module.__file__} is not of {tree}"
    with stand_in(tree, model, recipe, RUNS_BY_NAME[name]):
        recipe.main(recipe.parse_args(recipe.Args, arguments(recipe, model, mode, name)))


def main(tree, model, mode, *names):
    sys.path.insert(0, tree)
    Path("logs").mkdir(exist_ok=True)
    for name in names:
        with open(f"logs/{name}.txt", "w") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            try:
                train(Path(tree), model, mode, name)
                print("\nThe run ended well.")
            except (Exception, SystemExit):  # the run's own test reports it, and the other runs go on
                traceback.print_exc()


if __name__ == "__main__":
    # A recipe takes all cores. At this size one is as fast, and many times faster where others are busy.
    torch.set_num_threads(1)
    with mock.patch("torch.set_num_threads"):
        main(*sys.argv[1:])

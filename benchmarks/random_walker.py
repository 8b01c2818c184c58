"""The control of the FrozenLake run: uniformly random moves on its held-out maps, within its number of turns.

python benchmarks/random_walker.py --save
"""

import random
import statistics
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import grpo_multistep as grpo
from benchmarks.lib.record import ROOT, provenance, report
from runtime.chat.template import Chat
from tasks import frozen_lake
from utils.config import parse_args
from utils.lifetime import run_program

WALKERS = {"any direction": list(frozen_lake.ACTIONS), "down or right, blind to holes": ["down", "right"]}
WALKS = 100  # of each map


def reaches_goal(task: Any, directions: list[str], turns: int, rng: random.Random) -> bool:
    env = frozen_lake.Environment(task.row)
    for _ in range(turns):
        if env.step(rng.choice(directions)) is None:
            break
    return env.reward()["goal"] > 0


def main() -> None:
    result = provenance()
    args = parse_args(grpo.Args, ["--config", str(ROOT / "configs/grpo_multistep/frozen_lake.yaml")])
    maps = grpo.load_tasks(args, Chat(args.model))[1]["default"]
    rng = random.Random(0)
    for name, directions in WALKERS.items():
        walks = [reaches_goal(task, directions, args.max_turns, rng) for task in maps * WALKS]
        result[name] = {"per cent that reach the goal": 100 * statistics.fmean(walks)}
    report("random_walker", result, "--save" in sys.argv)


if __name__ == "__main__":
    run_program(main)

"""Does a generator that is paid for hardness learn to pose tasks at the edge of what the answerer can do?

    python benchmarks/selfplay_methods.py --save

Bed      The rich world of game.yaml, with no seed tasks. One model is pretrained on scripted episodes of both roles, on
         other graphs, and mostly on one and two hops. On longer tasks the answerer's scripted worker often gives up
         where it should pass its job on. 400 tasks on a graph of their own are held out.
Arms     A trained generator; one trained with --hardness-weight 0; a frozen one; and for the gate, scripted random
         tasks, which are drawn as the held-out ones are. The answerer makes the same updates in each.
Gate     The blind walker is under 15%, one-hop accuracy starts over 90%, and random tasks raise accuracy on three and
         four hops by 10 points.
Primary  The mean `round/hardness`: trained over weight 0 on each of five seeds.
"""

import random
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import selfplay_graph as selfplay
from benchmarks.lib import testbed
from benchmarks.lib.experiment import Experiment, Options, mean_of, values
from benchmarks.lib.record import ROOT
from cleanrft.runs import Curve
from tasks.graph.planner import play_scripted
from tasks.graph.world import Graph, generate_rich_graph
from utils.chat import Message
from utils.config import parse_args
from utils.lifetime import run_program
from utils.seeds import derive_seed

NAME = "selfplay_methods"
GAME = shlex.join(["--config", str(ROOT / "configs" / "selfplay_graph" / "game.yaml"), "--no-shared-context"])
NODES = sorted(generate_rich_graph("names").out)
# The share of the pretraining tasks that is kept, for one to four hops.
KEPT = {"answerer": (1, 1, 0.4, 0.02), "generator": (1, 1, 0.3, 0.3)}
GIVING_UP_RATE = 0.55
PRETRAINING_GRAPHS, PRETRAINING_STEPS = 300, 800
ROUNDS, GENERATOR_STEPS, ANSWERER_STEPS = 2, 10, 15


def graph(*seed: object) -> Graph:
    """A generated graph that deals out the same few names anew, so that a name can be one token and says nothing."""
    original = generate_rich_graph(*seed)
    names = dict(zip(original.out, random.Random(derive_seed(*seed)).sample(NODES, len(NODES)), strict=True))
    return Graph((names[source], relation, names[target]) for source, relation, target in original.edges)


def graph_file(name: str) -> str:
    rows = (dict(zip(("source", "relation", "target"), edge, strict=True)) for edge in graph(name).edges)
    return testbed.write_rows(testbed.RUNS / NAME / f"{name}.jsonl", rows)


def scripted_conversations(args: selfplay.Args, number: int) -> Iterator[list[Message]]:
    world, rng = graph("pretraining", number), random.Random(number)
    for role, count in (("answerer", 48), ("generator", 16)):
        for swarm in selfplay.scripted_swarms(args, role, world, count, number):
            task = swarm.task if role == "answerer" else selfplay.make_task(args, world, swarm.final or "")
            if role == "answerer" and rng.random() < GIVING_UP_RATE:
                swarm = play_scripted(selfplay.Swarm(replace(args, max_depth=1), task, 0))
            if rng.random() < KEPT[role][task.hops - 1]:
                yield from (agent.messages for agent in swarm.agents)


def pretrain() -> None:
    args = parse_args(selfplay.Args, shlex.split(GAME))
    conversations = [one for number in range(PRETRAINING_GRAPHS) for one in scripted_conversations(args, number)]
    system_prompts = sorted({messages[0]["content"] for messages in conversations})
    words = [*NODES, *sorted(graph("names").targets)]
    phrases = [*system_prompts, *(f" {word}" for word in words), *NODES]  # the same token wherever it stands
    flags = testbed.primed(NAME, testbed.pretraining(NAME, conversations, phrases=phrases))
    testbed.run_all("sft_fsdp", {f"{NAME}/start": f"{flags} --total-steps {PRETRAINING_STEPS}"})


def long_task_score(curve: Curve, evaluation: int = -1) -> float:
    return fmean(values(curve, f"eval/hops_{hops}")[evaluation] for hops in (3, 4))


def main(options: Options) -> None:
    experiment = Experiment(NAME, "selfplay_graph", options)
    pretrain()
    common = f"{GAME} --model {testbed.final(f'{NAME}/start')} --rollout transformers --warm-start-steps 0"
    common += f" --graph {graph_file('training')} --eval-graph {graph_file(experiment.scored_on)} --eval-size 400"
    common += " --seed-tasks 0 --generated-tasks 96 --hardness-samples 4 --tasks-per-step 8 --temperature 1"
    common += f" --rounds {ROUNDS} --steps-per-phase {ANSWERER_STEPS} --learning-rate 1e-4 --kl-coef 0"
    self_play = f"{common} --generator-steps-per-phase {GENERATOR_STEPS} --generator-learning-rate 2e-4"
    self_play += f" --eval-interval {GENERATOR_STEPS + ANSWERER_STEPS}"
    arms = experiment.run(
        {
            "trained": self_play,
            "trained without hardness": f"{self_play} --hardness-weight 0",
            "frozen": f"{self_play} --generator-learning-rate 0",
            "random questions": f"{common} --task-source random --eval-interval {ANSWERER_STEPS}",
        }
    )

    generators = {arm: runs for arm, runs in arms.items() if arm != "random questions"}
    long_tasks = experiment.measure("3 and 4 hops", arms, long_task_score)
    experiment.measure("hardness", generators, mean_of("round/hardness"))
    experiment.measure("valid", generators, mean_of("round/valid"))
    first_run = arms["trained"][0]  # all start from one model
    blind, one_hop = first_run[0]["eval/blind_walker"], first_run[0]["eval/hops_1"]
    experiment.note("3 and 4 hops at the start", long_task_score(first_run, 0))
    gain = long_tasks["random questions"] - long_task_score(first_run, 0)
    experiment.gate("a walker that ignores the question scores under 0.15", blind, blind < 0.15)
    experiment.gate("one-hop accuracy starts over 0.9", one_hop, one_hop > 0.9)
    experiment.gate("random questions gain at least 0.1 on three and four hops", gain, gain >= 0.1)
    experiment.compare("hardness", "trained", "trained without hardness")
    experiment.compare("3 and 4 hops", "trained", "frozen", kind="control")
    experiment.finish(arms, ["round/hardness", "round/valid", "eval/hops_3", "eval/hops_4"], "round")


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Options, description=__doc__)))

"""From finished episodes to packed micro-batches, at the size of CHORD's full-scale presets. No model runs.

    python benchmarks/host_work.py --save

Each episode has a prompt of 1,000 tokens, which its group of 8 shares, and a reply of 23,000.
"""

import json
import sys
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import mix_chord as chord
from benchmarks.lib.record import measure_in_child, peak_memory_gb, provenance, report
from runtime.model.packing import pack_lazily
from utils.episodes import Completion, Episode, gather_groups
from utils.lifetime import run_program
from utils.run import Stopwatch

PROMPT_TOKENS, REPLY_TOKENS, GROUP, VOCABULARY = 1000, 23_000, 8, 128_000


def finished_episodes(count: int) -> list[Episode]:
    rng = np.random.default_rng(0)
    episodes = []
    for group in range(count // GROUP):
        prompt = rng.integers(VOCABULARY, size=PROMPT_TOKENS).tolist()
        for _ in range(GROUP):
            reply = rng.integers(VOCABULARY, size=REPLY_TOKENS).tolist()
            episode = Episode(group, prompt, [], reward=rng.random())
            episode.add_turn(Completion(reply, (-rng.random(REPLY_TOKENS)).tolist(), finished=True), "")
            episodes.append(episode)
    return episodes


def measure(count: int) -> dict[str, float]:
    args = chord.Args(group_size=GROUP, max_response_tokens=REPLY_TOKENS)
    episodes = finished_episodes(count)
    held_gb = psutil.Process().memory_info().rss / 1e9
    clock = Stopwatch()
    groups = gather_groups(episodes)
    chord.episode_metrics(args, groups, step=1)
    rows = chord.build_rows(args, groups, experts=[], mu=0.1)
    trained = sum(len(tree.targets) for tree, _ in pack_lazily(rows, budget=2 * 25_600))
    return {"trained tokens": trained, "seconds": clock.elapsed(), "GB above the episodes": peak_memory_gb() - held_gb}


def main() -> None:
    if "--only" in sys.argv:
        print(json.dumps(measure(int(sys.argv[-1]))))
        return
    result = provenance()
    for count in (192, 384, 768):
        result[f"{count} episodes"] = measure_in_child("--only", str(count))
    report("host_work", result, "--save" in sys.argv)


if __name__ == "__main__":
    run_program(main)

"""How long `cleanrft report` takes on a large sweep, the start of Python included.

    python benchmarks/report_speed.py

The sweep is generated: 20 settings of 5 seeds. A run has about 100 flags, 1,000 steps of 40 metrics, and a last
evaluation of 200 problems, whose episodes have about 3 kB of text beside their 700 token ids. The report writes its
table as LaTeX, and four panels as a PDF.
"""

import json
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import grpo_multistep as grpo
from benchmarks import page_speed
from benchmarks.lib.record import ROOT, provenance, report, write_jsonl
from utils.config import as_yaml, settings
from utils.lifetime import run_program
from utils.run import Stopwatch

SEEDS, PROBLEMS, EVAL_INTERVAL = 5, 200, 50
LEARNING_RATES = (1e-6, 2e-6, 5e-6, 1e-5)
FURTHER_METRICS = [f"further/metric_{number}" for number in range(35)]


def pass_rate(args: grpo.Args, step: int) -> float:
    return 0.7 - 0.5 * math.exp(-step * (args.learning_rate or 0) * 1000 * args.clip_high)


def curve(args: grpo.Args, steps: int, accuracy: float, rng: random.Random) -> Iterator[dict[str, Any]]:
    for step in range(steps + 1):
        row: dict[str, Any] = {"step": step, "time/step": rng.uniform(20, 30)}
        if step:
            row |= {"reward/mean": rng.gauss(pass_rate(args, step), 0.05), "tokens/sampled": rng.randrange(50_000)}
            row |= {name: rng.random() for name in ["loss", "grad_norm", *FURTHER_METRICS]}
        if step % EVAL_INTERVAL == 0 or step == steps:
            score = accuracy if step == steps else rng.gauss(pass_rate(args, step), 0.02)
            row |= dict.fromkeys(["eval/accuracy", "eval/reward", "eval/default/avg@1"], score) | {"eval/n": PROBLEMS}
        yield row


def write_run(args: grpo.Args, steps: int, transcripts: list[dict[str, Any]]) -> None:
    folder, rng = Path(args.output_dir), random.Random(str((args.learning_rate, args.clip_high, args.seed)))
    episodes: list[dict[str, Any]] = []
    for group, transcript in enumerate(transcripts):
        correct = rng.gauss(group / PROBLEMS, 0.1) < pass_rate(args, steps)
        place = {"set": "default", "group": group, "row": {"question": f"What is {group} times 7?"}}
        episodes.append(transcript | place | {"reward": float(correct), "correct": correct})
    write_jsonl(folder / f"eval/step_{steps}.jsonl", episodes)
    write_jsonl(folder / "metrics.jsonl", curve(args, steps, fmean(one["correct"] for one in episodes), rng))
    (folder / "config.yaml").write_text(as_yaml(settings(args)))
    start = {"step": 0, "flags": settings(args), "source": {"grpo_multistep.py": "0" * 64}, "data": "1" * 16}
    (folder / "run.json").write_text(json.dumps({"format_version": 4, "starts": [start]}))


def write_sweep(folder: Path, runs: int, steps: int) -> None:
    transcripts = list(page_speed.episodes(steps, "eval", PROBLEMS))
    for number in range(runs):
        setting, seed = divmod(number, SEEDS)
        clip, place = divmod(setting, len(LEARNING_RATES))
        flags: dict[str, Any] = {"learning_rate": LEARNING_RATES[place], "clip_high": round(0.2 + 0.02 * clip, 2)}
        output_dir = str(folder / f"setting_{setting}" / f"seed_{seed}")
        write_run(grpo.Args(output_dir=output_dir, seed=seed, total_steps=steps, **flags), steps, transcripts)


def main(runs: int = 100, steps: int = 1000, save: bool = False) -> None:
    result, clock = provenance(), Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        write_sweep(Path(folder), runs, steps)
        megabytes = sum(path.stat().st_size for path in Path(folder).rglob("*.jsonl")) / 1e6
        files = ["--table", f"{folder}/table.tex", "--picture", f"{folder}/figure.pdf"]
        with clock("report"):
            command = [sys.executable, "-m", "cleanrft", "report", folder, *files]
            subprocess.run(command, cwd=ROOT, check=True, stdout=sys.stderr)
    result[f"{runs} runs of {steps:,} steps"] = {"MB": round(megabytes), "seconds": round(clock.times["report"], 1)}
    report("report_speed", result, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

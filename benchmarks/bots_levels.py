"""The pass rates in `LEVELS` of tasks/maths.py: two real models, ten tasks of each level, eight episodes of each.

python benchmarks/bots_levels.py
"""

import statistics
import sys
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib import testbed
from benchmarks.lib.record import provenance, read_rows, report
from tasks import maths
from utils.lifetime import run_program

MODELS = {"weak": "HuggingFaceTB/SmolLM2-135M-Instruct", "strong": "HuggingFaceTB/SmolLM2-360M-Instruct"}


def main(tasks_per_level: int = 10, save: bool = False) -> None:
    result, levels = provenance(), len(maths.LEVELS)
    data = testbed.write_rows(testbed.RUNS / "levels" / "tasks.jsonl", maths.generate_rows(tasks_per_level))
    flags = f"--dataset {data} --measure rate {testbed.SAMPLER}"
    flags += " --max-turns 2 --max-response-tokens 20 --max-model-len 1024"
    testbed.run_all("bots_selector", {f"levels/{name}": f"{flags} --model {model}" for name, model in MODELS.items()})
    for name, model in MODELS.items():
        rates = [row["rate"] for row in read_rows(testbed.RUNS / "levels" / name / "pass_rates.jsonl")]
        result[model] = {f"level {level}": statistics.fmean(rates[level::levels]) for level in range(levels)}
    report("bots_levels", result, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

"""A GRPO step at ten times the batch and with half of its groups flat, and memory over a long run.

python benchmarks/scaling.py
"""

import json
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib.grpo_workloads import run_cleanrft
from benchmarks.lib.record import Workload, held_memory_gb, measure_in_child, peak_memory_gb, provenance, report
from utils.health import Alarms
from utils.lifetime import run_program

LONG_RUN = 200


def one_step(args: Workload, folder: Path) -> dict[str, float]:
    ran = run_cleanrft(replace(args, steps=1), folder)
    tokens = {"sampled tokens": ran["tokens/sampled"], "trained tokens": ran["tokens/forward"]}
    return {"seconds": ran["step_seconds"][0], "peak GB": peak_memory_gb()} | tokens


def long_run(args: Workload, folder: Path) -> dict[str, float]:
    """Median GB at the end of a step, in each quarter of the run. The model is small, to make the steps quick."""
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.from_pretrained(args.model, **shape, num_key_value_heads=2, head_dim=32)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(args.model).save_pretrained(folder / "model")
    held: list[float] = []

    def note_memory(*_: Any) -> None:
        held.append(held_memory_gb())

    with mock.patch.object(Alarms, "stop_if_broken", note_memory):  # it is called once a step
        small = replace(args, model=str(folder / "model"), workload="turns", steps=LONG_RUN, prompts=1)
        run_cleanrft(small, folder)
    span = LONG_RUN // 4
    return {f"steps {n + 1} to {n + span}": statistics.median(held[n : n + span]) for n in range(0, LONG_RUN, span)}


def main(args: Workload) -> None:
    cases = {
        f"{args.prompts} prompts": args,
        f"{args.prompts} prompts, half flat": replace(args, flat_share=0.5),
        f"{10 * args.prompts} prompts": replace(args, prompts=10 * args.prompts),
    }
    if args.only:
        with tempfile.TemporaryDirectory() as name:
            measured = one_step(cases[args.only], Path(name)) if args.only in cases else long_run(args, Path(name))
        print(json.dumps(measured))
        return
    source = provenance()
    report("long_run", source | {"GB held": measure_in_child("--only", "long run")}, args.save)
    report("scaling", source | {case: measure_in_child("--only", case) for case in cases}, args.save)


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Workload, description=__doc__)))

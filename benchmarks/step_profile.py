"""Where the seconds of one GRPO step go, by torch's operators.

python benchmarks/step_profile.py --workload short
"""

import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import grpo_multistep as grpo
from benchmarks.lib.grpo_workloads import run_cleanrft
from benchmarks.lib.record import Workload, provenance, report
from utils import job
from utils.lifetime import run_program
from utils.run import Stopwatch

KINDS = {  # the first pattern that an operator's name holds decides
    "attention": "attention|attn",
    "matrix products": r"mm$|linear|gemm",
    "copies": "copy|cat$|clone|fill|zero|index|gloo|c10d|nccl",
    "other operators": "^(aten|_C|vllm)::",
}


def main(args: Workload) -> None:
    result = provenance()

    def profiled(name: str) -> Callable[..., Any]:
        function = getattr(grpo, name)

        def wrapper(*arguments: Any) -> Any:
            with torch.profiler.profile() as profile:
                clock = Stopwatch()
                returned = function(*arguments)
                total = clock.elapsed()
            seconds: Counter[str] = Counter()
            for event in profile.key_averages():
                seconds[event.key] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
            print(name, *(f"\n{time / 1e6:8.2f} s  {key}" for key, time in seconds.most_common(15)))
            kinds = dict.fromkeys(KINDS, 0.0)
            for key, time in seconds.items():
                if kind := next((kind for kind, pattern in KINDS.items() if re.search(pattern, key)), None):
                    kinds[kind] += time / 1e6
            result[name] = kinds | {"outside operators": total - sum(kinds.values()), "seconds": total}
            return returned

        return wrapper

    on_gpu = job.DEVICE.type == "cuda"
    phases: dict[str, Any] = {name: profiled(name) for name in ("rollout", "train", "sync_weights")}
    with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(grpo, **phases):
        run_cleanrft(replace(args, steps=1), Path(folder))
    report(f"profile_{args.workload}", result, args.save)


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Workload, description=__doc__)))

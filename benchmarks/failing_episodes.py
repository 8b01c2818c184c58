"""What a run holds over 200 steps in which episodes raise, hang and are cut off.

    python benchmarks/failing_episodes.py --save

A model of one layer with random weights trains on this file's task. It ends few replies, so most are cut off. Each row
has a fault of its own kind. Only those that sleep cannot be ended, and they leave a thread each.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import grpo_multistep as grpo
from benchmarks.lib.record import held_memory_gb, provenance, report
from cleanrft.runs import read_metrics
from utils.chat import Message
from utils.config import parse_args
from utils.lifetime import run_program

STEPS = (20, 100, 200)
FAULTS = ["raises", "spins", "awaits", "waits for a process", "none", "none", "none", "none"] * 12 + ["sleeps"]


def generate_rows() -> list[dict[str, Any]]:
    return [{"number": number, "fault": fault} for number, fault in enumerate(FAULTS)]


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.number, self.fault = row["number"], row["fault"]

    def prompt(self) -> list[Message]:
        return [{"role": "user", "content": f"Number {self.number}"}]

    def reward(self) -> Any:
        if self.fault == "raises":
            raise ValueError("a fault on purpose")
        while self.fault == "spins":
            pass
        if self.fault == "awaits":
            return asyncio.sleep(3600)
        if self.fault == "waits for a process":
            subprocess.run(["sleep", "3600"])
        if self.fault == "sleeps":
            time.sleep(3600)
        return os.urandom(1)[0]


def save_model(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(grpo.Args.model)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=len(tokenizer))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    result, held = provenance(), {}
    episode_metrics = grpo.episode_metrics

    def measuring(args: grpo.Args, groups: Any, step: int) -> dict[str, float]:
        if step in STEPS:
            time.sleep(0.5)  # for the threads that are just ending
            process = psutil.Process()
            held[step] = {"threads": threading.active_count(), "descriptors": process.num_fds()}
            held[step] |= {"processes": len(process.children()), "GB": held_memory_gb()}
        return episode_metrics(args, groups, step)

    grpo.episode_metrics = measuring
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"))
        flags = f"--model {folder}/model --output-dir {folder}/run --task {__file__} --total-steps {STEPS[-1]}"
        flags += " --rollout transformers --tasks-per-step 4 --group-size 2 --max-response-tokens 4 --eval-size 1"
        flags += " --rollout-timeout 0.5 --patience 1000 --eval-interval 0 --save-interval 0 --max-model-len 256"
        grpo.main(parse_args(grpo.Args, flags.split()))
        steps = read_metrics(Path(folder, "run"))[1:]
    for step in STEPS:
        so_far = {name: sum(one[f"episodes/{name}"] for one in steps[:step]) for name in ("failed", "hung")}
        result[f"step {step}"] = {f"{name} so far": count for name, count in so_far.items()} | held[step]
    report("failing_episodes", result, "--save" in sys.argv)


if __name__ == "__main__":
    run_program(main)

"""The memory of LoRA with a KL term in bf16, on the 360M model, beside the estimate of `runtime/model/hardware.py`.

    python benchmarks/lora_memory.py --save

The first row holds the weights as 9caf8d4 did: frozen ones in fp32, and a second model as the reference.
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import grpo_multistep as grpo
from benchmarks.lib.record import measure_in_child, peak_memory_gb, provenance, report
from runtime.model import hardware, models
from utils import job
from utils.episodes import make_row
from utils.lifetime import run_program

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CASES = {"fp32 and a second copy": "--two-copies", "bf16, shared with the reference": "--shared"}


def measure(two_copies: bool) -> dict[str, float]:
    args = grpo.Args(model=MODEL, rollout="transformers", dtype="bfloat16", lora_rank=16, kl_coef=0.01)
    args.temperature = 1.25  # at 1, a copy of the logits would be spared
    grpo.resolve_args(args)
    job.join_ranks(timeout=600)
    at_start = peak_memory_gb()
    reference: Any
    if two_copies:
        with mock.patch.object(models, "cast_weights", lambda module, frozen_dtype: module.float()):
            policy, reference = grpo.load_policy(args), grpo.load_policy(args, trainable=False)
    else:
        policy = grpo.load_policy(args)
        reference = grpo.load_reference(args, policy)
    row = make_row(list(range(100, 132)), list(range(16, 32)), sampler_logprob=-9, advantage=1, weight=0.1)
    grpo.train(args, policy, reference, grpo.make_optimizer(args, policy), [row])
    frozen = {
        parameter for model in (policy, reference) for parameter in model.parameters() if not parameter.requires_grad
    }
    model = hardware.weightless_model(policy.model.config)
    estimate = hardware.footprint(args, model, shards=1, reference=True).training
    return {
        "frozen weights, GB": sum(parameter.numel() * parameter.element_size() for parameter in frozen) / 1e9,
        "peak over the start, GB": peak_memory_gb() - at_start,
        "estimate with shared weights, GB": estimate / 1e9,
    }


def main() -> None:
    if set(CASES.values()) & set(sys.argv):
        print(json.dumps(measure("--two-copies" in sys.argv)))
        return
    result = provenance() | {name: measure_in_child(flag) for name, flag in CASES.items()}
    report("lora_memory", result, "--save" in sys.argv)


if __name__ == "__main__":
    run_program(main)

"""The estimate of `cleanrft plan` beside the traced peak of the real trainer, at real size on a fake GPU.

    python benchmarks/memory_estimate.py

A trace is an update of two full micro-batches in which every token has a loss, with the optimizer's state in place. It
counts the tensors that are alive, and so neither the allocator's waste nor what a kernel takes for itself. The script
exits with 1 if an estimate is under its trace, or more than a third above it.
"""

import gc
import importlib
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib.fake_gpu import fake_gpu
from benchmarks.lib.record import provenance, report
from benchmarks.lib.shapes import SHAPES, save_config
from cleanrft.plan import rehearsal
from runtime.model import footprint, models, ulysses
from runtime.model.hardware import GB, Card
from utils.config import parse_args
from utils.episodes import Row, make_row
from utils.errors import require
from utils.lifetime import run_program

CARD = Card("H100", 79 * GB, (9, 0), 232_448)
CONFIGS = Path(__file__).resolve().parents[1] / "configs"


class Case(NamedTuple):
    recipe: str
    model: str
    ranks: int
    flags: str  # a word that ends in .yaml is a preset of the recipe


GRPO, SFT, CHORD, DISTILL = "grpo_multistep", "sft_fsdp", "mix_chord", "distill_onpolicy"
RECOMPUTE = "--gradient-checkpointing"
CASES = {
    "standard, 1 rank": Case(GRPO, "Qwen2.5-1.5B", 1, "standard.yaml"),
    "standard, 8 ranks": Case(GRPO, "Qwen2.5-1.5B", 8, "standard.yaml"),
    "gsm8k": Case(GRPO, "Qwen2.5-1.5B", 1, "gsm8k.yaml"),
    "gsm8k_servers": Case(GRPO, "Qwen3-4B", 4, "gsm8k_servers.yaml"),
    "gsm8k_boxed": Case(GRPO, "Qwen2.5-0.5B", 1, "gsm8k_boxed.yaml"),
    "lora_3b_24gb": Case(GRPO, "Qwen2.5-3B", 1, "lora_3b_24gb.yaml"),
    "lora_7b_80gb": Case(GRPO, "Qwen2.5-7B", 1, "lora_7b_80gb.yaml"),
    "chord_phi": Case(CHORD, "Llama-3.2-3B", 4, "chord_phi.yaml"),
    "guru_math": Case("bots_selector", "Qwen3-0.6B", 4, "guru_math.yaml"),
    "distillation": Case(DISTILL, "Qwen2.5-1.5B", 1, "standard.yaml --teacher Qwen2.5-7B"),
    "sharegpt": Case(SFT, "Qwen3-4B", 64, "sharegpt.yaml"),
    "3B LoRA, no recomputation": Case(GRPO, "Qwen2.5-3B", 1, "--lora-rank 16 --max-model-len 4096"),
    "7B, no recomputation": Case(GRPO, "Qwen2.5-7B", 8, "--max-model-len 8192"),
    "7B, short": Case(GRPO, "Qwen2.5-7B", 8, f"--max-model-len 2048 {RECOMPUTE}"),
    "7B, kept gathered": Case(GRPO, "Qwen2.5-7B", 8, "standard.yaml --keep-gathered on"),
    "7B, offloaded": Case(GRPO, "Qwen2.5-7B", 1, "standard.yaml --cpu-offload"),
    "entropy": Case(GRPO, "Qwen3-0.6B", 8, "standard.yaml --entropy-coef 0.01 --temperature 0.7"),
    "sampled KL": Case(DISTILL, "Qwen3-0.6B", 4, "standard.yaml --teacher Qwen3-4B --loss sampled-reverse-kl"),
    "forward KL": Case(DISTILL, "Qwen3-0.6B", 8, f"--teacher Qwen3-4B --logit-chunk-tokens 2048 {RECOMPUTE}"),
    "reverse KL": Case(DISTILL, "Qwen3-0.6B", 8, f"--loss reverse-kl --logit-chunk-tokens 2048 {RECOMPUTE}"),
    "large teacher": Case(DISTILL, "SmolLM2-135M", 8, "standard.yaml --teacher Llama-3.1-70B"),
    "small chunks": Case(GRPO, "Qwen3-0.6B", 8, f"--max-model-len 512 --logit-chunk-tokens 64 {RECOMPUTE}"),
    "one chunk": Case(GRPO, "Qwen3-0.6B", 8, f"--logit-chunk-tokens 4096 --temperature 0.7 {RECOMPUTE}"),
    "SDPA in fp32": Case(GRPO, "Qwen2.5-0.5B", 2, "--dtype float32 --attention sdpa --max-model-len 2048"),
    "never resharded": Case(SFT, "Llama-3.2-3B", 8, f"--reshard never {RECOMPUTE}"),
    "experts": Case(GRPO, "Qwen3-30B-A3B", 32, "--max-model-len 4096"),
    "Gemma 2, eager": Case(GRPO, "Gemma-2-2B", 4, "--attention eager --max-model-len 2048"),
    "Gemma 2": Case(GRPO, "Gemma-2-2B", 4, f"--logit-chunk-tokens 2048 {RECOMPUTE}"),
    "Mixtral": Case(GRPO, "Mixtral-8x7B", 16, "standard.yaml"),
    "OLMo 2": Case(GRPO, "OLMo-2-7B", 8, "--max-model-len 4096"),
    "7B LoRA, sharded": Case(GRPO, "Qwen2.5-7B", 8, f"--lora-rank 16 --lora-targets q_proj v_proj {RECOMPUTE}"),
    "Mixtral, LoRA": Case(GRPO, "Mixtral-8x7B", 4, f"--lora-rank 16 {RECOMPUTE}"),
    # No term of the estimate was chosen by these.
    "Mistral": Case(GRPO, "Mistral-7B", 8, "--max-model-len 4096 --kl-coef 0.01"),
    "Mistral, LoRA": Case(SFT, "Mistral-7B", 2, "--lora-rank 64 --max-model-len 2048"),
    "Phi-3": Case(SFT, "Phi-3-mini", 4, "--max-model-len 4096"),
    "Phi-3, SDPA": Case(GRPO, "Phi-3-mini", 4, "standard.yaml --attention sdpa"),
    "Gemma 3": Case(GRPO, "Gemma-3-1B", 2, "--max-model-len 4096"),
    "gpt-oss": Case(GRPO, "gpt-oss-20B", 8, f"--attention eager --max-model-len 4096 {RECOMPUTE}"),
    "70B": Case(SFT, "Llama-3.1-70B", 32, "standard.yaml"),
    "long, split four ways": Case(CHORD, "Qwen3-4B", 8, "--max-model-len 32768 --sequence-parallel-size 4"),
    "135M": Case(SFT, "SmolLM2-135M", 1, "--max-model-len 1024"),
    "frozen MLPs": Case(SFT, "Qwen2.5-3B", 2, "standard.yaml --freeze *.mlp"),
    "experts, LoRA": Case(GRPO, "Qwen3-30B-A3B", 8, "--lora-rank 8 --max-model-len 2048"),
    "experts, recomputed": Case(SFT, "Qwen3-30B-A3B", 24, "standard.yaml"),
    "Gemma 3, LoRA": Case(GRPO, "Gemma-3-1B", 1, "--lora-rank 8 --attention sdpa --max-model-len 2048"),
    "OLMo 2, replicated": Case(SFT, "OLMo-2-7B", 16, "standard.yaml --replicate-size 4"),
    "LoRA, offloaded": Case(GRPO, "Llama-3.2-3B", 2, f"--lora-rank 32 --cpu-offload {RECOMPUTE}"),
}


@dataclass
class Args:
    only: tuple[str, ...] = ()  # the names of the cases to trace (default: all)
    save: bool = False  # store the result in benchmarks/results


def flags_of(case: Case, folder: Path) -> list[str]:
    words = ["--dataset", "unread", "--model", save_config(case.model, folder)]
    for word in case.flags.split():
        if word.endswith(".yaml"):
            words += ["--config", str(CONFIGS / case.recipe / word)]
        else:
            words.append(save_config(word, folder) if word in SHAPES else word)
    return words


def full_rows(tokens: int, longest: int, micro_batches: int) -> list[Row]:
    """Each micro-batch has that many tokens, in as few sequences as may be."""
    sequences = -(-tokens // longest)
    length = tokens // sequences
    values = {"sampler_logprob": -1.0, "advantage": 1.0, "weight": 1.0, "expert": 0.0, "share": 1.0}
    rng, trained = random.Random(0), list(range(1, length + 1))
    return [
        make_row(rng.choices(range(30000), k=length + 1), trained, **values) for _ in range(sequences * micro_batches)
    ]


def traced_peak(recipe: Any, args: Any, ranks: int) -> int:
    ranks_per_pass = getattr(args, "sequence_parallel_size", 1)
    tokens = max(args.microbatch_tokens * ranks_per_pass, args.max_model_len)
    copies = 1 if recipe.__name__ == SFT else ranks // ranks_per_pass  # in SFT a rank holds only its own rows
    rows: list[Any] = full_rows(tokens, args.max_model_len, 2 * copies)
    with fake_gpu(ranks) as gpu:
        if recipe.__name__ == SFT:
            loaded = [recipe.load_policy(args, SimpleNamespace())]
        elif recipe.__name__ == DISTILL:
            loaded = [recipe.load_policy(args), recipe.load_teacher(args)]
            rows = [recipe.Pair(row, row) for row in rows]
        else:
            policy = recipe.load_policy(args)
            loaded = [policy, recipe.load_reference(args, policy) if args.kl_coef else None]
            ulysses.enable([policy], ranks_per_pass, args.max_model_len)
        optimizer = recipe.make_optimizer(args, loaded[0])
        for weight in optimizer.param_groups[0]["params"]:  # a first step makes the moments
            weight.grad = weight.detach().clone()
        recipe.optimizer_step(args, loaded[0], optimizer)
        gc.collect()
        gpu.peak = gpu.held
        with models.one_update(loaded[0], args.keeps_gathered):
            recipe.backward(args, *loaded, rows)
        recipe.optimizer_step(args, loaded[0], optimizer)
    return gpu.peak


def compare(case: Case) -> dict[str, float]:
    recipe = importlib.import_module(case.recipe)
    with tempfile.TemporaryDirectory() as folder:
        given = parse_args(recipe.Args, flags_of(case, Path(folder)))
        args, work = rehearsal.resolved(recipe, given, case.ranks, CARD)
        estimate, traced = sum(footprint.trainer(args, work).values()), traced_peak(recipe, args, case.ranks)
    return {"traced GiB": traced / GB, "estimated GiB": estimate / GB, "ratio": estimate / traced}


def main(args: Args) -> None:
    result = provenance()
    missed = []
    for name in args.only or CASES:
        result[name] = compare(CASES[name])
        traced, estimate, ratio = result[name].values()
        print(f"{name:<28} traced {traced:5.1f} GiB, estimated {estimate:5.1f}: {ratio:.2f}", flush=True)
        if not 1 <= ratio <= 4 / 3:
            missed.append(name)
    report("memory_estimate", result, args.save)
    require(not missed, f"the estimate misses the trace of {missed}")


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Args, description=__doc__)))

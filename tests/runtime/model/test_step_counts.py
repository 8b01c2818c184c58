"""What makes a step faster on GPUs, each held by a count."""

import json
import random
from unittest import mock

import compiles
import families
import gradients
import pytest
import support
import torch

import grpo_multistep as grpo
import mix_chord as chord
from runtime.model import logprobs, models, packing
from utils.episodes import make_row

VALUES = {"sampler_logprob": -6, "advantage": 1, "weight": 1, "expert": 0, "share": 1}


def random_rows(rng, count):
    sequences = [rng.choices(range(384), k=rng.randint(2, 50)) for _ in range(count)]
    return [make_row(one, list(range(rng.randint(1, len(one) - 1), len(one))), **VALUES) for one in sequences]


@pytest.mark.slow
def test_compiled_blocks_and_head_give_the_plain_gradient_within_a_few_compiles(tmp_path):
    model, rng = support.save_tiny_model(tmp_path, num_hidden_layers=3), random.Random(0)
    flags = {"compile": True, "gradient_checkpointing": True, "microbatch_tokens": 60, "logit_chunk_tokens": 16}
    with compiles.counted() as graphs:
        gradients.compare(model, **flags)
        args = grpo.Args(model=model, dtype="float32", attention="sdpa", **flags)
        policy = grpo.load_policy(args)
        for _ in range(30):
            grpo.backward(args, policy, None, random_rows(rng, rng.randint(1, 3)))
    assert len(graphs) <= 20 and torch._dynamo.config.fail_on_recompile_limit_hit
    trained = "".join(graph.print_readable(print_output=False) for graph, with_gradient in graphs if with_gradient)
    assert "silu" in trained and "log_softmax" in trained, "the blocks and the head are compiled"


def test_recurrent_blocks_are_left_uncompiled_and_the_run_says_so(tmp_path, capsys):
    args = grpo.Args(model=families.save("Qwen3.5", tmp_path), dtype="float32", attention="sdpa", compile=True)
    with compiles.counted() as graphs:
        grpo.load_policy(args)
    assert len(graphs) == 1 and "--compile takes only the head" in capsys.readouterr().out


def test_a_compiled_head_keeps_no_fp32_log_softmax(tiny):
    policy = logprobs.TokenLogprobs(models.load_pretrained(grpo.Args(model=tiny, attention="sdpa")).bfloat16(), 512)
    tree = packing.micro_batch([make_row(list(range(41)), list(range(1, 41)))]).tree

    def kept_logits():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda same: same):
            policy(tree, 0.7)
        return {tensor.dtype for tensor in kept if tensor.shape == (40, 384)}

    assert kept_logits() == {torch.float32}
    with compiles.counted("aot_eager_decomp_partition"):  # inductor's choice of what to keep, without its kernels
        policy.compile_with_head(blocks=[])
        assert kept_logits() == {torch.bfloat16}


@pytest.mark.parametrize("recipe", [grpo, chord])
def test_the_adapters_are_swapped_in_and_out_once_for_all_micro_batches(tiny, recipe):
    args = recipe.Args(model=tiny, dtype="float32", attention="sdpa", lora_rank=2, kl_coef=0.1, microbatch_tokens=1)
    policy = recipe.load_policy(args)
    reference = recipe.load_reference(args, policy)
    gradients.perturb(policy)
    with mock.patch.object(reference, "_swap", wraps=reference._swap) as swap:
        metrics = recipe.backward(args, policy, reference, random_rows(random.Random(0), 5))
    assert swap.call_count == 2 and metrics["loss/kl"] > 0


def test_each_rank_hashes_its_own_half_of_a_checkpoint(tmp_path):
    command = ["benchmarks/checkpoint_speed.py", "--megabytes", "1"]
    output = support.Launch(command, tmp_path / "log", config="cpu_2_ranks").succeeds()
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    for shares in result["each rank's bytes"].values():
        assert sum(shares) == result["bytes"] and max(shares) < 0.51 * result["bytes"]

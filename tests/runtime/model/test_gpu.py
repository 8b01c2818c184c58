"""The checks that need CUDA: `make test-gpu`. With REHEARSE_ON_CPU set, the same code runs on a CPU."""

import contextlib
import importlib.util

import chord_gradients
import compiles
import distill_gradients
import flex_on_cpu
import gradients
import pytest
import qwen2
import sft_gradients
import support
import torch
from support import read_jsonl

import distill_onpolicy as distill
import grpo_multistep as grpo
import sft_fsdp as sft
from utils.config import parse_args

ON_GPU = torch.cuda.is_available()
TWO_RANKS = {"config": "gpus", "launcher_flags": "--num_processes 2"} if ON_GPU else {"config": "cpu_2_ranks"}
pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two CUDA GPUs")
needs_datasets = pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")
needs_peft = pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs peft")


def gaps(tmp_path):
    return [step["sampler/logprob_gap"] for step in read_jsonl(tmp_path / "run/metrics.jsonl")[1:]]


@pytest.mark.parametrize("attention", ["sdpa", "flex_attention"])
def test_backward_equals_the_naive_loop(tiny, tmp_path, attention):
    with contextlib.nullcontext() if ON_GPU else flex_on_cpu.enabled():
        for flags in ({}, {"cpu_offload": True}, {"gradient_checkpointing": True, "microbatch_tokens": 60}):
            gradients.compare(tiny, tolerance=1e-3, dtype="float32", attention=attention, **flags)
        windowed = support.save_tiny_model(tmp_path, "mistral", sliding_window=7)
        for keep in ("on", "off"):
            flags = {"attention": attention, "keep_gathered": keep, "microbatch_tokens": 60}
            gradients.compare(windowed, tolerance=1e-3, dtype="float32", **flags)


def test_a_tree_of_many_blocks_equals_the_naive_loop(tiny, tmp_path):
    """FlexAttention skips some blocks of 128 tokens, masks some, and takes others whole."""
    groups = gradients.make_groups(stretch=20)
    windowed = support.save_tiny_model(tmp_path, "mistral", sliding_window=300)
    with contextlib.nullcontext() if ON_GPU else flex_on_cpu.enabled():
        for model in (tiny, windowed):
            metrics = gradients.compare(model, groups, tolerance=1e-3, dtype="float32", attention="flex_attention")
            assert metrics["tokens/forward"] > 10 * 128


@needs_datasets
def test_the_gradients_of_chord_and_sft_equal_the_naive_loops(tiny):
    chord_gradients.compare(tiny, tolerance=1e-3, dtype="float32", microbatch_tokens=40, kl_coef=0.3, entropy_coef=0.2)
    sft_gradients.compare(tiny, tolerance=1e-3, dtype="float32", microbatch_tokens=120, gradient_checkpointing=True)


@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")
@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs a GPU with fp8")
@needs_datasets
def test_fp8_is_close_to_the_naive_loop(tiny):
    for recipe in ("rowwise", "tensorwise"):
        sft_gradients.compare(tiny, tolerance=0.3, dtype="bfloat16", fp8=recipe)


@needs_datasets
def test_deterministic_sft_resumes_bit_for_bit(tiny, tmp_path, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    flags = f"--model {tiny} --dtype bfloat16 --deterministic --decay none --eval-size 5 --learning-rate 3e-3 --resume"
    for folder, steps in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
        sft.main(parse_args(sft.Args, f"{flags} --output-dir {tmp_path / folder} --total-steps {steps}".split()))
    unbroken, resumed = (tmp_path / folder / "final/model.safetensors" for folder in ("unbroken", "resumed"))
    assert unbroken.read_bytes() == resumed.read_bytes()


def test_compiled_backward_equals_the_naive_loop(tiny):
    """A rehearsal traces with SDPA, and builds no kernels."""
    with contextlib.nullcontext() if ON_GPU else compiles.counted():
        gradients.compare(tiny, tolerance=1e-3, dtype="float32", compile=True, gradient_checkpointing=True)


@needs_peft
def test_lora_with_kl_equals_the_naive_loop(tiny):
    gradients.compare(tiny, tolerance=1e-3, dtype="float32", lora_rank=3, kl_coef=0.3, microbatch_tokens=60)


@pytest.mark.parametrize("attention", ["sdpa", "flex_attention"])
def test_the_large_biases_of_qwen2_keep_the_fast_path_in_bf16(tmp_path, capsys, attention):
    model = qwen2.save_with_large_biases(tmp_path, initializer_range=0.2)
    with contextlib.nullcontext() if ON_GPU else flex_on_cpu.enabled():
        grpo.load_policy(grpo.Args(model=model, dtype="bfloat16", attention=attention))
    assert "slower" not in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["", pytest.param("--lora-rank 4 --kl-coef 0.1", marks=needs_peft), "--cpu-offload"])
def test_bf16_trains_and_resumes_with_the_transformers_sampler(train, tmp_path, capsys, flags):
    train(f"--dtype bfloat16 --total-steps 2 {flags}")
    assert all(step["grad_norm"] > 0 for step in train(f"--dtype bfloat16 --total-steps 3 --resume {flags}")[1:])
    assert max(gaps(tmp_path)) < 0.05 and "slower" not in capsys.readouterr().out


@pytest.mark.parametrize("loss", distill_gradients.LOSSES)
def test_distillation_equals_the_naive_loop_and_trains_in_bf16(tiny, tmp_path, loss):
    teacher = support.save_tiny_model(tmp_path / "teacher", "qwen3", hidden_size=96)
    distill_gradients.compare(tiny, teacher, tolerance=1e-3, dtype="float32", loss=loss, logit_chunk_tokens=7)
    flags = f"--task {support.NOISY_TASK} --max-model-len 1024 --teacher {teacher} --loss {loss} --dtype bfloat16"
    distill.main(parse_args(distill.Args, support.small_run(tiny, tmp_path / "run", flags)))
    assert max(gaps(tmp_path)) < 0.05


@two_gpus
def test_fsdp_over_nccl(launch, tmp_path):
    launch("--total-steps 2", **TWO_RANKS).succeeds()
    assert max(gaps(tmp_path)) < 0.05


@pytest.mark.vllm
def test_sleep_and_wake(launch, tmp_path):
    launch("--rollout colocate --total-steps 6 --sync-interval 2 --gap-per-lag 5").succeeds()
    assert max(gaps(tmp_path)[::2]) < 0.05


@needs_peft
@pytest.mark.vllm
def test_fused_experts_are_whole_after_the_deepest_sleep(tmp_path):
    assert "synced Mixtral" in support.Launch(["tests/lib/families.py", "Mixtral"], tmp_path / "log").succeeds()


@two_gpus
@needs_peft
@pytest.mark.vllm
def test_nccl_weight_sync(launch, tmp_path):
    launch("--rollout server --total-steps 3 --lora-rank 4").succeeds()
    assert max(gaps(tmp_path)) < 0.05

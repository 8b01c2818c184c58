"""Ordinary code and models that must not ruin a run."""

import json
from pathlib import Path

import pytest
import support
import torch
import transformers
from scripted_engine import play, write_task

import grpo_multistep as grpo
from utils.config import parse_args

TASK = """
    import asyncio, multiprocessing, time

    def generate_rows():
        return [{"number": number} for number in range(20)]

    class Environment:
        def __init__(self, row):
            self.number = row.get("number")

        def prompt(self):
            return [{"role": "user", "content": f"Number {self.number}"}]

        def reward(self):
"""
CANCELLED = """
            raise asyncio.CancelledError
"""
ENDS_CHILDREN = """
            with multiprocessing.Pool(1) as pool:
                pool.apply(len, ("a",))
            child = multiprocessing.Process(target=time.sleep, args=(600,))
            child.start()
            child.terminate()
            child.join()
            return child.exitcode
"""


def test_an_episode_that_dies_of_a_base_exception_fails(chat, tmp_path):
    episode, _ = play(chat, write_task(tmp_path, TASK + CANCELLED), ["done"])
    assert episode.failed and "CancelledError" in episode.info["error"]


def test_a_signal_ends_a_tasks_child_process_and_not_the_run(launch, tmp_path):
    flags = f"--task {write_task(tmp_path, TASK + ENDS_CHILDREN)} --total-steps 1 --eval-interval 0"
    launch(flags + " --max-response-tokens 40 --max-concurrent-episodes 1", script="grpo_multistep.py").succeeds()
    step = support.read_jsonl(tmp_path / "run/metrics.jsonl")[1]
    assert (step["reward/mean"], step["episodes/failed"]) == (-15, 0)


def test_sampling_settings_without_do_sample_are_exported_as_they_are(train, tmp_path):
    model = Path(support.save_tiny_model(tmp_path / "model"))
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_p": 0.8}))
    train(f"--model {model} --total-steps 1")
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "run/final")
    assert (exported.temperature, exported.top_p, exported.eos_token_id) == (0.7, 0.8, [2])
    assert not exported.do_sample


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_large_attention_biases_in_bf16_keep_the_chosen_kernel(tmp_path, capsys, attention):
    """Qwen2's are this large, and make eager attention inaccurate in bf16."""
    folder = support.save_tiny_model(tmp_path, "qwen2", initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    layer = model.model.layers[0].self_attn
    with torch.no_grad():  # in the dimensions that rotate most slowly
        layer.q_proj.bias.view(-1, 16)[:, -1] = 69
        layer.k_proj.bias.view(-1, 16)[:, -1] = 175
    model.save_pretrained(folder)
    flags = f"--model {folder} --dtype bfloat16 --attention {attention}"
    policy = grpo.load_policy(parse_args(grpo.Args, flags.split()))
    assert policy.attention == attention and policy.tree_limit
    assert "slower" not in capsys.readouterr().out

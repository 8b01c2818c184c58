"""The `short`, `tools` and `turns` workloads of speed.py, for our recipe and for TRL.

All trainers take 8 samples of each prompt at temperature 1, with no KL term and no gradient checkpointing. Rewards are
random, so that no group is skipped.
"""

import contextlib
import functools
import importlib
import json
import os
import random
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import grpo_multistep as grpo
from benchmarks.record import Workload, forward_flops, time_trl, trl_settings
from cleanrft.runs import read_metrics
from runtime.chat.template import Chat
from utils import job
from utils.chat import Message
from utils.data import read_rows
from utils.episodes import Completion, Request, shuffled_index
from utils.job import tidy_heap

GROUP = 8
NEW_TOKENS = {"short": 64, "tools": 32, "turns": 28}
PASS_TOKENS = {"short": 512, "tools": 1024, "turns": 1024}  # on a CPU; a group that is split computes its prompt twice
Prompt = list[Message]


def load_prompts(args: Workload) -> list[Prompt]:
    count = args.prompts * args.steps
    if args.workload == "turns":
        return [grpo.Environment(task).prompt() for task in grpo.generate_tasks(count)]
    if args.workload == "short":
        rows = read_rows(str(args.data / "gsm8k_train.jsonl"), [])
        return [[{"role": "user", "content": row["question"]}] for _, row in rows][:count]
    rows = read_rows(str(args.data / "bfcl" / "BFCL_v4_multiple.json"), [])
    system = "You can call these functions:\n"
    return [
        [{"role": "system", "content": system + json.dumps(row["function"])}, *row["question"][0]] for _, row in rows
    ][:count]


def environment(args: Workload, flat: list[Prompt]) -> type:
    """The recipe's calculator, or a single turn. The `flat` prompts always earn 0."""

    class RandomReward(grpo.Environment):
        def __init__(self, messages: Prompt) -> None:
            super().__init__(grpo.generate_tasks(1)[0])
            self.messages = messages

        def prompt(self) -> Prompt:
            return list(self.messages)

        def step(self, reply: str) -> str | None:
            return super().step(reply) if args.workload == "turns" else None

        def reward(self) -> float:
            return 0.0 if self.messages in flat else random.random()

    return RandomReward


def recipe_args(args: Workload, folder: Path) -> grpo.Args:
    recipe = grpo.Args(model=args.model, rollout=args.rollout, output_dir=str(folder), total_steps=args.steps)
    recipe.tasks_per_step, recipe.group_size = args.prompts, GROUP
    recipe.temperature, recipe.max_response_tokens, recipe.max_model_len = 1.0, NEW_TOKENS[args.workload], 2048
    recipe.eval_interval, recipe.save_interval, recipe.learning_rate = 0, 0, 1e-6
    recipe.microbatch_tokens = args.microbatch_tokens or (
        16384 if job.DEVICE.type == "cuda" else PASS_TOKENS[args.workload]
    )
    recipe.engine_cpu_cache_gb = 0.25
    recipe.dtype = "bfloat16" if args.bfloat16 else "auto"
    grpo.resolve_args(recipe)
    return recipe


def run_cleanrft(args: Workload, folder: Path) -> dict[str, Any]:
    recipe, prompts = recipe_args(args, folder), load_prompts(args)
    own = {"Environment": environment(args, prompts[: int(args.flat_share * len(prompts))]), "export": mock.DEFAULT}
    with mock.patch.multiple(grpo, **own, load_tasks=lambda *_: (prompts, [])):
        grpo.main(recipe)
    steps = read_metrics(folder)[1:]
    names = [name for name in steps[0] if name.startswith(("time/", "tokens/", "groups/flat", "episodes/turns"))]
    means = {name: statistics.fmean(step[name] for step in steps) for name in names}
    # The sampler's forward pass, the trainer's, and a backward pass of twice that.
    means["step_flops"] = 4 * forward_flops(args.model, means["tokens/forward"], means["tokens/sampled"])
    return {"step_seconds": [step["time/step"] for step in steps], "rollout": recipe.rollout} | means


def play_in_trl(args: Workload, recipe: grpo.Args, chat: Chat, prompts: list[Prompt], trainer: Any) -> dict[str, Any]:
    """TRL's `rollout_func`: the recipe's loop over turns, on TRL's own sampler."""

    def generate(requests: list[Request]) -> list[Completion]:
        replies, *_ = trainer._generate_single_turn([request.prompt for request in requests], None, {}, 1)
        return [Completion(reply, [0.0] * len(reply), reply[-1] in chat.stop_ids) for reply in replies]

    engine: Any = SimpleNamespace(generate=generate, version=0)
    tasks: dict[int, Any] = dict(enumerate(prompts[::GROUP]))
    with mock.patch.object(grpo, "Environment", environment(args, [])):
        episodes = grpo.rollout(recipe, chat, engine, tasks)
    spans = [(e, range(e.sampled_positions[0], e.sampled_positions[-1] + 1)) for e in episodes]
    return {
        "prompt_ids": [e.tokens[: span.start] for e, span in spans],
        "completion_ids": [e.tokens[span.start : span.stop] for e, span in spans],
        "env_mask": [[int(position in e.sampled_positions) for position in span] for e, span in spans],
        "logprobs": None,
        "sampled": [len(e.logprobs) for e in episodes],
    }


def vllm_for_trl_on_cpu(recipe: grpo.Args, patches: contextlib.ExitStack) -> None:
    """TRL's colocated vLLM fails on a CPU. Give it our engine settings, weight reload and allocator settings."""
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    import vllm
    from trl.generation import vllm_generation

    def start(**_: Any) -> Any:
        return vllm.LLM(**grpo.vllm_settings(recipe), distributed_executor_backend="external_launcher")

    def sync_weights(self: Any) -> None:
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._iter_named_params()})
        self.llm.apply_model(importlib.import_module("runtime.engine.vllm_cpu").repack_tied_head)
        self.llm.reset_prefix_cache()
        tidy_heap()

    patches.enter_context(mock.patch.object(vllm_generation, "LLM", start, create=True))
    patches.enter_context(mock.patch.object(vllm_generation.VLLMGeneration, "sync_weights", sync_weights))


def run_trl(args: Workload, folder: Path, tuned: bool = False) -> dict[str, Any]:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    import datasets
    import trl

    lengths: list[int] = []

    def random_reward(completion_ids: list[list[int]], sampled: list[int] | None = None, **_: Any) -> list[float]:
        lengths.extend(sampled or map(len, completion_ids))
        return [random.random() for _ in completion_ids]

    recipe, prompts, on_cpu = recipe_args(args, folder), load_prompts(args), job.DEVICE.type == "cpu"
    in_our_order = [{"prompt": prompts[shuffled_index(i, len(prompts), seed=0)]} for i in range(len(prompts))]
    per_pass = args.tuned_sequences if tuned and on_cpu else 8
    config = trl.GRPOConfig(
        **trl_settings(args, folder),
        num_generations=GROUP,
        per_device_train_batch_size=per_pass,
        gradient_accumulation_steps=args.prompts * GROUP // per_pass,
        max_completion_length=recipe.max_response_tokens,
        beta=0.0,
        use_vllm=tuned and recipe.rollout == "colocate",
        vllm_mode="colocate",
        vllm_max_model_length=recipe.max_model_len,
        vllm_importance_sampling_correction=False,  # it costs another forward pass
    )
    play = functools.partial(play_in_trl, args, recipe, Chat(args.model)) if args.workload == "turns" else None
    with contextlib.ExitStack() as patches:
        if config.use_vllm and on_cpu:
            vllm_for_trl_on_cpu(recipe, patches)
        data = datasets.Dataset.from_list(in_our_order)
        seconds = time_trl(trl.GRPOTrainer(args.model, random_reward, config, train_dataset=data, rollout_func=play))
    return {"step_seconds": seconds, "tokens/sampled": sum(lengths) / args.steps, "vllm": config.use_vllm}


TRAINERS = {"cleanrft": run_cleanrft, "trl": run_trl, "trl-tuned": functools.partial(run_trl, tuned=True)}

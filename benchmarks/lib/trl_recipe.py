"""TRL's `GRPOTrainer` in the shape of a recipe: it takes our flags, and trains on the reversal task."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import trl

import grpo_multistep as grpo
from benchmarks.lib import reversal
from benchmarks.lib.record import write_jsonl
from cleanrft.runs import read_metrics

Args = grpo.Args


def reward(completions: list[list[dict[str, str]]], solution: list[str], **_: Any) -> list[float]:
    return [float(reply["content"] == right) for (reply,), right in zip(completions, solution, strict=True)]


def config(args: Args) -> Any:
    return trl.GRPOConfig(
        args.output_dir,
        seed=args.seed,
        max_steps=args.total_steps,
        num_generations=args.group_size,
        per_device_train_batch_size=args.tasks_per_step * args.group_size,
        max_completion_length=args.max_response_tokens,
        temperature=args.temperature,
        loss_type="dapo",
        beta=args.kl_coef,
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        adam_beta1=args.adam_betas[0],
        adam_beta2=args.adam_betas[1],
        weight_decay=args.weight_decay,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_steps=args.eval_interval,
        save_only_model=True,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
    )


def held_out_score(args: Args, model: str, step: int) -> float:
    """By our recipe, so that both trainers are scored alike."""
    folder = Path(args.output_dir) / f"score-{step}"
    grpo.main(replace(args, model=model, total_steps=0, output_dir=str(folder)))
    return read_metrics(folder)[0]["eval/accuracy"]


def main(args: Args) -> None:
    folder = Path(args.output_dir)
    rows = datasets.Dataset.from_json(args.dataset)
    tasks = rows.map(lambda row: {"prompt": reversal.prompt(row), "solution": reversal.solution(row)})
    trainer = trl.GRPOTrainer(args.model, reward, config(args), tasks)
    trainer.train()

    steps: list[dict[str, float]] = [{"step": 0, "eval/accuracy": held_out_score(args, args.model, 0)}]
    for step, logged in enumerate(trainer.state.log_history[: args.total_steps], 1):
        steps.append({"step": step, "reward/mean": logged["reward"]})
        if step % args.eval_interval == 0:
            steps[-1]["eval/accuracy"] = held_out_score(args, str(folder / f"checkpoint-{step}"), step)
    write_jsonl(folder / "metrics.jsonl", steps)

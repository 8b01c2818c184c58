"""The `sft` workload of speed.py: 8 generated conversations a step, cut at 512 tokens, with no gradient checkpointing.

TRL gets our tokens and labels in our order, so all trainers train the same tokens in each step. `trl` pads the batch,
which is its default. `trl-unpadded` takes one sequence a pass, so it computes no padding. Its packing and padding-free
modes are correct only with FlashAttention, which a CPU lacks.
"""

import functools
from pathlib import Path
from typing import Any
from unittest import mock

import sft_fsdp as sft
from benchmarks.lib.prompts import conversation
from benchmarks.lib.record import Workload, forward_flops, time_trl, trl_settings, write_jsonl
from cleanrft.runs import read_metrics
from runtime.chat.template import Chat
from runtime.model import export
from utils.seeds import shuffled_index

BATCH = 8


def recipe(args: Workload, folder: Path) -> sft.Args:
    data = folder / "conversations.jsonl"
    write_jsonl(data, ({"messages": conversation(number)} for number in range(BATCH * args.steps)))
    flags = sft.Args(model=args.model, dataset=str(data), output_dir=str(folder / "run"))
    flags.total_steps, flags.batch_size = args.steps, BATCH
    flags.max_model_len, flags.eval_share, flags.save_interval = 512, 0, 0
    flags.microbatch_tokens = 512  # what one sequence a pass takes at most
    flags.learning_rate, flags.warmup_steps, flags.decay = 1e-6, 0, "none"
    flags.dtype = "bfloat16" if args.bfloat16 else "auto"
    return flags


def run_cleanrft(args: Workload, folder: Path) -> dict[str, Any]:
    with mock.patch.object(export, "write_model"):
        sft.main(recipe(args, folder))
    steps = read_metrics(folder / "run")[1:]
    trained, computed = (sum(step[name] for step in steps) for name in ("tokens/trained", "tokens/forward"))
    return {
        "step_seconds": [step["time/step"] for step in steps],
        "step_flops": 3 * forward_flops(args.model, computed, trained) / len(steps),
        "tokens/trained": trained,
        "first_loss": steps[0]["loss"],
    }


def run_trl(args: Workload, folder: Path, rows_per_pass: int) -> dict[str, Any]:
    import datasets
    import trl

    examples = sft.load_data(recipe(args, folder), Chat(args.model))[0]
    rows = [examples[shuffled_index(i, len(examples), seed=0)] for i in range(BATCH * args.steps)]
    dataset = datasets.Dataset.from_list(
        [{"input_ids": row["tokens"], "completion_mask": list(map(int, row["trained"]))} for row in rows]
    )
    config = trl.SFTConfig(
        **trl_settings(args, folder),
        per_device_train_batch_size=rows_per_pass,
        gradient_accumulation_steps=BATCH // rows_per_pass,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        logging_steps=1,
    )
    trainer = trl.SFTTrainer(args.model, config, train_dataset=dataset)
    seconds, trained = time_trl(trainer), sum(sum(row["trained"]) for row in rows)
    return {"step_seconds": seconds, "tokens/trained": trained, "first_loss": trainer.state.log_history[0]["loss"]}


TRAINERS = {
    "cleanrft": run_cleanrft,
    "trl": functools.partial(run_trl, rows_per_pass=BATCH),
    "trl-unpadded": functools.partial(run_trl, rows_per_pass=1),
}

"""TRL's GRPO loss on our episodes."""

import datasets
import torch
import trl
from torch.nn.utils.rnn import pad_sequence


def grpo_trainer(model, folder, **settings):
    config = trl.GRPOConfig(str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, **settings)
    prompts = datasets.Dataset.from_list([{"prompt": "?"}])
    trainer = trl.GRPOTrainer(model, lambda completions, **_: [0] * len(completions), config, prompts)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def grpo_loss(trainer, scored):
    """`scored` holds episodes with their advantages. All after the first reply's start is TRL's completion."""
    columns = {"prompt_ids": [], "completion_ids": [], "tool_mask": [], "old_per_token_logps": []}
    for episode, _ in scored:
        start = episode.turns[0].start
        (row,) = episode.rows()
        sampled = dict(zip(row.trained, episode.logprobs, strict=True))
        positions = range(start, len(episode.tokens))
        columns["prompt_ids"].append(episode.tokens[:start])
        columns["completion_ids"].append(episode.tokens[start:])
        columns["tool_mask"].append([int(position in sampled) for position in positions])
        columns["old_per_token_logps"].append([sampled.get(position, 0.0) for position in positions])
    for part in ("prompt", "completion"):
        columns[f"{part}_mask"] = [[1] * len(tokens) for tokens in columns[f"{part}_ids"]]
    inputs = {}
    for name, rows in columns.items():
        side = "left" if name.startswith("prompt") else "right"
        inputs[name] = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    inputs["advantages"] = torch.tensor([advantage for _, advantage in scored])
    inputs["num_items_in_batch"] = inputs["tool_mask"].sum()
    return trainer._compute_loss(trainer.model, inputs)

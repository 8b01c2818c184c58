"""The SFT loss and gradient against transformers' own on padded rows. As a script, on every rank."""

import sys
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers

import sft_fsdp as sft
from runtime.chat.template import Chat
from runtime.model import export
from utils import job
from utils.job import say
from utils.lifetime import run_program

VARIANTS = [
    {},
    {"microbatch_tokens": 1, "reshard": "never"},
    {"microbatch_tokens": 200, "share_prefixes": False, "logit_chunk_tokens": 9, "reshard": "always"},
    {"microbatch_tokens": 120, "gradient_checkpointing": True, "cpu_offload": True},
]


def compare(model, tolerance=1e-5, **flags):
    args, chat = sft.Args(model=model, **flags), Chat(model)
    sft.resolve_args(args)
    examples = sft.load_data(args, chat)[0]
    rows = sft.as_rows(examples, range(7))
    lengths = np.array([len(row.tokens) for row in rows])
    policy = sft.load_policy(args, chat)
    evaluated = sft.evaluate(args, policy, rows)
    metrics = sft.backward(args, policy, sft.own_rows(examples, lengths, np.arange(7), range(7), seed=0))

    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row.tokens) for row in rows], batch_first=True)
    labels = torch.full_like(ids, -100)
    for i, row in enumerate(rows):
        labels[i, row.trained] = ids[i, row.trained]
    naive = transformers.AutoModelForCausalLM.from_pretrained(model)
    loss = naive(ids, labels=labels).loss
    loss.backward()
    expected = torch.cat([p.grad.flatten() for p in naive.parameters()])
    actual = torch.cat([p.grad.to(job.DEVICE).full_tensor().flatten().cpu() for p in policy.parameters()])
    assert (actual - expected).norm() / expected.norm() < tolerance, flags
    assert max(abs(metrics["loss"] - loss), abs(evaluated["eval/loss"] - loss)) < tolerance, flags
    norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item()
    assert abs(norm / expected.norm() - 1) < tolerance, flags
    return actual, expected


def compare_new_models(model):
    """Only rank 0 draws the weights of --model-config, and all ranks must shard those."""
    args, chat = sft.Args(model=model, model_config=f"{model}/config.json"), Chat(model)
    sft.resolve_args(args)
    with mock.patch("transformers.PreTrainedModel._init_weights", autospec=True) as drawn:
        sft.load_model(args, chat)
    assert drawn.called == (job.RANK == 0)
    sharded = {name: one.full_tensor() for name, one in sft.load_policy(args, chat).model.named_parameters()}
    sft.seed_everything(args.seed)
    alone = sft.new_model(args.model_config, len(chat.tokenizer), args.attention)
    torch.testing.assert_close(sharded, dict(alone.named_parameters()), atol=0, rtol=0)


def outwait_the_group():
    """Rank 0 takes longer over its export than the others would wait in the usual group."""
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    with export.no_time_limit():
        time.sleep(2 if job.RANK == 0 else 0)
    dist.group.WORLD.set_timeout(timedelta(seconds=300))


def compare_all():
    job.join_ranks(timeout=300)
    for flags in VARIANTS:
        compare(sys.argv[1], replicate_size=job.WORLD_SIZE // 2, **flags)
    compare_new_models(sys.argv[1])
    say("all gradients agree")
    sft.main(sft.parse_args(sft.Args, sys.argv[2:]))
    outwait_the_group()


if __name__ == "__main__":
    run_program(compare_all)

"""The SFT loss and gradient against transformers' own on padded rows. As a script, on every rank."""

import sys

import torch
import transformers

import sft_fsdp as sft
from runtime.chat.template import Chat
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
    rows = sft.as_rows(sft.load_data(args, chat)[0], range(7))
    policy = sft.load_policy(args, chat)
    evaluated = sft.evaluate(args, policy, rows)
    metrics = sft.backward(args, policy, rows)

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


def compare_all():
    job.join_ranks(timeout=300)
    for flags in VARIANTS:
        compare(sys.argv[1], replicate_size=job.WORLD_SIZE // 2, **flags)
    say("all gradients agree")
    sft.main(sft.parse_args(sft.Args, sys.argv[2:]))


if __name__ == "__main__":
    run_program(compare_all)

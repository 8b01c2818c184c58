"""CHORD's gradient against a naive loop. As a script: on every rank, with and without sequence parallelism."""

import sys

import gradients
import support
import torch
import transformers

import mix_chord as chord
from runtime.model import models, ulysses
from utils import job
from utils.episodes import Row
from utils.job import say
from utils.lifetime import run_program

VARIANTS = [
    {},
    {"microbatch_tokens": 1, "phi": False},
    {"microbatch_tokens": 30, "logit_chunk_tokens": 5, "gradient_checkpointing": True, "share_prefixes": False},
    {"microbatch_tokens": 40, "kl_coef": 0.3, "entropy_coef": 0.2},
]


def make_batch():
    groups = gradients.make_groups()
    # The first expert row is also an episode, so one node predicts an expert's token and a sampled one.
    (twin,) = groups[0][0].rows()
    return groups, [Row(twin.tokens, twin.trained, {}), Row([5, 6, 7, 8, 9, 10, 11], [4, 5, 6], {})]


def flat_gradient(policy):
    return torch.cat([parameter.grad.full_tensor().flatten().cpu() for parameter in policy.parameters()])


def recipe_gradient(model, groups, experts, mu, **flags):
    args = chord.Args(model=model, rollout="transformers", max_model_len=1024, temperature=0.7, **flags)
    chord.resolve_args(args)
    policy = chord.load_policy(args)
    reference = chord.load_reference(args, policy) if args.kl_coef else None
    ulysses.enable([policy, reference] if reference else [policy], args.sequence_parallel_size, args.max_model_len)
    gradients.perturb(policy)
    metrics = chord.backward(args, policy, reference, chord.build_rows(args, groups, experts, mu))
    return args, policy, metrics


def compare(model, mu=0.3, expert_count=2, tolerance=1e-5, **flags):
    groups, experts = make_batch()
    experts = experts[:expert_count]
    args, policy, metrics = recipe_gradient(model, groups, experts, mu, **flags)
    naive, initial = (transformers.AutoModelForCausalLM.from_pretrained(model) for _ in range(2))
    naive.load_state_dict(dict(models.full_weights(policy)), strict=False)
    with_terms = gradients.naive_loss(args, naive, initial, groups)
    args.kl_coef = args.entropy_coef = 0
    policy_loss = gradients.naive_loss(args, naive, initial, groups)
    terms = []
    for row in experts:
        logprobs = naive(torch.tensor([row.tokens])).logits[0].log_softmax(-1)
        for logprob in (logprobs[position - 1, row.tokens[position]] for position in row.trained):
            terms.append(-logprob * (logprob.exp() * (1 - logprob.exp()) if args.phi else torch.tensor(1.0)).item())
    loss = with_terms - mu * policy_loss + mu * sum(terms) / len(terms)
    loss.backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in naive.parameters()])
    assert (flat_gradient(policy) - expected).norm() / expected.norm() < tolerance, flags
    assert abs(metrics["loss"] - loss.item()) < tolerance, flags
    assert abs(metrics["loss/expert"] - sum(terms).item() / len(terms)) < tolerance, flags


def compare_all():
    job.join_ranks(timeout=300)
    model = sys.argv[sys.argv.index("--model") + 1]
    for size in (1, 2):
        for flags in VARIANTS:
            compare(model, sequence_parallel_size=size, **flags)
    compare(model, expert_count=1)  # so some rank has no expert row
    folder = sys.argv[sys.argv.index("--output-dir") + 1] + "_windowed"
    if job.RANK == 0:
        support.save_tiny_model(folder, "mistral", sliding_window=7, num_key_value_heads=2)
    torch.distributed.barrier()
    compare(folder, sequence_parallel_size=2)
    say("all gradients agree")
    chord.main(chord.parse_args(chord.Args))


if __name__ == "__main__":
    run_program(compare_all)

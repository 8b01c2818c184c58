"""The recipe's gradient against a naive padded loop. Run as a script, it makes the comparison on every rank."""

import copy
import math
import random
import statistics
import sys

import torch
import transformers

import grpo_multistep as grpo
from runtime.model import attention, models, packing
from utils import job
from utils.episodes import Completion, Episode
from utils.job import say
from utils.lifetime import run_program

attention.SDPA_RUN = 16  # so that the small trees here span several runs
VARIANTS = [
    {},
    {"microbatch_tokens": 1},
    {"microbatch_tokens": 60, "with_failures": True},
    {"microbatch_tokens": 60, "logit_chunk_tokens": 7},
    {"share_prefixes": False, "skip_zero_advantage": False},
    {"share_prefixes": False, "microbatch_tokens": 100, "gradient_checkpointing": True},
    {"cpu_offload": True, "microbatch_tokens": 60, "mask_truncated": True},
    {"kl_coef": 0.3, "kl_estimator": "k3", "entropy_coef": 0.2, "microbatch_tokens": 70, "logit_chunk_tokens": 5},
    {"lora_rank": 3, "gradient_checkpointing": True, "kl_coef": 0.3, "microbatch_tokens": 60},
    {"keep_gathered": "on", "microbatch_tokens": 60, "gradient_checkpointing": True, "kl_coef": 0.3},
    {"keep_gathered": "on", "microbatch_tokens": 60, "lora_rank": 3, "kl_coef": 0.3},
    {"keep_gathered": "on", "microbatch_tokens": 60, "cpu_offload": True},
    {"keep_gathered": "off", "microbatch_tokens": 60},
    {"aggregation": "seq-mean-token-mean", "microbatch_tokens": 60},
    {"aggregation": "seq-mean-token-sum", "microbatch_tokens": 60},
    {"aggregation": "seq-mean-token-sum-norm", "microbatch_tokens": 60},
]


def make_groups(rewards=((1, 0, 0.5, 0.5), (0.35, 0.35, 0.35), (0, 1, 1)), stretch=1):
    """Few distinct tokens, so that replies share prefixes, repeat each other and branch at their first token."""
    rng = random.Random(0)

    def tokens(low, high):
        return [rng.choice([2, 7, 300]) for _ in range(stretch * rng.randint(low, high))]

    system, groups = tokens(9, 9), []
    for number, group_rewards in enumerate(rewards):
        prompt = system + tokens(3, 9)
        groups.append([Episode(number, prompt, [], reward=reward) for reward in group_rewards])
        for episode in groups[-1]:
            for _ in range(rng.randint(1, 3)):
                reply = tokens(1, 6)
                episode.add_turn(Completion(reply, [rng.uniform(-7.5, -5) for _ in reply], True), "")
                episode.tokens += tokens(2, 4)
    groups[0][min(1, len(groups[0]) - 1)].truncated = True
    return groups


def naive_loss(args, model, reference, groups):
    """Each turn is one padded row through the model's own forward. Shares no code with the recipe."""
    rows = []
    for group in groups:
        rewards = [episode.reward for episode in group]
        for episode in group:
            advantage = (episode.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            if not (args.mask_truncated and episode.truncated):
                rows += [(episode.tokens[: t.start + len(t.logprobs)], t, advantage) for t in episode.turns]
    width = max(len(tokens) for tokens, _, _ in rows)
    ids = torch.tensor([tokens + [0] * (width - len(tokens)) for tokens, _, _ in rows])
    attention = torch.tensor([[1] * len(tokens) + [0] * (width - len(tokens)) for tokens, _, _ in rows])
    current, initial = (
        (m(ids, attention_mask=attention).logits / args.temperature).log_softmax(-1) for m in (model, reference)
    )
    sums, counts = [], []
    for i, (tokens, turn, advantage) in enumerate(rows):
        before, sampled = list(range(turn.start - 1, len(tokens) - 1)), tokens[turn.start :]
        picked = current[i, before, sampled]
        ratio = (picked - torch.tensor(turn.logprobs)).exp()
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        loss = loss.clamp(max=-3 * advantage) if advantage < 0 else loss
        delta = picked - initial[i, before, sampled].detach()
        kl = {"k2": delta**2 / 2, "k3": (-delta).exp() - 1 + delta}[args.kl_estimator]
        entropy = torch.distributions.Categorical(logits=current[i, before]).entropy()
        sums.append((loss + args.kl_coef * kl - args.entropy_coef * entropy).sum())
        counts.append(len(sampled))
    return {
        "token-mean": sum(sums) / sum(counts),
        "seq-mean-token-sum": sum(sums) / len(rows),
        "seq-mean-token-mean": sum(total / count for total, count in zip(sums, counts, strict=True)) / len(rows),
        "seq-mean-token-sum-norm": sum(sums) / len(rows) / args.max_response_tokens,
    }[args.aggregation]


def perturb(policy, scale=0.02):
    """Move every trained tensor, by the same noise on any number of ranks."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in policy.parameters():
            if parameter.requires_grad:
                noise = scale * torch.randn(parameter.shape, generator=generator)
                parameter.to_local().add_(noise.chunk(job.WORLD_SIZE)[job.RANK].to(parameter.device))


def compare(model_folder, groups=None, tolerance=1e-5, with_failures=False, **flags):
    args = grpo.Args(model=model_folder, rollout="transformers", temperature=0.7, max_response_tokens=28, **flags)
    grpo.resolve_args(args)
    groups = groups or make_groups()
    policy = grpo.load_policy(args)
    frozen = grpo.load_reference(args, policy) if args.kl_coef else None
    perturb(policy)
    played = groups
    if with_failures:  # the naive loss never sees these
        failed = make_groups([(math.nan,)] * len(groups))
        played = [[Episode(9, [], [], reward=math.nan)], *(a + b for a, b in zip(failed, groups, strict=True))]
    with models.one_update(policy, args.keeps_gathered):
        metrics = grpo.backward(args, policy, frozen, grpo.build_rows(args, played))

    reference = transformers.AutoModelForCausalLM.from_pretrained(model_folder, attn_implementation="eager")
    naive = copy.deepcopy(reference)
    if args.lora_rank:
        import peft

        naive = peft.get_peft_model(
            naive, peft.LoraConfig(r=args.lora_rank, lora_alpha=32, target_modules="all-linear")
        )
    sharded = dict(policy.model.named_parameters())
    for name, parameter in naive.named_parameters():
        parameter.data.copy_(sharded[name].detach().to(job.DEVICE).full_tensor())
    loss = naive_loss(args, naive, reference, groups)
    loss.backward()

    trained = {name: parameter for name, parameter in naive.named_parameters() if parameter.requires_grad}
    expected = torch.cat([parameter.grad.flatten() for parameter in trained.values()])
    actual = torch.cat([sharded[name].grad.to(job.DEVICE).full_tensor().flatten().cpu() for name in trained])
    assert expected.norm() > 0.01
    assert (actual - expected).norm() / expected.norm() < tolerance, flags
    assert abs(metrics["loss"] - loss.item()) < tolerance, flags
    return metrics


def compare_all():
    job.join_ranks(timeout=300)
    for flags in VARIANTS:
        compare(sys.argv[1], **flags)
    # Two episodes with the same tokens are one pass, so the second rank has no work.
    groups = make_groups([(1, 0)])
    groups[0][1] = copy.deepcopy(groups[0][0])
    groups[0][1].reward, groups[0][1].turns[0].logprobs[0] = 0, -9.0
    rows = grpo.build_rows(grpo.Args(), groups)
    assert job.gather([len(batch.tree.targets) > 0 for batch in packing.pack(rows, 1000)]) == [True, False]
    for flags in ({}, {"keep_gathered": "on"}, {"lora_rank": 3, "kl_coef": 0.1, "entropy_coef": 0.1}):
        compare(sys.argv[1], groups, **flags)
    say("all gradients agree")


if __name__ == "__main__":
    run_program(compare_all)

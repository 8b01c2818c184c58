"""Supervised fine-tuning with FSDP2: next-token cross-entropy on what the assistant wrote.

    loss = mean of -log p(token | all before it), over the tokens that have a label      label_mask, backward

    accelerate launch sft_fsdp.py
    accelerate launch sft_fsdp.py --config configs/sft_fsdp/standard.yaml --dataset my_chats.jsonl

It follows the SFT trainer of Cosmos-RL, with these departures: the loss is one mean over all trained tokens of the
step, so neither packing nor the number of ranks changes it; the data is shuffled anew each epoch; a checkpoint resumes
on any number of ranks; and there is no tensor, context, pipeline or expert parallelism.
"""

import importlib.util
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from tasks.bookings import generate_conversations
from utils import job, uploads
from utils.chat import Chat, load_chat
from utils.checkpoint import training_tensors
from utils.config import parse_args
from utils.console import say
from utils.errors import require
from utils.export import export
from utils.flags import DataFlags, Decay, ModelFlags, ScheduleFlags, Share
from utils.forward_check import prove_forward
from utils.health import check_gradient
from utils.lifetime import run_program
from utils.logprobs import TokenLogprobs
from utils.masking import agree_on_thinking
from utils.models import (
    add_lora,
    cast_weights,
    freeze_matching,
    load_pretrained,
    new_model,
    trainable_parameters,
    transformer_blocks,
    use_fp8,
)
from utils.packing import Row, pack
from utils.resolve import resolve_flags
from utils.run import Run
from utils.schedule import follow_schedule
from utils.seeds import derive_seed, seed_everything
from utils.splits import eval_subset, held_out_rows, unseen_examples
from utils.timing import gpu_name, profiler, throughput
from utils.token_cache import load_examples, marked, tokenised, with_replies


@dataclass
class Args(ScheduleFlags, ModelFlags, DataFlags):
    """Supervised fine-tuning. With no flags, a small model learns built-in conversations."""

    conversation_column: str | None = None  # column with the messages or the text (default: found by its name)
    system_prompt: str | None = None  # system message for conversations that have none
    keep_special_tokens: bool = False  # read special tokens in the data as tokens, not text; for trusted data
    eval_share: Share = 0.1  # share of the rows to hold out, where there is no evaluation set

    batch_size: PositiveInt = 8  # sequences in a step, over all ranks
    learning_rate: NonNegativeFloat = 5e-5  # AdamW's peak rate; about 1e-5 suits models of billions
    adam_betas: tuple[float, float] = (0.9, 0.999)  # AdamW's decay rates
    adam_epsilon: PositiveFloat = 1e-8  # added to AdamW's denominator
    weight_decay: NonNegativeFloat = 0.01  # AdamW's weight decay
    max_grad_norm: NonNegativeFloat = 1.0  # the gradient's norm is clipped to this; 0 only measures it

    model_revision: str | None = None  # branch, tag or commit of the model on the Hub
    model_config: str | None = None  # a config.json to build a new, random model from; --model gives the tokenizer
    lora_dropout: Share = 0.0  # dropout on the adapters' inputs
    freeze: tuple[str, ...] = ()  # modules or parameters not to train, such as model.embed_tokens or '*.mlp'
    replicate_size: PositiveInt = 1  # copies of the sharded model; above 1 is HSDP
    shard_size: PositiveInt | None = None  # ranks that one copy is sharded over (default: all that are left)
    reshard: Literal["default", "always", "never"] = "default"  # free gathered blocks (default: all but the last)
    compile: bool = False  # run each block through torch.compile
    fp8: Literal["off", "rowwise", "tensorwise"] = "off"  # torchao's fp8 linear layers, emulated on a CPU
    deterministic: bool = False  # use only kernels that repeat bit for bit; slower on GPUs

    async_save: bool = True  # write checkpoints in the background, from a copy in host memory
    upload_url: str | None = None  # copy each checkpoint to this fsspec URL, such as s3://bucket/run
    hub_repo: str | None = None  # push the final model to this Hub repository, which is created private
    profile_steps: tuple[int, int] | None = None  # first and last step of a torch profiler trace

    # The other flags are in utils/flags.py. These have defaults of their own here.

    output_dir: str = "runs/sft_fsdp"
    warmup_steps: NonNegativeInt = 2
    decay: Decay = "cosine"


def resolve_args(args: Args) -> None:
    """Fill in each `auto` and refuse flags that cannot work together."""
    resolve_flags(args, default_steps=20)
    shard_size = args.shard_size or job.WORLD_SIZE // args.replicate_size
    layout = f"--replicate-size times --shard-size must equal the number of ranks, {job.WORLD_SIZE}"
    require(args.inspect or args.replicate_size * shard_size == job.WORLD_SIZE, layout)
    require(all(0 <= beta < 1 for beta in args.adam_betas), "--adam-betas must be at least 0 and below 1")
    require(not (args.model_config and args.lora_rank), "--lora-rank needs pretrained weights, not --model-config")
    if args.fp8 != "off":
        require(importlib.util.find_spec("torchao"), "--fp8 needs torchao: pip install torchao")
        require(not args.lora_rank, "--fp8 and --lora-rank cannot be combined")
    if args.upload_url:
        uploads.check_url(args.upload_url)


# ---- Data and labels ----


def label_mask(length: int, replies: list[range]) -> np.ndarray:
    """Which tokens of a sequence have a loss: those of each reply, up to and with its end-of-turn token.

    System, user and tool messages have none, nor has the header that opens a reply. Plain text counts as one reply.
    """
    mask = np.zeros(length, dtype=bool)
    for reply in replies:
        mask[reply.start : reply.stop] = True
    mask[0] = False  # nothing predicts the first token
    return mask


def as_rows(examples: Any, indices: Iterable[int]) -> list[Row]:
    rows = []
    for tokens, replies in with_replies(examples, indices):
        trained_positions = np.flatnonzero(label_mask(len(tokens), replies))
        rows.append(Row(tokens, trained_positions.tolist(), values={}))
    return rows


def load_data(args: Args, chat: Chat) -> tuple[Any, np.ndarray, list[Row], str]:
    """The tokenised training set, the examples of it to train on, the evaluation rows, and the data's digest."""
    options = (args.max_model_len, args.conversation_column, args.system_prompt)
    if args.dataset:
        source = (args.dataset, args.dataset_split, args.dataset_subset, args.dataset_revision)
        examples, digest = load_examples(chat, *source, *options)
    else:
        rows = [(f"row {number}", row) for number, row in enumerate(generate_conversations(1000), 1)]
        digest = str(derive_seed(rows))
        examples = tokenised(chat, rows, "built-in conversations", digest, *options)

    if args.eval_dataset:
        eval_examples, _ = load_examples(chat, args.eval_dataset, args.eval_split, eval_subset(args), None, *options)
        held_out = held_out_rows(eval_examples, 1.0, args.eval_size)
    else:
        eval_examples = examples
        held_out = held_out_rows(examples, args.eval_share, args.eval_size)
    train_indices = unseen_examples(examples, eval_examples, held_out)
    require(len(train_indices), "no row is left to train on once some are held out: add rows, or set --eval-share 0")
    if args.total_steps == 0:
        require(len(held_out), "--total-steps 0 only evaluates, and --eval-share 0 holds nothing out")
    say(f"Training on {len(train_indices)} sequences")
    return examples, train_indices, as_rows(eval_examples, held_out), digest


# ---- The policy ----


def load_model(args: Args, chat: Chat) -> Any:
    seed_everything(args.seed)  # every rank must shard the same new weights
    if args.model_config:
        return new_model(args.model_config, len(chat.tokenizer), args.attention)
    return load_pretrained(args, args.model_revision)


def choose_trained_weights(args: Args, model: Any) -> Any:
    adapted = add_lora(args, model, args.lora_dropout) if args.lora_rank else model
    for pattern in args.freeze:
        freeze_matching(model, pattern)  # `model` holds the adapters too, under shorter names
    require(trainable_parameters(model), "--freeze leaves nothing to train")
    return adapted


def load_policy(args: Args, chat: Chat) -> TokenLogprobs:
    """The model, sharded over the ranks by FSDP. Calling it gives the log-probs of the tokens that have a loss."""
    model = load_model(args, chat)
    blocks = transformer_blocks(model)
    if args.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    policy = TokenLogprobs(choose_trained_weights(args, model), args.logit_chunk_tokens).train()
    if args.fp8 != "off":
        use_fp8(blocks, args.fp8)  # the head stays in the compute dtype
    if args.compile:
        for block in blocks:
            block.forward = torch.compile(block.forward, dynamic=True)  # type: ignore[method-assign]
    if args.reshard == "never":
        kept_gathered = blocks
    elif args.reshard == "default":
        kept_gathered = blocks[-1:]  # the backward pass needs it first
    else:
        kept_gathered = []
    compute_dtype = getattr(torch, args.dtype)
    frozen_dtype = compute_dtype if args.lora_rank else torch.float32  # without LoRA, frozen weights are exported too
    for module in [*blocks, policy]:  # the model reaches the GPU one block at a time
        fully_shard(
            cast_weights(module, frozen_dtype),  # trained weights are fp32
            mesh=job.device_mesh(args.replicate_size),
            mp_policy=MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32),
            offload_policy=CPUOffloadPolicy(pin_memory=job.ON_GPU) if args.cpu_offload else OffloadPolicy(),
            reshard_after_forward=module not in kept_gathered,
        )
    prove_forward(policy, exact=args.dtype == "float32" and args.fp8 == "off")
    return policy


def make_optimizer(args: Args, policy: TokenLogprobs) -> torch.optim.AdamW:
    settings = (args.learning_rate, args.adam_betas, args.adam_epsilon, args.weight_decay)
    return torch.optim.AdamW(trainable_parameters(policy), *settings, fused=True)


# ---- Loss ----


def backward(args: Args, policy: Any, rows: list[Row]) -> dict[str, float]:
    """Accumulate the gradient of the mean cross-entropy over all trained tokens of the step."""
    sums: dict[str, float] = defaultdict(float)
    trained_tokens = sum(len(row.trained) for row in rows)  # every rank holds all rows, so this spans the ranks
    # All ranks hold all rows; each packs its own share. A micro-batch is a tree in which each prefix stands once.
    micro_batches = pack(rows, args.microbatch_tokens, policy.tree_limit, args.share_prefixes)
    for number, (tree, _) in enumerate(micro_batches, start=1):
        if args.replicate_size > 1:
            policy.set_requires_all_reduce(number == len(micro_batches))  # replicas exchange gradients once a step
        logprobs, _ = policy(tree)  # [trained tokens]
        loss = -logprobs.sum() / trained_tokens
        (loss * job.WORLD_SIZE).backward()  # FSDP averages over ranks, and the denominator already spans them

        sums["loss"] += loss.item()
        sums["tokens/forward"] += len(tree.tokens)
        sums["tokens/attended"] += int(tree.depth.sum()) + len(tree.tokens)  # query-key pairs
    return job.sum_over_ranks(sums) | {"tokens/trained": trained_tokens}


def optimizer_step(args: Args, policy: TokenLogprobs, optimizer: torch.optim.Optimizer) -> float:
    """Returns the gradient's norm before the clip. It spans all ranks, so they skip a bad update together."""
    grad_norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf).item()
    if math.isfinite(grad_norm):
        optimizer.step()
    optimizer.zero_grad()
    return grad_norm


@torch.no_grad()
def evaluate(args: Args, policy: TokenLogprobs, rows: list[Row]) -> dict[str, float]:
    policy.eval()
    losses = []
    for tree, _ in pack(rows, args.microbatch_tokens, policy.tree_limit, args.share_prefixes):
        logprobs, _ = policy(tree)
        losses.append(-logprobs.sum().item())
    for module in policy.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # no backward pass follows that would free the blocks kept gathered
    policy.train()
    return {"eval/loss": sum(job.gather(losses)) / sum(len(row.trained) for row in rows), "eval/n": len(rows)}


# ---- The loop ----


def main(args: Args) -> None:
    resolve_args(args)
    chat = load_chat(args)
    examples, train_indices, eval_rows, digest = load_data(args, chat)
    agree_on_thinking(chat, as_rows(examples, train_indices[:200]))
    if args.inspect:
        say("\nTrained tokens stand between « and ».")
        for row in as_rows(examples, range(min(3, len(examples)))):
            say("\n" + marked(chat, row))
        return

    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    fingerprints = {"the data's fingerprint": derive_seed(digest, train_indices.tobytes())}
    state: dict[str, Any] = {"strikes": 0, "best_step": None, "best_loss": None}
    run = Run(args, fingerprints, len(train_indices), args.batch_size, fixed=["model_revision", "freeze"], state=state)
    run.state["chat_template_kwargs"] = chat.template_kwargs  # for `cleanrft export`
    run.checkpoints.background = args.async_save
    run.checkpoints.upload_url = args.upload_url
    policy = load_policy(args, chat)
    optimizer = make_optimizer(args, policy)
    if run.resumed:
        run.restore(training_tensors(policy.model, optimizer))
    else:
        if run.evaluates and eval_rows:
            run.record(evaluate(args, policy, eval_rows))
        run.log()

    while run.next_step():
        rows = as_rows(examples, run.take(train_indices).values())
        run.record(follow_schedule(args, optimizer, run.step, run.planned_steps))
        with profiler(args, run.folder, run.step), run.timed("time/train"):
            run.record(backward(args, policy, rows))
            grad_norm = optimizer_step(args, policy, optimizer)
        run.stop_clock()
        run.record({"grad_norm": grad_norm, "updates/skipped": int(not math.isfinite(grad_norm))})
        run.record({"epoch": run.cursor / len(train_indices)})
        run.record(throughput(policy.model, run.metrics, gpu_name()))
        run.samples.append({"split": "train", "text": marked(chat, rows[0])})

        is_best = False
        if run.evaluates and eval_rows:
            run.record(evaluate(args, policy, eval_rows))
            best_loss = math.inf if run.state["best_loss"] is None else run.state["best_loss"]
            is_best = run.metrics["eval/loss"] < best_loss  # never for a NaN
        if is_best:
            run.state |= {"best_step": run.step, "best_loss": run.metrics["eval/loss"]}
        run.log()
        run.state["strikes"] = check_gradient(args, run.metrics, run.state["strikes"])  # bad steps in a row
        if run.saves or (is_best and args.save_interval):
            run.save(training_tensors(policy.model, optimizer), best=run.state["best_step"])

    run.finish()
    if run.step > 0:
        export(policy.model, chat, run.folder / "final")  # the last step; checkpoints/best links to the best
        if args.hub_repo and job.RANK == 0:
            uploads.to_hub(run.folder / "final", args.hub_repo)


if __name__ == "__main__":
    run_program(lambda: main(parse_args(Args)))

"""An estimate of the bytes on each GPU, from the flags and a weightless model. `cleanrft plan` prints it.

`benchmarks/memory_estimate.py` holds the trainer's part to traced peaks: never under them, and within a third.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from runtime.model.hardware import GB, MAX_ENGINE_SHARE, Card, head_size, widest_layer
from runtime.model.models import transformer_blocks
from utils.errors import require
from utils.flags import ModelFlags, RLFlags, TrainFlags
from utils.job import say

Parts = dict[str, float]  # bytes, by what they hold
CONTEXT_BYTES = 1.5 * GB  # CUDA's and NCCL's own, outside torch's allocator
ENGINE_WORK_BYTES = 2 * GB  # vLLM's activations, logits and CUDA graphs
MARGIN = 1.08  # on all that a micro-batch allocates, for the tensors that no term counts
CERTAIN_SHARE = 0.75  # of an estimate that is at most a third too high


class Workload(NamedTuple):
    """What a script trains, as far as the shared flags do not say. The models may be weightless."""

    model: Any
    shards: int
    trained_models: int = 1  # they take turns, so one has gradients
    reference: bool = False  # a frozen copy of the model; with LoRA it shares all weights
    teacher: Any = None  # another frozen model
    snapshot: bool = False  # a reference that is a copy of the fp32 weights, and that checkpoints hold
    distributions: bool = False  # the loss takes whole distributions, as an entropy or an exact KL does
    ranks_per_pass: int = 1  # under sequence parallelism
    keeps_blocks: bool = False  # gathered from the forward pass to the backward pass
    sampler: RLFlags | None = None  # the flags of a run that samples


class Need(NamedTuple):
    user: str
    parts: Parts
    room: float

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def __str__(self) -> str:
        return f"{self.user} needs about {self.total / GB:.1f} GiB on each GPU, of {self.room / GB:.1f} available"


def itemsize(dtype: str) -> int:
    return getattr(torch, dtype).itemsize


def count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def padding(module: Any, shards: int) -> float:
    """FSDP pads the first dimension to the shards, so 8 fused experts take the room of 16 on 16 ranks."""
    padded = sum(math.ceil(len(one) / shards) * shards * one.shape[1:].numel() for one in module.parameters())
    return padded / count(module)


def largest_block(model: Any) -> Any:
    return max(transformer_blocks(model), key=count, default=model)  # some old models name none


def count_ends(model: Any) -> int:
    """The embedding and the head, which stay gathered throughout a micro-batch."""
    return count(model) - sum(map(count, transformer_blocks(model)))


def trained_count(args: ModelFlags, module: Any) -> int:
    """The parameters that train, of a model without adapters or of one of its blocks."""
    if not args.lora_rank:
        return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    widths = 0
    for name, parameter in module.named_parameters():
        layer = name.removesuffix(".weight").rpartition(".")[2]
        is_default = parameter.ndim > 1 and "embed" not in name and layer != "lm_head"
        is_adapted = layer in args.lora_targets if args.lora_targets else is_default
        if is_adapted:
            widths += parameter.shape[:-2].numel() * sum(parameter.shape[-2:])  # fused experts have three dimensions
    return args.lora_rank * widths


def state(args: ModelFlags, work: Workload) -> Parts:
    """What lasts from step to step, over all shards."""
    padded, compute = padding(work.model, work.shards), itemsize(args.dtype)
    size, trained = padded * count(work.model), padded * trained_count(args, work.model)
    if args.lora_rank:
        weights, reference = compute * size + 4 * trained, 4 * trained
    else:
        weights, reference = 4 * size, size * (4 if work.snapshot else compute)
    return {
        "weights": work.trained_models * weights,
        "optimizer state": work.trained_models * 8 * trained,  # AdamW's two moments
        "reference": reference if work.reference or work.snapshot else 0,
        "teacher": compute * padding(work.teacher, work.shards) * count(work.teacher) if work.teacher else 0,
    }


def resting(args: ModelFlags, work: Workload) -> Parts:
    return {} if args.cpu_offload else {name: size / work.shards for name, size in state(args, work).items()}


def block_activations(args: ModelFlags, model: Any, tokens: float) -> tuple[float, float]:
    """What one block keeps for its backward pass, and what that pass needs besides."""
    config, compute = widest_layer(model.config), itemsize(args.dtype)
    block = largest_block(model)
    names = [name for name, _ in block.named_modules()]
    heads = getattr(config, "num_attention_heads", 1)
    hidden, queries, keys = config.hidden_size, heads * head_size(config), kv_width(config)
    mlp = int(np.max(getattr(config, "intermediate_size", None) or 4 * hidden))  # Gemma 3n lists it by layer
    routed = 0  # each token is copied for each of its experts
    if experts := getattr(config, "num_experts_per_tok", None):
        mlp = experts * getattr(config, "moe_intermediate_size", mlp)
        routed = experts * hidden
    normed = sum(hidden for name in names if name.endswith("layernorm")) or 2 * hidden
    if any(name.endswith("q_norm") for name in names):
        normed += queries + keys
    if args.attention != "flex_attention" or heads.bit_count() > 1:  # transformers repeats the keys for each head
        keys = queries

    kept = compute * (2 * hidden + 3 * queries + 2 * keys + 4 * mlp + 2 * routed)
    kept += normed * (4 if args.lora_rank else 8)  # a norm keeps its input in fp32, and for its weight its output
    besides = compute * 2 * (mlp + hidden + routed)
    if args.attention == "sdpa":  # each run of queries has its own mask, and its own copy of the keys and values
        kept += compute * (4 * keys + args.max_model_len)
    elif args.attention == "eager":  # [heads, tokens, tokens]
        kept += heads * tokens * (4 + 2 * compute)
        besides += heads * tokens * 8
    merged = 0  # PEFT adds an adapter to a copy of fused experts
    if args.lora_rank and not args.lora_targets:
        merged = compute * sum(parameter.numel() for parameter in block.parameters() if parameter.ndim == 3)
    return tokens * kept + merged, tokens * besides + merged


def kv_width(config: Any) -> int:
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 0)
    return heads * head_size(config)


def logits_bytes(args: ModelFlags, work: Workload) -> float:
    """Of one token. The backward pass holds several tensors of [vocabulary] in fp32 at once."""
    config = work.model.config.get_text_config()
    copies = 3
    if work.distributions:
        copies = 7 if work.teacher else 5
    if getattr(config, "final_logit_softcapping", None):
        copies += 1
    return copies * 4 * config.vocab_size


def micro_batch_tokens(args: ModelFlags, work: Workload) -> int:
    """A sequence above the budget gets a micro-batch of its own."""
    return max(args.microbatch_tokens, args.max_model_len // work.ranks_per_pass)


def micro_batch(args: ModelFlags, work: Workload) -> Parts:
    """At the highest of a few moments of the largest micro-batch, if all its tokens have a loss."""
    model, compute = work.model, itemsize(args.dtype)
    config, blocks = model.config.get_text_config(), transformer_blocks(model)
    tokens = micro_batch_tokens(args, work)
    states = compute * tokens * config.hidden_size
    kept, besides = block_activations(args, model, tokens)
    stored = config.num_hidden_layers * (states if args.gradient_checkpointing else kept) + 4 * states
    in_block = besides + (kept if args.gradient_checkpointing else 0)
    logits = min(args.logit_chunk_tokens, tokens) * logits_bytes(args, work)

    # FSDP gathers the next block ahead, and each gather goes through a buffer of its own size.
    block = largest_block(model)
    padded = padding(block, work.shards)
    gathered_blocks = padded * count(block) * (len(blocks) if work.keeps_blocks else 2)
    ends = 0 if args.keeps_gathered else compute * count_ends(model)
    gathered = 0 if args.keeps_gathered else ends + compute * gathered_blocks
    trained_block = padded * trained_count(args, block)
    trained_ends = trained_count(args, model) - sum(trained_count(args, one) for one in blocks)
    head_gradient = compute * min(trained_ends, config.vocab_size * config.hidden_size)
    reduced = 4 + max(compute, 4 / work.shards)  # a gradient and its copy in fp32, or that copy and its shard

    moments = [  # each has activations, logits and FSDP's buffers
        (stored, logits / 3, gathered + ends),  # the backward pass gathers the head,
        (stored + 3 * states, logits, gathered + 2 * head_gradient),  # goes through it,
        (stored + in_block, 0, gathered + head_gradient + reduced * trained_block),  # through the blocks,
        (states, 0, gathered + 3 * head_gradient + 4 * trained_block),  # and through a tied embedding,
        (0, 0, reduced * trained_ends + 4 * trained_block),  # whose gradient is reduced last
    ]
    teachers_ends = compute * count_ends(work.teacher) if work.teacher else 0
    if work.teacher:  # its forward pass, which may be the wider one
        teachers_blocks = 3 * compute * count(largest_block(work.teacher))
        in_teacher = 1.5 * block_activations(args, work.teacher, tokens)[1]
        moments.append((stored + in_teacher, 0, max(teachers_blocks, teachers_ends)))
    activations, logits, buffers = max(moments, key=sum)
    parts = {"activations": activations, "logits": logits, "FSDP's buffers": buffers + teachers_ends}
    return {name: MARGIN * size for name, size in parts.items()}


def trainer(args: ModelFlags, work: Workload) -> Parts:
    """The peak of what torch allocates in an update."""
    padded = padding(work.model, work.shards)
    gradients = 4 * padded * trained_count(args, work.model)
    update: Parts = {"gradients": 0 if args.cpu_offload else gradients / work.shards}
    if args.keeps_gathered:  # FSDP gathers into a copy, on one rank too
        update = {"gradients": gradients, "gathered weights": itemsize(args.dtype) * padded * count(work.model)}
    return resting(args, work) | update | micro_batch(args, work)


def engine(args: RLFlags, model: Any) -> Parts:
    """The least that samples: further room holds more sequences at once."""
    config, size = widest_layer(model.config), itemsize(args.engine_dtype) / args.tensor_parallel_size
    cache = 2 * config.num_hidden_layers * kv_width(config) * args.max_model_len
    return {"weights": size * count(model), "KV cache of one sequence": size * cache, "working room": ENGINE_WORK_BYTES}


def engine_share(args: RLFlags, work: Workload, card: Card) -> float:
    """A colocated vLLM sleeps while the trainer works, so it can have all that the trainer leaves at rest."""
    if args.engine_memory_share or args.rollout == "server":
        return args.engine_memory_share or MAX_ENGINE_SHARE
    largest = max(parameter.numel() for parameter in work.model.parameters())
    in_sync = 3 * itemsize(args.engine_dtype) * largest  # gathered, merged or renamed, and in vLLM's loader
    left = card.memory - sum(resting(args, work).values()) - in_sync - CONTEXT_BYTES
    return min(max(int(100 * left / card.memory), 1) / 100, MAX_ENGINE_SHARE)


def needs(args: TrainFlags, work: Workload, card: Card) -> list[Need]:
    parts = trainer(args, work) | {"CUDA's own": CONTEXT_BYTES}
    if work.sampler is None or work.sampler.server_url:
        return [Need("the trainer", parts, card.memory)]
    sampler = engine(work.sampler, work.model)
    if work.sampler.rollout == "transformers":  # it never sleeps, and its working room is the trainer's
        return [Need("the trainer", parts | {"sampler": sum(sampler.values()) - ENGINE_WORK_BYTES}, card.memory)]
    room = engine_share(work.sampler, work, card) * card.memory
    return [Need("the trainer", parts, card.memory), Need("vLLM", sampler, room)]


def check(args: TrainFlags, work: Workload, card: Card) -> None:
    """Refuse what cannot fit, and warn of what may not. A run that resumes may have shown that it does."""
    advice = "`cleanrft plan` with the same flags shows the parts, and names flags that fit"
    for need in needs(args, work, card):
        problem = f"on the {card.name}, {need}: {advice}"
        require(args.resume or CERTAIN_SHARE * need.total <= need.room, problem)
        if need.total > need.room:
            say(f"warning: {problem}")

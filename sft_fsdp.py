"""Supervised fine-tuning with FSDP2: next-token cross-entropy on what the assistant wrote.

    loss = mean of -log p(token | all before it), over the tokens that have a label      label_mask, backward

    accelerate launch sft_fsdp.py
    accelerate launch sft_fsdp.py --config configs/sft_fsdp/standard.yaml --dataset my_chats.jsonl

It follows the SFT trainer of Cosmos-RL, with these departures: the loss is one mean over all trained tokens of the
step, so neither packing nor the number of ranks changes it; the data is shuffled anew each epoch; a checkpoint resumes
on any number of ranks; and there is no tensor, context, pipeline or expert parallelism.
"""

import contextlib
import fnmatch
import functools
import importlib.util
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import fsspec
import huggingface_hub
import numpy as np
import pyarrow.compute
import torch
import torch.distributed as dist
import transformers
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers.initialization import no_init_weights

from runtime.chat import masking, token_cache
from runtime.chat.exported import as_trained
from runtime.chat.template import Chat, load_chat
from runtime.chat.tool_formats import TEXT_INSTRUCTION, choose_format
from runtime.model import export, footprint, forward_check, hardware, models, packing
from runtime.model.logprobs import TokenLogprobs
from tasks.bookings import generate_conversations
from utils import flags, health, job, lifetime, lineage
from utils.config import parse_args, read_preset
from utils.data import numbered
from utils.episodes import Row
from utils.errors import RunError, require
from utils.flags import Beta, Decay, Share
from utils.holdout import draw_held_out
from utils.job import say
from utils.migration import given_limit
from utils.run import Run, follow_schedule
from utils.seeds import derive_seed, seed_everything, shuffled_index


@dataclass
class Args(flags.DataFlags, flags.TrainFlags):
    """Supervised fine-tuning. With no flags, a small model learns built-in conversations."""

    conversation_column: str | None = None  # column with the messages or the text (default: found by its name)
    system_prompt: str | None = None  # system message for conversations that have none
    keep_special_tokens: bool = False  # read special tokens in the data as tokens, not text; for trusted data

    batch_size: PositiveInt = 8  # sequences in a step, over all ranks
    learning_rate: NonNegativeFloat | None = None  # peak learning rate (default: 1e-5, or 1e-4 with LoRA)
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)  # AdamW's beta1 and beta2
    adam_epsilon: PositiveFloat = 1e-8  # added to AdamW's denominator
    weight_decay: NonNegativeFloat = 0.01  # AdamW's weight decay
    max_grad_norm: NonNegativeFloat = 1.0  # the gradient's norm is clipped to this; 0 only measures it

    model_revision: str | None = None  # branch, tag or commit of the model on the Hub
    model_config: str | None = None  # a config.json to build a new, random model from; --model gives the tokenizer
    lora_dropout: Share = 0.0  # dropout on the adapters' inputs
    lora_mergeable: bool = True  # refuse adapters that cannot be merged: on the embedding, or a head tied to it
    freeze: tuple[str, ...] = ()  # modules or parameters not to train, such as model.embed_tokens or '*.mlp'
    replicate_size: PositiveInt = 1  # copies of the sharded model; above 1 is HSDP
    shard_size: PositiveInt | None = None  # ranks that one copy is sharded over (default: all that are left)
    reshard: Literal["default", "always", "never"] = "default"  # free gathered blocks (default: all but the last)
    fp8: Literal["off", "rowwise", "tensorwise"] = "off"  # torchao's fp8 linear layers, emulated on a CPU
    deterministic: bool = False  # use only kernels that repeat bit for bit; slower on GPUs

    upload_url: str | None = None  # copy each checkpoint to this fsspec URL, such as s3://bucket/run
    hub_repo: str | None = None  # push the final model to this Hub repository, which is created private
    hub_public: bool = False  # push also if that repository exists and is public
    profile_steps: tuple[int, int] | None = None  # first and last step of a torch profiler trace

    # The other flags are in utils/flags.py. These have defaults of their own here.

    demo = "configs/sft_fsdp/demo.yaml"  # taken by a run that is given no task, data or preset
    output_dir: str = "runs/sft_fsdp"
    warmup_steps: NonNegativeInt = 2
    decay: Decay = "cosine"


def resolve_args(args: Args) -> None:
    """Fill in each `auto` and refuse flags that cannot work together."""
    if args.learning_rate is None:
        args.learning_rate = 1e-4 if args.lora_rank else 1e-5
    shard_size = args.shard_size or job.WORLD_SIZE // args.replicate_size
    layout = f"--replicate-size times --shard-size must equal the number of ranks, {job.WORLD_SIZE}"
    require(args.inspect or args.replicate_size * shard_size == job.WORLD_SIZE, layout)
    card = hardware.find_card()
    config = None if args.model_config else hardware.model_config(args.model, args.model_revision)
    hardware.resolve_model(args, config, card)
    if card and config and not args.inspect:
        model = hardware.weightless_model(config)
        if not args.lora_rank:
            choose_trained_weights(args, model)  # what --freeze names needs no gradient and no optimizer state
        footprint.check(args, footprint.Workload(model, shard_size, keeps_blocks=args.reshard == "never"), card)
    require(not (args.model_config and args.lora_rank), "--lora-rank needs pretrained weights, not --model-config")
    if args.fp8 != "off":
        require(importlib.util.find_spec("torchao"), "--fp8 needs torchao: pip install torchao")
        require(not args.lora_rank, "--fp8 and --lora-rank cannot be combined")
    will_upload = job.RANK == 0 and not args.inspect
    if args.upload_url and will_upload:
        check_upload_url(args.upload_url)
    if args.hub_repo and will_upload:
        check_hub_repo(args)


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
    for tokens, replies in token_cache.with_replies(examples, indices):
        trained_positions = np.flatnonzero(label_mask(len(tokens), replies))
        rows.append(Row(tokens, trained_positions.tolist(), values={}))
    return rows


def own_rows(examples: Any, lengths: np.ndarray, train_indices: np.ndarray, positions: range, seed: int) -> list[Row]:
    """This rank's share of the batch at those positions of the shuffled data. `lengths` is [examples]."""
    batch = [train_indices[shuffled_index(position, len(train_indices), seed)] for position in positions]
    loads = np.zeros(job.WORLD_SIZE, dtype=int)  # tokens of each rank
    own_places = []
    for place in np.argsort(-lengths[batch], kind="stable"):  # the longest first, to the rank that has the least
        rank = loads.argmin()
        loads[rank] += lengths[batch[place]]
        if rank == job.RANK:
            own_places.append(place)
    return as_rows(examples, [batch[place] for place in sorted(own_places)])


def prompting(chat: Chat, rows: list[Row]) -> dict[str, Any]:
    """What a sample of the rows shows of how the export must prompt."""
    if not chat.tokenizer.chat_template:
        return {}
    texts = [chat.decode(row.tokens) for row in rows]
    end_of_turn = chat.end_of_reply()
    has_tools = any("<tools>\n" in text or "<tool_response>\n" in text for text in texts)
    was_played = any(TEXT_INSTRUCTION in text for text in texts)  # an RL run has written these tools
    instruction = TEXT_INSTRUCTION if was_played else ""
    return {
        "tool_instruction": instruction if has_tools and not choose_format(chat).native else None,
        "joins_results": was_played,
        "chats": any(end_of_turn in text for text in texts),
    }


def by_row(examples: Any, column: str) -> np.ndarray:
    """One value for each source row. A row may give several examples, which stay on one side of the split."""
    _, first_examples = np.unique(examples.data["row"].to_numpy(), return_index=True)
    return examples.data[column].to_numpy()[first_examples]


def untrained_rows(args: Args, examples: Any, rows: list[int]) -> list[int]:
    """Those that no earlier stage has trained the model on."""
    if args.model_config:  # its weights are new
        return rows
    problems = by_row(examples, "problem")
    rows_known_by = zip(problems, by_row(examples, "digests"), strict=True)
    known = lineage.trained_problems(lineage.read_digests(args.model), rows_known_by)
    return [row for row in rows if problems[row] not in known]


def split(args: Args, examples: Any, eval_examples: Any) -> tuple[np.ndarray, np.ndarray]:
    """Indices of the examples to train on, and of the `eval_examples` to evaluate. No seed changes them."""
    key = "problem" if args.split_rule == "problems" else "key"  # the column on which repeats agree
    keys = examples.data[key].to_numpy()  # [examples]
    eval_keys = by_row(eval_examples, key)  # [source rows], which `held_out` and `evaluated` index
    if args.eval_dataset:
        held_out = np.random.default_rng(0).permutation(len(eval_keys)).tolist()[: given_limit(args) or None]
        evaluated = held_out[: args.eval_size or None]
        if known := len(evaluated) - len(untrained_rows(args, eval_examples, evaluated)):
            say(f"warning: --model has been trained on {known} of the {len(evaluated)} rows to evaluate")
    else:
        positions = by_row(examples, "position").tolist()
        held_out = draw_held_out(args, eval_keys.tolist(), positions, size=examples[0]["source_size"])
        untrained = untrained_rows(args, examples, held_out)
        evaluated = untrained[: args.eval_size or None]
        if known := len(held_out) - len(untrained):
            say(
                f"warning: --model has been trained on {known} of the {len(held_out)} held-out rows, which are left out"
            )
    say(f"Evaluating on {len(evaluated)} of {len(held_out)} rows (--eval-size)")

    eval_indices = np.flatnonzero(np.isin(eval_examples.data["row"].to_numpy(), evaluated))
    if args.eval_dataset and np.isin(keys, eval_keys).all():
        say("warning: all training rows are also in the evaluation set, so nothing is held out")
        return np.arange(len(examples)), eval_indices
    is_held_out = np.isin(keys, eval_keys[held_out])
    drawn_rows = [] if args.eval_dataset else held_out
    if repeats := np.sum(is_held_out & ~np.isin(examples.data["row"].to_numpy(), drawn_rows)):
        say(f"{repeats} sequences repeat held-out ones, and were removed from training")
    return np.flatnonzero(~is_held_out), eval_indices


def load_data(args: Args, chat: Chat) -> tuple[Any, np.ndarray, list[Row], str]:
    """The tokenised training set, the examples of it to train on, the evaluation rows, and the data's digest."""
    options = (args.max_model_len, args.conversation_column, args.system_prompt)
    if args.dataset:
        examples, digest = token_cache.load_examples(chat, args.training_source(args.dataset), *options)
    else:
        rows = list(numbered(generate_conversations(1000)))
        digest = str(derive_seed(rows))
        examples = token_cache.tokenised(chat, rows, "built-in conversations", digest, *options)

    eval_examples = examples
    if args.eval_dataset:
        eval_examples, _ = token_cache.load_examples(chat, args.evaluation_source(args.eval_dataset), *options)
    train_indices, eval_indices = split(args, examples, eval_examples)
    require(len(train_indices), "no row is left to train on once some are held out: add rows, or set --eval-share 0")
    say(f"Training on {len(train_indices)} sequences")
    return examples, train_indices, as_rows(eval_examples, eval_indices), digest


# ---- The policy ----


def new_model(config_file: str, tokenizer_size: int, attention: str) -> Any:
    """With random weights."""
    settings = {"vocab_size": tokenizer_size} | read_preset(config_file)
    require("model_type" in settings, f"{config_file} names no model_type")
    require(settings["vocab_size"] >= tokenizer_size, f"{config_file}: vocab_size is below the tokenizer's")
    try:
        config = transformers.AutoConfig.for_model(**settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation=attention)
    except (OSError, ValueError) as error:
        raise RunError(f"{config_file} did not load: {error}") from error


def load_model(args: Args, chat: Chat) -> Any:
    seed_everything(args.seed)  # every rank must shard the same new weights
    if not args.model_config:
        return models.load_pretrained(args, args.model_revision)
    # Only rank 0 fills its memory with the whole model. The others get each block when they are about to shard it.
    with no_init_weights() if job.RANK > 0 else contextlib.nullcontext():
        model = new_model(args.model_config, len(chat.tokenizer), args.attention)
    model.tie_weights()
    for buffer in model.buffers():
        dist.broadcast(buffer, src=0)
    for parameter in model.parameters():
        models.before_cast(parameter, functools.partial(dist.broadcast, parameter.data, src=0))
    return model


def freeze_matching(model: Any, pattern: str) -> None:
    """The pattern is a shell's, for the name of a parameter or of a module."""
    matches = [
        parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern + ".*")
    ]
    require(matches, f"--freeze {pattern} matches no parameter; names look like {list(model.state_dict())[1]}")
    for parameter in matches:
        parameter.requires_grad_(False)


def use_fp8(blocks: list[torch.nn.Module], recipe: str) -> None:
    from torchao import float8

    def fits_the_kernels(layer: Any, name: str) -> bool:
        return layer.in_features % 16 == 0 and layer.out_features % 16 == 0

    config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=not job.ON_GPU, pad_inner_dim=True)
    for block in blocks:
        float8.convert_to_float8_training(block, config=config, module_filter_fn=fits_the_kernels)
    converted = sum(type(layer).__name__ == "Float8Linear" for block in blocks for layer in block.modules())
    say(f"fp8: {converted} layers" if job.ON_GPU else f"fp8: {converted} layers, emulated")


def choose_trained_weights(args: Args, model: Any) -> Any:
    adapted = model
    if args.lora_rank:
        adapted = models.add_lora(args, model, args.seed, args.lora_dropout, args.model_revision, args.lora_mergeable)
    for pattern in args.freeze:
        freeze_matching(model, pattern)  # `model` holds the adapters too, under shorter names
    require(models.trainable_parameters(model), "--freeze leaves nothing to train")
    return adapted


def load_policy(args: Args, chat: Chat) -> TokenLogprobs:
    """The model, sharded over the ranks by FSDP. Calling it gives the log-probs of the tokens that have a loss."""
    model = load_model(args, chat)
    blocks = models.transformer_blocks(model)
    if args.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    policy = TokenLogprobs(choose_trained_weights(args, model), args.logit_chunk_tokens).train()
    if args.fp8 != "off":
        use_fp8(blocks, args.fp8)  # the head stays in the compute dtype
    if args.compile:
        policy.compile_with_head(blocks)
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
            models.cast_weights(module, frozen_dtype),  # trained weights are fp32
            mesh=job.device_mesh(args.replicate_size),
            mp_policy=MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32),
            offload_policy=CPUOffloadPolicy(pin_memory=job.ON_GPU) if args.cpu_offload else OffloadPolicy(),
            reshard_after_forward=module not in kept_gathered,
        )
    forward_check.prove_forward(policy, exact=args.dtype == "float32" and args.fp8 == "off")
    return policy


def make_optimizer(args: Args, policy: TokenLogprobs) -> torch.optim.Optimizer:
    assert args.learning_rate is not None
    return torch.optim.AdamW(
        models.trainable_parameters(policy),
        lr=args.learning_rate,
        betas=args.adam_betas,
        eps=args.adam_epsilon,
        weight_decay=args.weight_decay,
        fused=True,
    )


# ---- Loss ----


def backward(args: Args, policy: Any, rows: list[Row]) -> dict[str, float]:
    """Accumulate the gradient of the mean cross-entropy over all trained tokens of the step. `rows` are this rank's."""
    sums: dict[str, float] = defaultdict(float)
    # A micro-batch is a tree in which each prefix stands once. The rows are shared out already, so all are packed here.
    micro_batches = packing.pack(
        rows, args.microbatch_tokens, policy.tree_limit, args.share_prefixes, ranks_per_pass=job.WORLD_SIZE
    )
    counts = job.gather([(len(micro_batches), sum(len(row.trained) for row in rows))])  # by rank
    trained_tokens = sum(tokens for _, tokens in counts)
    while len(micro_batches) < max(passes for passes, _ in counts):  # each one is a collective
        micro_batches.append(packing.micro_batch([]))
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
    for tree, _ in packing.pack(rows, args.microbatch_tokens, policy.tree_limit, args.share_prefixes):
        logprobs, _ = policy(tree)
        losses.append(-logprobs.sum().item())
    models.reshard(policy)  # no backward pass follows that would free the blocks kept gathered
    policy.train()
    return {"eval/loss": sum(job.gather(losses)) / sum(len(row.trained) for row in rows), "eval/n": len(rows)}


# ---- Speed ----

PEAK_FLOPS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16, by a part of the GPU's name


def throughput(model: Any, metrics: dict[str, float], gpu: str) -> dict[str, float]:
    """Tokens a second, and on known GPUs the share of their peak that full tuning's FLOPs amount to."""
    speed = {"tokens/per_second": metrics["tokens/forward"] / metrics["time/step"]}
    peak = next((flops for name, flops in PEAK_FLOPS.items() if name in gpu), None)
    if peak is None:
        return speed
    config = model.config.get_text_config()
    matrices = sum(weight.numel() for weight in model.get_decoder().parameters() if weight.ndim == 2)
    body = matrices - model.get_input_embeddings().weight.numel()
    head = model.get_output_embeddings().weight.numel()
    attention_width = config.num_attention_heads * hardware.head_size(config)
    flops = 6 * (body * metrics["tokens/forward"] + head * metrics["tokens/trained"])
    flops += 24 * config.num_hidden_layers * attention_width * metrics["tokens/attended"]  # 12 x length^2 a sequence
    return speed | {"mfu": flops / metrics["time/step"] / (peak * job.WORLD_SIZE)}


def profiler(args: Args, folder: Path, step: int) -> contextlib.AbstractContextManager[Any]:
    """Traces the step if it is one of `--profile-steps`."""
    first, last = args.profile_steps or (0, 0)
    if not first <= step <= last:
        return contextlib.nullcontext()
    path = str(folder / f"trace_step_{step}_rank_{job.RANK}.json.gz")
    return torch.profiler.profile(record_shapes=True, on_trace_ready=lambda trace: trace.export_chrome_trace(path))


# ---- Uploads. The local files stay, so one that fails loses nothing, and only warns. ----


BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "abfs", "az", "oss")
# What an earlier export may have left in a repository, and a loader would then take in the place of the new one.
MODEL_FILES = ["model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*", "config.json"]
MODEL_FILES += ["adapter_config.json", "adapter_model.*", "chat_template.jinja", "additional_chat_templates/*"]


def check_upload_url(url: str) -> None:
    require("://" in url, f"--upload-url {url} needs a scheme, such as s3:// or file://")
    try:
        filesystem, root = fsspec.url_to_fs(url)
        bucket = root.strip("/").partition("/")[0]
        is_missing = fsspec.utils.get_protocol(url) in BUCKET_SCHEMES and not filesystem.exists(bucket)
    except Exception as error:  # each back end has errors of its own
        raise RunError(f"--upload-url {url}: {error}") from error
    require(not is_missing, f"--upload-url {url}: there is no bucket {bucket}, or you may not see it")


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links
        shutil.copyfile(source, target)


def upload_checkpoint(folder: Path, url: str) -> None:
    if not folder.exists():
        say(f"warning: {folder} was not uploaded: uploads are slower than saves, and it was pruned before its turn")
        return
    held = folder.parent.with_name("uploading")  # links to its files, which outlast a pruning
    try:
        shutil.rmtree(held, ignore_errors=True)
        shutil.copytree(folder, held, copy_function=link_or_copy)
        filesystem, root = fsspec.url_to_fs(url)
        target = f"{root.rstrip('/')}/{folder.name}"
        filesystem.makedirs(target, exist_ok=True)
        # state.json goes last: a copy without it does not count as a checkpoint.
        others = [file for file in held.iterdir() if file.name != "state.json"]
        for file in [*others, held / "state.json"]:
            filesystem.put_file(str(file), f"{target}/{file.name}")
    except Exception as error:
        say(f"warning: {folder} was not uploaded, and the run goes on: {error}")
    shutil.rmtree(held, ignore_errors=True)


def open_hub_repo(args: Args) -> str:
    """Its whole id, once it exists and may be pushed to."""
    repo = huggingface_hub.create_repo(str(args.hub_repo), private=True, exist_ok=True).repo_id
    is_allowed = args.hub_public or huggingface_hub.repo_info(repo).private
    require(is_allowed, f"--hub-repo {repo} exists and is public: add --hub-public, or name another")
    require(not (args.lora_rank and repo == args.model), f"--hub-repo {repo}: the adapter would replace its own base")
    return repo


def check_hub_repo(args: Args) -> None:
    try:
        open_hub_repo(args)
    except RunError:
        raise
    except Exception as error:  # the Hub's client raises many unrelated types for a login or the network
        say(f"warning: --hub-repo {args.hub_repo} is out of reach, and will be tried again at the end: {error}")


def push_to_hub(args: Args, model: Path) -> None:
    try:
        repo = open_hub_repo(args)
        # With the list of trained rows, anyone could test whether a text was in the data.
        private_files = [] if huggingface_hub.repo_info(repo).private else [lineage.TRAINED_ROWS]
        stale_files = [*MODEL_FILES, lineage.TRAINED_ROWS]
        huggingface_hub.upload_folder(
            repo_id=repo, folder_path=model, ignore_patterns=private_files, delete_patterns=stale_files
        )
        say(f"Pushed to {repo} on the Hub")
    except Exception as error:
        say(f"warning: {model} was not pushed; try `hf upload --private {args.hub_repo} {model}`: {error}")


# ---- The loop ----


def main(args: Args) -> None:
    resolve_args(args)
    chat = load_chat(args, args.model_revision)
    chat.keeps_special_tokens = args.keep_special_tokens
    if args.model_config:  # the new model embeds all of the tokenizer's tokens
        chat.embedded = len(chat.tokenizer)
    examples, train_indices, eval_rows, digest = load_data(args, chat)
    masking.agree_on_thinking(chat, as_rows(examples, train_indices[:200]))
    if args.inspect:
        for row in as_rows(examples, range(min(3, len(examples)))):
            say("\n" + masking.labelled(chat, row))
        return

    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    job.join_ranks(timeout=3600)
    spread_sample = as_rows(examples, train_indices[:: math.ceil(len(train_indices) / 1000)])
    run = Run(
        args,
        script=__file__,
        trained_rows=set(pyarrow.compute.list_flatten(examples.data["digests"].take(train_indices)).to_pylist()),
        data=(digest, train_indices.tobytes()),  # a resume must find the same
        batch_size=args.batch_size,
        max_steps=args.total_steps,
        max_items=args.max_items(len(train_indices)),
        fixed=["model_revision", "freeze"],
        prompting=prompting(chat, spread_sample),
    )
    run.state.setdefault("strikes", 0)
    run.evaluate_on(eval_rows)
    run.state["chat_template_kwargs"] = chat.template_kwargs  # for `cleanrft export`
    uploader = ThreadPoolExecutor(1)  # neither a step nor a save waits for it
    if url := args.upload_url:
        run.checkpoints.after_save = lambda folder: uploader.submit(upload_checkpoint, folder, url)
    policy = load_policy(args, chat)
    tokenizer = as_trained(chat, **run.prompting)
    if run.planned_steps:
        export.rehearse(policy.model, tokenizer, chat.stop_ids, run.folder, args.export_dtype)
    optimizer = make_optimizer(args, policy)
    run.register(policy, optimizer)  # for the checkpoints; a further optimizer goes here too
    if run.resumed:
        run.restore()
    else:
        if run.evaluates:
            run.record(evaluate(args, policy, eval_rows))
        run.log()

    lengths = pyarrow.compute.list_value_length(examples.data["tokens"]).to_numpy()
    builder = ThreadPoolExecutor(1)  # builds the next step's rows while this one trains
    next_rows = builder.submit(own_rows, examples, lengths, train_indices, run.upcoming(), args.seed)
    while run.next_step():
        rows = next_rows.result()
        run.cursor += len(run.upcoming())
        next_rows = builder.submit(own_rows, examples, lengths, train_indices, run.upcoming(), args.seed)
        run.record(follow_schedule(args, optimizer, run.step, run.planned_steps))
        with profiler(args, run.folder, run.step), run.timed("time/train"):
            with models.one_update(policy, args.keeps_gathered):
                run.record(backward(args, policy, rows))
            grad_norm = optimizer_step(args, policy, optimizer)
        run.stop_clock()
        run.record({"grad_norm": grad_norm, "updates/skipped": int(not math.isfinite(grad_norm))})
        run.record({"epoch": run.cursor / len(train_indices)})
        run.record({"tokens/reply": run.metrics["tokens/trained"] / (run.cursor - run.first_position)})
        run.record(throughput(policy.model, run.metrics, gpu=torch.cuda.get_device_name() if job.ON_GPU else ""))
        run.samples += [{"split": "train", "parts": masking.parts(chat, row)} for row in rows[:1]]

        if run.evaluates:
            run.record(evaluate(args, policy, eval_rows))
            run.compete_for_best([-run.metrics["eval/loss"]])
        run.log()
        run.state["strikes"] = health.check_gradient(run.metrics, run.state["strikes"], args.patience)
        if run.saves:
            run.save()

    run.finish()
    final = run.folder / "final"  # the last step; checkpoints/best links to the best
    if run.step > 0:
        export.write_model(policy.model, tokenizer, chat.stop_ids, final, args.export_dtype)
    with export.no_time_limit():
        if run.step > 0 and args.hub_repo and job.RANK == 0:
            push_to_hub(args, final)
        uploader.shutdown()  # waits for the uploads that are left


if __name__ == "__main__":
    lifetime.run_program(lambda: main(parse_args(Args)))

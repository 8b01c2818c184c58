"""What `auto` means on this machine for this model, and refusals of what cannot work. No weights are loaded."""

import math
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from runtime.adapters import base_and_revision
from utils import job
from utils.errors import require
from utils.flags import ModelFlags
from utils.job import say

GB = 2**30
# Inductor gives every 8.x card the A100's tiles. For heads of this many bytes they need this much shared memory.
FLEX_LARGE_HEAD_BYTES, FLEX_LARGE_HEAD_SHARED_BYTES = 512, 152_576
MAX_ENGINE_SHARE = 0.85
UNUSABLE_GPU = "this machine has an NVIDIA GPU that torch cannot use: is the driver too old, or torch built for CPUs?"
COMPILER = "a compiler such as gcc, and Python's headers (python3-dev)"


class Card(NamedTuple):
    name: str
    memory: int
    capability: tuple[int, int]
    shared_memory: int  # of one block

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)


def find_card() -> Card | None:
    if not job.ON_GPU:
        return None
    require(torch.cuda.device_count() >= job.LOCAL_WORLD_SIZE, f"{job.LOCAL_WORLD_SIZE} ranks need a GPU each")
    found = torch.cuda.get_device_properties(job.DEVICE)
    shared_memory = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(found.name, found.total_memory, (found.major, found.minor), shared_memory)


def has_unusable_gpu() -> bool:
    """There is an NVIDIA driver, nobody has hid the GPUs, and torch still has none."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not job.ON_GPU and not hidden and Path("/dev/nvidiactl").exists()


def has_compiler() -> bool:
    """Triton builds its launchers as extensions of Python, and inductor its kernels for a CPU, which are in C++."""
    names = (os.environ.get("CC") or "gcc", "clang") if job.ON_GPU else (os.environ.get("CXX") or "g++",)
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    return header.exists() and any(shutil.which(name) for name in names)


def widest_layer(config: Any) -> Any:
    """A config whose sizes can be read. Gemma 4's differ from layer to layer."""
    config = config.get_text_config()
    return max(config.per_layer_config, key=head_size) if config.is_heterogeneous else config


def head_size(config: Any) -> int:
    config = widest_layer(config)
    return getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)


def attention_obstacle(attention: str, config: Any, dtype: str, card: Card | None) -> str | None:
    """Why this kernel cannot train this model here."""
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if attention == "sdpa" and model_class and not model_class._supports_sdpa:
        return f"is not supported by {model_class.__name__}"
    if attention == "sdpa" and config and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return "drops this model's cap on attention scores"  # Gemma 2's; in bf16, rounding hides that at the start
    if attention != "flex_attention":
        return None
    if card is None:
        return "has no backward pass on a CPU"
    if model_class and not model_class._supports_flex_attn:
        return f"is not supported by {model_class.__name__}"
    if not card.has_bfloat16:
        return f"needs a newer card than the {card.name}"
    if not has_compiler():
        return f"needs {COMPILER}, for Triton"
    head_bytes = head_size(config.get_text_config()) * getattr(torch, dtype).itemsize if config else 0
    if head_bytes >= FLEX_LARGE_HEAD_BYTES and card.shared_memory < FLEX_LARGE_HEAD_SHARED_BYTES:
        return f"needs more shared memory for this model's heads in {dtype} than the {card.name} has"
    return None


def best_attention(config: Any, dtype: str, card: Card | None) -> str:
    """The fastest that is exact."""
    for attention in ("flex_attention", "sdpa"):
        if attention_obstacle(attention, config, dtype, card) is None:
            return attention
    return "eager"


def model_config(model: str, revision: str | None = None) -> Any:
    """None for a model that does not load: `Chat` then says why."""
    base, revision = base_and_revision(model, revision)
    try:
        return transformers.AutoConfig.from_pretrained(base, revision=revision)
    except (OSError, ValueError):
        return None


def weightless_model(config: Any) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def longest_sequence(config: Any) -> float:
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or math.inf
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("yarn", "linear", "dynamic"):  # these stretch the positions
        return max(limit, (rope.get("factor") or 1) * rope.get("original_max_position_embeddings", limit))
    return limit


def resolve_model(args: ModelFlags, config: Any, card: Card | None) -> None:
    """Fill in each `auto`, and say what was chosen. `config` is None where there is no stored model to go by."""
    if args.dtype == "auto":
        args.dtype = "bfloat16" if card and card.has_bfloat16 else "float32"
    if args.attention == "auto":
        args.attention = best_attention(config, args.dtype, card)  # type: ignore[assignment]
    obstacle = attention_obstacle(args.attention, config, args.dtype, card)
    require(not obstacle, f"--attention {args.attention} {obstacle}: use --attention auto")
    require(not args.compile or has_compiler(), f"--compile needs {COMPILER}; on a CPU, it needs g++")
    if config and args.max_model_len > longest_sequence(config):
        positions = int(longest_sequence(config))
        problem = f"--max-model-len {args.max_model_len} is more than the model's {positions} positions"
        require(args.max_model_len == ModelFlags.max_model_len, problem)
        say(f"note: the default {problem}, so the run takes those")
        args.max_model_len = positions
    say(f"On {card.name if card else 'the CPU'}, with --dtype {args.dtype} --attention {args.attention}")
    if has_unusable_gpu():
        say(f"warning: {UNUSABLE_GPU}")

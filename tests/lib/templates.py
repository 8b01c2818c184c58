"""The tiny tokenizer under real chat templates, with each family's markers as tokens."""

import re
from pathlib import Path

import transformers
import trl

FOLDER = Path(trl.__file__).parent / "chat_templates"
SPECIAL = r'<\|[\w]+\|>|<｜[^｜<>]+｜>|<(?:start|end)_of_\w+>|<\|\w+>|<\w+\|>|<\|"\|>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>'
ADDED = r"</?(?:think|tool_call|tool_response)>"
GRANITE = Path(__file__).parents[1] / "faults/models/granite_like.jinja"
WITH_OWN_CALLS = [
    *("qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_5_nothink", "llama3_1", GRANITE),
    *("gemma4", "gemma4_v6", "gemma4_v10", "mistral_medium_3_5", "glm4moe", "glm4_7", "gptoss", "deepseekv4_1_flash"),
    "qwen3_coder_v2",  # it prints values as Python does
]
WITH_THE_TEXT_FORMAT = ["gemma3", "mistral", "deepseek_r1_distill", "deepseekv3", "deepseekv3_v6"]


def save_family(tiny, folder, template, extra_special=()):
    """`template` is a name in TRL's folder, a path, or None for a base model."""
    path = FOLDER / f"{template}.jinja" if isinstance(template, str) else template
    text = path.read_text() if path else ""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(sorted({*re.findall(SPECIAL, text), *extra_special}), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(ADDED, text))))
    tokenizer.chat_template = text or None
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(tiny, vocab_size=len(tokenizer))
    config.save_pretrained(folder)
    return str(folder)


def with_weights(folder):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)
    return folder

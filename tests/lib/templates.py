"""The tiny tokenizer under real chat templates, with each family's markers as tokens."""

import re
from pathlib import Path

import transformers
import trl

FOLDER = Path(trl.__file__).parent / "chat_templates"
SPECIAL = r'<\|[\w]+\|>|<｜[^｜<>]+｜>|<(?:start|end)_of_\w+>|<\|\w+>|<\w+\|>|<\|"\|>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>'
ADDED = r"</?(?:think|tool_call|tool_response)>"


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

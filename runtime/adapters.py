"""A LoRA export as `--model`: which model it adapts."""

import json
import re
from pathlib import Path

from utils.errors import RunError, require

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# How an adapter's names start on a language model, and on a class that holds it beside a vision model.
OWN_PREFIX, NESTED_PREFIX = "base_model.model.model.", "base_model.model.model.language_model."


def is_adapter(model: str) -> bool:
    return (Path(model) / CONFIG).is_file()


def may_be_model(model: str) -> bool:
    """Whether it exists, or looks like a Hub id."""
    return Path(model).exists() or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) is not None


def base_and_revision(model: str, revision: str | None = None) -> tuple[str, str | None]:
    """Of the model that an adapter adapts. Any other model is its own base."""
    if not is_adapter(model):
        return model, revision
    path = Path(model) / CONFIG
    try:
        config = json.loads(path.read_bytes())
        base = str(config["base_model_name_or_path"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} is damaged: {error!r}") from error
    advice = f"set base_model_name_or_path in {path} to where it is"
    require(may_be_model(base), f"{model} is a LoRA adapter, and its base {base} is missing: {advice}")
    require(not is_adapter(base), f"{model} is a LoRA adapter, and so is its base {base}: export that one merged")
    return base, config.get("revision")


def base_model(model: str) -> str:
    """What an engine starts from. The first sync gives it the merged weights."""
    return base_and_revision(model)[0]

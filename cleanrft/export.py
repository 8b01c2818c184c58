"""Turn a checkpoint, or a LoRA run's final/, into a Hugging Face model. It needs no launcher and no GPU."""

import argparse
import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers

from runtime.adapters import is_adapter
from runtime.chat.exported import as_trained
from runtime.chat.template import Chat, load_chat
from runtime.chat.tool_formats import choose_format, hermes_format
from runtime.model.card import write_card
from runtime.model.export import save_model
from runtime.model.models import add_lora, cast_weights, load_pretrained
from utils import lineage, migration
from utils.checkpoint import followed, read_checkpoint, weights_digest
from utils.config import flag_types
from utils.errors import RunError, require
from utils.flags import ModelFlags
from utils.job import say
from utils.seeds import seed_everything


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser("cleanrft export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="such as runs/grpo_multistep/checkpoints/step_20")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter, and not the merged model")
    parser.add_argument("--role", choices=["answerer", "generator"], help="of self-play (default: the answerer)")
    parser.add_argument("--model", help="the model that the run started from, if that has moved")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of the weights")
    options = parser.parse_args(words)
    transformers.logging.disable_progress_bar()
    export(options.checkpoint, options.folder, options.adapter, options.role, options.model, options.dtype)


def export(
    checkpoint: Path,
    folder: Path,
    adapter: bool = False,
    role: str | None = None,
    model_name: str | None = None,
    dtype: str = "float32",
) -> None:
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free, f"{folder} exists and is not an empty folder")
    if is_adapter(str(checkpoint)):
        require(not (adapter or role or model_name), "of an adapter, only --dtype is an option")
        _merge(checkpoint, folder, dtype)
        return
    checkpoint = followed(checkpoint)
    nearby = sorted(map(str, [*checkpoint.parent.glob("step_*"), *checkpoint.glob("checkpoints/step_*")]))
    advice = f"there are {', '.join(nearby)}" if nearby else "give RUN/checkpoints/step_N"
    require((checkpoint / "state.json").is_file(), f"{checkpoint} is no checkpoint: {advice}")
    try:
        stored = read_checkpoint(checkpoint)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{checkpoint} is damaged: {error}") from error

    settings = migration.completed_flags(stored["settings"])  # which flags it holds depends on the recipe
    prefix, starting_model = _choose_role(settings, role)
    args = ModelFlags(**{name: settings[name] for name in flag_types(ModelFlags) if name in settings})
    args.model = model_name or starting_model
    args.dtype, args.attention = "float32", "eager"  # nothing is computed
    if adapter:
        require(args.lora_rank, "--adapter needs a run with --lora-rank")
        require(not is_adapter(args.model), "this run started from an adapter, so its own has no base: drop --adapter")
    revision = settings.get("model_revision")
    chat = load_chat(args, revision)
    chat.set_template_kwargs(stored["state"].get("chat_template_kwargs", {}))
    model = _starting_model(args, settings, len(chat.tokenizer), merges=not adapter)
    has_all_weights = _load_weights(model, checkpoint, prefix)
    if not (has_all_weights or settings.get("model_config") or prefix == "generator/"):  # the digest is the answerer's
        digests = {settings.get("model_weights"), weights_digest(args.model, revision)} - {None}
        require(len(digests) < 2, f"{checkpoint} was not trained from the weights that {args.model} now holds")
    if args.lora_rank and not adapter:
        model = model.merge_and_unload()
    with _new_export(model, as_trained(chat, **_prompting(chat, stored)), chat.stop_ids, folder, dtype) as partial:
        write_card(partial, checkpoint.absolute().parents[1], stored["state"]["step"], settings)
        _pass_on_digests(checkpoint, partial)
    say(f"The {'adapter' if adapter else 'model'} of step {stored['state']['step']} is in {folder}")


def _merge(adapter: Path, folder: Path, dtype: str) -> None:
    """The adapter's own tokenizer and end of turn already are those of its training."""
    model = cast_weights(load_pretrained(ModelFlags(str(adapter), dtype="float32", attention="eager")), torch.float32)
    chat = Chat(str(adapter))
    tokenizer, stop_ids = chat.tokenizer, chat.stop_ids
    if (adapter / "generation_config.json").is_file():  # another trainer's adapter may have none
        tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
        stop_ids = transformers.GenerationConfig.from_pretrained(adapter).eos_token_id
    with _new_export(model, tokenizer, stop_ids, folder, dtype) as partial:
        for card in adapter.glob("README.md"):
            shutil.copyfile(card, partial / card.name)
        _pass_on_digests(adapter, partial)
    say(f"The merged model is in {folder}")


def _pass_on_digests(source: Path, export: Path) -> None:
    digests = lineage.read_digests(source)
    lineage.write_digests(export, digests)
    if not digests:
        say(f"note: {source} lists no trained rows, so an evaluation cannot tell them from held-out ones")


@contextlib.contextmanager
def _new_export(model: Any, tokenizer: Any, stop_ids: list[int], folder: Path, dtype: str) -> Iterator[Path]:
    """The block adds its files before the folder gets its name."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # the folder appears whole or not at all
        save_model(model, tokenizer, stop_ids, Path(scratch) / "model", dtype)
        yield Path(scratch) / "model"
        (Path(scratch) / "model").rename(folder.resolve())


def _prompting(chat: Chat, stored: dict[str, Any]) -> dict[str, Any]:
    if name := migration.tool_format_of(stored):
        tool_format = hermes_format(chat) if name == "hermes" else choose_format(chat)
        tool_format.note_tools()
        return tool_format.prompting
    return stored["state"].get("prompting", {})


def _choose_role(settings: dict[str, Any], role: str | None) -> tuple[str, str]:
    """What the role's names start with in the checkpoint, and the model that it started from."""
    if "topology" not in settings:
        require(not role, "--role is for a checkpoint of self-play")
        return "", settings["model"]
    if role != "generator" or settings["topology"] == "shared":
        return "answerer/", settings["model"]
    return "generator/", settings.get("generator_model") or settings["model"]


def _starting_model(args: ModelFlags, settings: dict[str, Any], tokenizer_size: int, merges: bool) -> Any:
    """As the run made it, since a checkpoint holds only what was trained."""
    seed_everything(settings["seed"])
    if settings.get("model_config"):
        from sft_fsdp import new_model  # a copy of another recipe lacks what that script imports

        return new_model(settings["model_config"], tokenizer_size, args.attention)
    revision = settings.get("model_revision")
    model = cast_weights(load_pretrained(args, revision), torch.float32)
    if args.lora_rank:
        return add_lora(args, model, settings["seed"], settings.get("lora_dropout", 0.0), revision, mergeable=merges)
    return model


def _load_weights(model: Any, checkpoint: Path, prefix: str) -> bool:
    """Returns whether the checkpoint has all of the model's weights. It lacks those that were frozen."""
    reader = dcp.HuggingFaceStorageReader(str(checkpoint))
    stored = reader.read_metadata().state_dict_metadata
    # A colon marks what is no weight of the model, and a further slash what is another model's.
    names = [name for name in stored if re.fullmatch(f"{prefix}[^:/]+", name)]
    require(names, f"{checkpoint} holds no weights of the {prefix.rstrip('/')}")
    parameters = {prefix + name: parameter.detach() for name, parameter in model.named_parameters()}
    for name in names:
        fits = name in parameters and parameters[name].shape == getattr(stored[name], "size", None)
        require(fits, f"{checkpoint} was not trained from {model.name_or_path}, which has no such {name}")
    dcp.load({name: parameters[name] for name in names}, storage_reader=reader, no_dist=True)
    return len(names) == len(parameters)

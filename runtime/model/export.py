"""The trained model, as transformers and PEFT load it."""

import shutil
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

from runtime.adapters import is_adapter
from runtime.model.models import gathered, merged_weights
from utils import job
from utils.errors import RunError, require
from utils.files import replace_folder
from utils.job import say


def write_model(model: Any, tokenizer: Any, stop_ids: list[int], folder: Path) -> None:
    """Write an ordinary fp32 Hugging Face model, or a PEFT adapter. Every rank takes part in the gather."""
    has_adapters = hasattr(model, "peft_config")
    if has_adapters and is_adapter(model.name_or_path):  # no model on disk could be the base of these adapters
        named = merged_weights(model)
        model = model.get_base_model()
    else:
        parameters = model.named_parameters()
        named = ((name, gathered(one)) for name, one in parameters if one.requires_grad or not has_adapters)
    weights = {name: whole.float().cpu() for name, whole in named if job.RANK == 0}
    stored = model.state_dict()
    buffers = {name: buffer.cpu() for name, buffer in model.named_buffers() if name in stored}
    if job.RANK == 0:
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        broken = [name for name, weight in weights.items() if not weight.isfinite().all()]
        require(not broken, f"{folder} was not written, since weights such as {broken[:1]} are not finite")
        try:
            save_model(model, tokenizer, stop_ids, partial, weights | buffers)
        except (OSError, safetensors.SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise RunError(f"cannot write {partial}, so {folder} is as it was: {error}") from error
        replace_folder(partial, folder)
        say(f"\nThe trained model is in {folder}")


def save_model(
    model: Any, tokenizer: Any, stop_ids: list[int], folder: Path, weights: dict[str, torch.Tensor] | None = None
) -> None:
    for config in getattr(model, "peft_config", {}).values():
        if Path(model.name_or_path).exists():  # the next stage may start in another folder
            config.base_model_name_or_path = str(Path(model.name_or_path).resolve())
    # transformers loads generation settings that it refuses to save, such as a temperature without `do_sample`.
    generation = model.generation_config
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder, state_dict=weights)
    model.generation_config = generation
    if not hasattr(model, "peft_config"):
        generation.eos_token_id = stop_ids
        generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    tokenizer.save_pretrained(folder)

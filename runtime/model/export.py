"""The trained model, as transformers, PEFT and vLLM load it."""

import contextlib
import copy
import shutil
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from runtime.adapters import NESTED_PREFIX, OWN_PREFIX, WEIGHTS, is_adapter
from runtime.model.card import write_card
from runtime.model.models import gathered, is_part_of_its_checkpoint, merged_weights, trainable_parameters
from utils import job, lineage
from utils.errors import RunError, require
from utils.files import replace_folder
from utils.job import say
from utils.logger import last_logged_step


@contextlib.contextmanager
def no_time_limit() -> Iterator[None]:
    """For what rank 0 does alone at the end. In the usual group, the others would give up on it within an hour."""
    group = job.side_group(timedelta(days=30))
    yield
    dist.barrier(group)


def _stays_adapter(model: Any) -> bool:
    """Adapters that were trained on top of an adapter are merged, since no model on disk could be their base."""
    return hasattr(model, "peft_config") and not is_adapter(model.name_or_path)


def rehearse(model: Any, tokenizer: Any, stop_ids: list[int], run_folder: Path, dtype: str) -> None:
    """Write all of an export but its weights, and see that those have room: better to fail before the training."""
    if job.RANK > 0:
        return
    parameters = trainable_parameters(model) if _stays_adapter(model) else model.parameters()
    size = sum(parameter.numel() for parameter in parameters) * getattr(torch, dtype).itemsize
    disk = shutil.disk_usage(run_folder)
    problem = f"the trained model will take {size / 1e9:.3g} GB, and {run_folder} has {disk.free / 1e9:.3g} GB free"
    require(size < disk.free or disk.total == 0, problem)  # a mounted bucket may report no size at all
    if hasattr(model, "peft_config"):
        model = model.get_base_model()
    try:
        with tempfile.TemporaryDirectory(dir=run_folder) as scratch:
            save_model(model, tokenizer, stop_ids, Path(scratch), dtype, weights={})
    except Exception as error:  # transformers validates much of a config only when it saves it
        raise RunError(f"the trained model could not be written: {error}") from error


def write_model(model: Any, tokenizer: Any, stop_ids: list[int], folder: Path, dtype: str = "float32") -> None:
    """Write an ordinary Hugging Face model, or a PEFT adapter. Every rank takes part in the gather."""
    if _stays_adapter(model):
        named: Any = ((name, gathered(one)) for name, one in model.named_parameters() if one.requires_grad)
    else:
        named = merged_weights(model)
        if hasattr(model, "peft_config"):
            model = model.get_base_model()
    weights = {name: whole.to("cpu", getattr(torch, dtype)) for name, whole in named if job.RANK == 0}
    stored = model.state_dict()
    buffers = {name: buffer.cpu() for name, buffer in model.named_buffers() if name in stored}
    with no_time_limit():
        if job.RANK == 0:
            broken = [name for name, weight in weights.items() if not weight.isfinite().all()]
            require(not broken, f"{folder} was not written, since weights such as {broken[:1]} are not finite")
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            try:
                save_model(model, tokenizer, stop_ids, partial, dtype, weights | buffers)
                write_card(partial, run=folder.parent, step=last_logged_step(folder.parent))
                lineage.write_digests(partial, lineage.read_digests(folder.parent))
            except (OSError, safetensors.SafetensorError) as error:
                shutil.rmtree(partial, ignore_errors=True)
                raise RunError(f"cannot write {partial}, so {folder} is as it was: {error}") from error
            replace_folder(partial, folder)
            say(f"\nThe trained model is in {folder}")


def save_model(
    model: Any,
    tokenizer: Any,
    stop_ids: list[int],
    folder: Path,
    dtype: str,
    weights: dict[str, torch.Tensor] | None = None,
) -> None:
    """`weights` take the place of the model's own. Either have that `dtype`."""
    generation = copy.deepcopy(model.generation_config)
    generation.eos_token_id = stop_ids
    if isinstance(model, transformers.PreTrainedModel):
        _save_whole(model, folder, dtype, weights)
    else:
        _save_adapter(model, folder, weights)
    generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    tokenizer.save_pretrained(folder)


def _save_whole(model: Any, folder: Path, dtype: str, weights: dict[str, torch.Tensor] | None) -> None:
    model = copy.copy(model)
    model.config = copy.deepcopy(model.config)
    # transformers loads generation settings that it refuses to save, such as a temperature without `do_sample`.
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder, state_dict=weights)
    model.config.dtype = dtype  # loaders go by this, and transformers has written that of the trainer's first weight
    model.config.save_pretrained(folder)


def _save_adapter(model: Any, folder: Path, weights: dict[str, torch.Tensor] | None) -> None:
    config = model.peft_config["default"]
    if Path(model.name_or_path).exists():  # the next stage may start in another folder
        config.base_model_name_or_path = str(Path(model.name_or_path).resolve())
    is_part = is_part_of_its_checkpoint(model)
    if is_part:  # a target matches the end of a name
        config.target_modules = {name.removeprefix("model.") for name in config.target_modules}
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    if is_part:
        # PEFT passes over names of the other class with a mere warning, so the file has those of both.
        own = safetensors.torch.load((folder / WEIGHTS).read_bytes())
        nested = {name.replace(OWN_PREFIX, NESTED_PREFIX): weight.clone() for name, weight in own.items()}
        safetensors.torch.save_file(own | nested, folder / WEIGHTS, metadata={"format": "pt"})

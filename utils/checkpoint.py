"""Sharded checkpoints that appear whole or not at all.

`checkpoints/step_N/` holds each rank's shards as safetensors, and `state.json`. Nothing in it is a pickle.
"""

import hashlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from torch.distributed.tensor import DTensor

from utils import job, lifetime, memory, migration
from utils.errors import RunError, require
from utils.files import as_plain, discard_folder, replace_folder
from utils.flags import DATA_FLAGS
from utils.job import say
from utils.lineage import TRAINED_ROWS

DIGEST_SAMPLES = 64
FILE_BYTES = 250_000_000  # a save from a GPU that makes no whole copy holds one file's tensors in host memory
warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint")


class ShardWriter(dcp.HuggingFaceStorageWriter):
    """Writes torch's format straight from the tensors. torch builds each file in memory first, and holds the GIL."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder), save_distributed=True)
        self.folder = folder
        self.own_files: list[str] = []

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        files: dict[int, list[Any]] = {}  # each has about FILE_BYTES, and no tensor is split
        planned_bytes = 0
        for item in plan.items:
            files.setdefault(planned_bytes // FILE_BYTES, []).append(item)
            shard: Any = planner.resolve_data(item)
            planned_bytes += shard.nbytes
        for number, items in enumerate(files.values(), 1):
            self.own_files.append(f"shard-{job.RANK + 1:05}-model-{number:05}-of-{len(files):05}.safetensors")
            self._write_file(self.folder / self.own_files[-1], items, planner)
        written: torch.futures.Future[list[Any]] = torch.futures.Future()
        written.set_result([])  # this format has no index of all ranks' files
        return written

    def _write_file(self, path: Path, items: list[Any], planner: Any) -> None:
        shards = {item.index.fqn: planner.resolve_data(item).detach().cpu().contiguous() for item in items}
        places = {item.index.fqn: {"saved_offsets": item.tensor_data.chunk.offsets} for item in items}
        metadata = {"DCP_SHARDING_INFO": json.dumps(places), "DCP_VERSION": "1.0", "format": "pt"}
        safetensors.torch.save_file(shards, path, metadata)
        path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _checksums(folder: Path, own_files: list[str], group: Any = None) -> dict[str, str | None]:
    """Those of all ranks' files, by name. Every rank must call this, and reads only its own."""

    def checksum(name: str) -> str | None:
        try:
            with (folder / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:  # the other ranks are waiting for an answer
            return None

    with ThreadPoolExecutor() as threads:
        own = dict(zip(own_files, threads.map(checksum, own_files), strict=True))
    return {name: digest for share in job.all_gather(own, group) for name, digest in share.items()}


def weights_digest(model: str, revision: str | None = None) -> str | None:
    """Tells a model from one that was trained further, by samples of its files. Those of a Hub id are downloaded."""
    pattern = "*.safetensors"
    if not Path(model).is_dir():
        pattern = "model*.safetensors"  # not a second copy in another layout, which vLLM may add to the cache
        try:
            model = snapshot_download(model, revision=revision, allow_patterns=pattern)
        except OSError as error:
            raise RunError(f"the weights of {model} did not load: {error}") from error
    files = sorted(Path(model).glob(pattern))
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for sample in range(DIGEST_SAMPLES):
                file.seek(path.stat().st_size * sample // DIGEST_SAMPLES)
                digest.update(file.read(4096))
    return digest.hexdigest()[:12] if files else None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its `state.json`, once its files are found whole. Every rank must call this."""
    stored = json.loads((path / "state.json").read_bytes())
    version = stored["format_version"]
    require(version <= migration.FORMAT, f"{path} has format {version}; this release reads up to {migration.FORMAT}")
    if not stored.keys() >= {"settings", "state"}:
        raise ValueError("its state.json is not whole")
    if any((path / name).stat().st_size != size for name, size in stored["files"].items()):
        raise ValueError("a file has changed size")
    if version > 1:  # the first has no checksums
        strays = {file.name for file in path.glob("*.safetensors")} - stored["files"].keys()
        if strays:  # torch would load them too
            raise ValueError(f"{min(strays)} is not one of its files")
        own_files = sorted(stored["files"])[job.RANK :: job.WORLD_SIZE]  # any number of ranks may have written them
        if _checksums(path, own_files) != stored["checksums"]:
            raise ValueError("a file does not match its checksum")
    return stored


def followed(path: Path) -> Path:
    """`checkpoints/best` is a link, or a file that holds the name of its checkpoint."""
    return path.with_name(path.read_text().strip()) if path.name == "best" and path.is_file() else path


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _node_bytes(tensors: dict[str, torch.Tensor]) -> int:
    return job.LOCAL_WORLD_SIZE * sum(_shard(tensor).nbytes for tensor in tensors.values())


@torch.no_grad()
def _host_copy(tensor: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
    if earlier is None or (earlier.shape, earlier.dtype) != (tensor.shape, tensor.dtype):
        return tensor.to("cpu", copy=True)
    _shard(earlier).copy_(_shard(tensor))
    return earlier


def _as_json(entries: dict[str, Any]) -> dict[str, str]:
    return {name: json.dumps(value, default=as_plain) for name, value in entries.items()}


def _first_cause(error: Any) -> Exception:
    exception, _traceback = next(iter(error.failures.values()))  # by rank
    return exception


def require_resumable(path: Path, before: dict[str, Any], now: dict[str, Any], fixed: Collection[str]) -> None:
    """Refuse other data, and a change to a setting in `fixed`. Say which other settings have changed."""
    changes = {}
    for name, value in now.items():
        old = before.get(name, value)
        same_path = name.endswith("model") and os.path.normpath(str(old)) == os.path.normpath(str(value))
        if old != value and not same_path and name != "fingerprint":
            changes[name] = f"{name} was {old!r} and is now {value!r}"
    same_data = before["fingerprint"] == now["fingerprint"]
    foreign = sorted(before.keys() - now.keys())
    require(same_data or not foreign, f"cannot resume: {path} is of another recipe, which has {foreign[:3]}")
    for name, change in changes.items():
        require(name not in fixed, f"cannot resume from {path}: {change}")
    suspects = [change for name, change in changes.items() if DATA_FLAGS.fullmatch(name)] or list(changes.values())
    causes = ", or ".join([*suspects, "its files or the code that reads them have changed"])
    require(same_data, f"cannot resume from {path}: the training data differs, since {causes}")
    for change in changes.values():
        say(f"resume: {change}")


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int, settings: dict[str, Any], first_format: int) -> None:
        """`settings` are stored with each checkpoint."""
        self.folder, self.keep = run_folder / "checkpoints", keep
        self.header = {"format_version": migration.FORMAT, "first_format": first_format, "settings": settings}
        self.background = False  # write from a copy in host memory, while training goes on
        self.copies: dict[str, torch.Tensor] = {}  # kept, since new memory takes longer to map than to fill
        self.has_lacked_room = False
        self.after_save: Callable[[Path], object] | None = None  # rank 0 calls it with each new checkpoint
        self.group = job.side_group()  # a save in the background must not mix with training's collectives
        dist.barrier(self.group)  # rank 0 has made the folder
        require(run_folder.is_dir(), f"{run_folder} must be on a file system that all nodes share")

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest whole checkpoint and its `state.json`, or None where there is no checkpoint at all."""
        for step in reversed(self.steps()):
            path = self.folder / f"step_{step}"
            try:
                return path, read_checkpoint(path)
            except (OSError, ValueError, KeyError, TypeError) as error:
                say(f"warning: {path} is damaged and is passed over: {error}")
        require(not self.steps(), f"cannot resume: no checkpoint in {self.folder} is whole")
        nothing_lost = not (self.folder.parent / "final").exists()
        require(
            nothing_lost, f"{self.folder.parent} holds a finished model and no checkpoint: choose another --output-dir"
        )
        return None

    def load(self, step: int, tensors: dict[str, torch.Tensor]) -> None:
        path = self.folder / f"step_{step}"
        try:
            dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(path)))
        except dcp.CheckpointException as error:
            raise RunError(f"cannot resume from {path}: {_first_cause(error)}") from None

    def save(
        self,
        step: int,
        tensors: dict[str, torch.Tensor],
        rest: dict[str, Any],
        best: int | None = None,
        wait: bool = False,
    ) -> None:
        """`rest` goes into `state.json`. `best` is the step that `checkpoints/best` names, and that is never pruned.

        Once this returns, a change to `tensors` or `rest` no longer reaches the checkpoint.
        """
        self.wait()
        texts = {}
        if job.RANK == 0:
            texts = _as_json(rest)  # quicker than a deep copy
            shutil.rmtree(self.folder / "partial", ignore_errors=True)
        dist.barrier(self.group)
        in_background = self.background and not wait and self._has_room_for(tensors)
        if in_background:
            tensors = self.copies = {name: _host_copy(one, self.copies.get(name)) for name, one in tensors.items()}
        else:
            self.copies = {}
        lifetime.start_in_background(f"the checkpoint of step {step}", lambda: self._write(step, tensors, texts, best))
        if not in_background:
            self.wait()

    def wait(self) -> None:
        lifetime.collect_background()

    def _has_room_for(self, tensors: dict[str, torch.Tensor]) -> bool:
        """The same on all ranks. Half of the free memory is left to the next step and to the writing."""
        own_node = (_node_bytes(tensors), memory.free_host_bytes() + _node_bytes(self.copies))
        for needed, free in job.all_gather(own_node, self.group):
            if needed > free / 2:
                if not self.has_lacked_room:
                    sizes = f"{needed / memory.GIB:.1f} GiB, over half of the host's {free / memory.GIB:.1f} free GiB"
                    say(f"note: training waits for its checkpoints, since the copy for --async-save takes {sizes}")
                self.has_lacked_room = True
                return False
        return True

    def _write(self, step: int, tensors: dict[str, torch.Tensor], texts: dict[str, str], best: int | None) -> None:
        if job.ON_GPU:
            torch.cuda.set_device(job.DEVICE)  # a new thread starts on GPU 0, and would open a context there
        partial = self.folder / "partial"
        try:
            writer = ShardWriter(partial)
            dcp.save(tensors, storage_writer=writer, process_group=self.group)  # until all ranks' files are synced
            checksums = _checksums(partial, writer.own_files, self.group)
            if job.RANK == 0:
                self._publish(partial, step, checksums, texts, best)
        except dcp.CheckpointException as error:
            raise RunError(f"cannot save to {partial}: {_first_cause(error)}") from None
        except OSError as error:
            raise RunError(f"cannot save to {partial}: {error}") from None

    def link_best(self, step: int | None) -> None:
        link = self.folder / "best"
        if link.is_dir() and not link.is_symlink():  # a copy of the run has followed the link
            discard_folder(link)
        link.unlink(missing_ok=True)
        if step in self.steps():
            try:
                link.symlink_to(f"step_{step}")
            except OSError:  # some file systems have no links, as a mounted Google Drive
                link.write_text(f"step_{step}\n")

    def _publish(
        self, partial: Path, step: int, checksums: dict[str, str | None], texts: dict[str, str], best: int | None
    ) -> None:
        files = {path.name: path.stat().st_size for path in partial.iterdir()}
        require(files.keys() == checksums.keys(), f"the files in {partial} are not those that were hashed")
        texts = _as_json(self.header | {"files": files, "checksums": checksums}) | texts
        with (partial / "state.json").open("w") as file:
            file.write("{" + ", ".join(f'"{name}": {text}' for name, text in texts.items()) + "}")
            file.flush()
            os.fsync(file.fileno())
        for listed in self.folder.parent.glob(TRAINED_ROWS):
            shutil.copyfile(listed, partial / TRAINED_ROWS)
        replace_folder(partial, self.folder / f"step_{step}")
        self.link_best(best)
        earlier = [other for other in self.steps() if other <= step]  # later ones are damaged, and do not count
        kept = earlier[-self.keep :] if self.keep else earlier
        for old in earlier:
            if old not in kept and old != best:
                discard_folder(self.folder / f"step_{old}")
        if self.after_save:
            self.after_save(self.folder / f"step_{step}")

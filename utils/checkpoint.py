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
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from utils import job, migration
from utils.errors import RunError, require
from utils.files import as_plain, discard_folder, replace_folder
from utils.flags import DATA_FLAGS
from utils.job import say
from utils.lineage import TRAINED_ROWS

DIGEST_SAMPLES = 64
FILE_BYTES = 250_000_000  # torch builds a whole file in host memory, twice over, before it writes it
warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint")


def _file_numbers(tensors: dict[str, torch.Tensor]) -> dict[str, int]:
    """Which of a rank's files each tensor goes to, so that a file holds about FILE_BYTES. No tensor is split."""
    numbers = {}
    bytes_per_rank = 0
    for name, tensor in tensors.items():
        numbers[name] = 1 + bytes_per_rank // FILE_BYTES
        bytes_per_rank += tensor.numel() * tensor.element_size() // job.WORLD_SIZE
    return numbers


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


def weights_digest(model: str) -> str | None:
    """Tells a model folder from one that was trained further, by samples of its files. A Hub id has none."""
    files = sorted(Path(model).glob("*.safetensors"))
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
        self.after_save: Callable[[Path], object] | None = None  # rank 0 calls it with each new checkpoint
        self.group = job.side_group()  # a save in the background must not mix with training's collectives
        self.pending: Future[None] | None = None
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

    def save(self, step: int, tensors: dict[str, torch.Tensor], rest: dict[str, Any], best: int | None = None) -> None:
        """`rest` goes into `state.json`. `best` is the step that `checkpoints/best` names, and that is never pruned."""
        self.wait()
        partial = self.folder / "partial"
        if job.RANK == 0:
            shutil.rmtree(partial, ignore_errors=True)
        dist.barrier(self.group)
        if self.background:  # the next update must not reach what is being written
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

        def write() -> None:
            if job.ON_GPU:
                torch.cuda.set_device(job.DEVICE)  # a new thread starts on GPU 0, and would open a context there
            writer = dcp.HuggingFaceStorageWriter(str(partial), _file_numbers(tensors), save_distributed=True)
            try:  # returns once every rank has written and synced its files
                dcp.save(tensors, storage_writer=writer, process_group=self.group)
            except dcp.CheckpointException as error:
                raise RunError(f"cannot save to {partial}: {_first_cause(error)}") from None
            own_files = [path.name for path in partial.glob(f"shard-{job.RANK + 1:05}-*")]  # as torch names them
            checksums = _checksums(partial, own_files, self.group)
            if job.RANK == 0:
                self._publish(partial, step, {"checksums": checksums} | rest, best)

        if self.background:
            self.pending = ThreadPoolExecutor(1).submit(write)
        else:
            write()

    def wait(self) -> None:
        if self.pending:
            self.pending.result()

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

    def _publish(self, partial: Path, step: int, contents: dict[str, Any], best: int | None) -> None:
        files = {path.name: path.stat().st_size for path in partial.iterdir()}
        require(files.keys() == contents["checksums"].keys(), f"the files in {partial} are not those that were hashed")
        stored = self.header | {"files": files} | contents
        with (partial / "state.json").open("w") as file:
            json.dump(stored, file, default=as_plain)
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

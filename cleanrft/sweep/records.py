"""What a sweep remembers between invocations: each run's sweep.json, and the locks on the folder."""

import contextlib
import fcntl
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from cleanrft.sweep.grid import NO_SETTING, Run
from cleanrft.sweep.identity import Identity, changed_flags, changes_between, identity_of, raises_a_limit
from utils.errors import RunError, require
from utils.files import replace_folder, write_atomically
from utils.job import say

RECORD = "sweep.json"
Status = Literal["waiting", "started", "failed", "done"]


@dataclass
class Record:
    status: Status
    identity: Identity


def _has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step_*"))


def _read(folder: Path) -> Record | None:
    if not (folder / RECORD).exists():
        return None
    try:
        stored = json.loads((folder / RECORD).read_bytes())
        record = Record(stored["status"], Identity(**stored["identity"]))
    except (ValueError, KeyError, TypeError):
        raise RunError(f"{folder / RECORD} is damaged: delete it") from None
    # It was killed after it had written its model. With a checkpoint, a resume would finish it.
    if record.status == "started" and (folder / "final").exists() and not _has_checkpoint(folder):
        record.status = "done"
    return record


def write(run: Run, status: Status, identity: Identity) -> None:
    run.folder.mkdir(parents=True, exist_ok=True)
    write_atomically(run.folder / RECORD, json.dumps(asdict(Record(status, identity)), indent=1))


def _records_of(setting_folder: Path) -> dict[Path, Record]:
    return {folder: record for folder in sorted(setting_folder.glob("seed_*")) if (record := _read(folder))}


def _one_of_each_setting(runs: list[Run]) -> list[Run]:
    return list({run.setting_folder: run for run in runs}.values())


def in_earlier_folders(runs: list[Run], output: Path) -> list[Run]:
    """A further --grid lengthens every name. A setting that has run under its shorter name stays there."""
    unclaimed = sorted(set(output.glob("*/")) - {run.setting_folder for run in runs})
    moved = {}
    for run in _one_of_each_setting(runs):
        for folder in unclaimed:
            is_shorter = set(folder.name.split("+")) <= {NO_SETTING, *run.setting_folder.name.split("+")}
            if is_shorter and not run.setting_folder.exists() and _holds_setting(folder, run):
                say(f"{run.setting_folder.name} has the flags of {folder}, and goes on there")
                moved[run.setting_folder] = folder
                unclaimed.remove(folder)
                break
    return [replace(run, setting_folder=moved.get(run.setting_folder, run.setting_folder)) for run in runs]


def _holds_setting(folder: Path, run: Run) -> bool:
    now = identity_of(run)
    return any(not changed_flags(record.identity, now) for record in _records_of(folder).values())


def refuse_changes(runs: list[Run], accepted: bool) -> None:
    """Seeds that this command leaves out count too, since one setting's folder holds one experiment."""
    for run in _one_of_each_setting(runs):
        now = identity_of(run)
        for folder, record in _records_of(run.setting_folder).items():
            holds_work = record.status == "done" or (record.status != "failed" and _has_checkpoint(folder))
            changes = changes_between(record.identity, now)
            require(
                accepted or not holds_work or not changes,
                f"since {folder} ran, {_listed(changes)}. Choose another --output-dir, or add --accept-changes to keep "
                "the finished runs as they are and go on with the others",
            )


def _listed(changes: list[str], most: int = 8) -> str:
    more = [f"and {len(changes) - most} more"] if len(changes) > most else []
    return "; ".join(changes[:most] + more)


def unfinished(runs: list[Run], accepted: bool) -> list[Run]:
    waiting = []
    for run in runs:
        record, now = _read(run.folder), identity_of(run)
        if record is None:
            is_used = (run.folder / "metrics.jsonl").exists()
            unknown = f"{run.folder} holds a run that no sweep has recorded: add --accept-changes to resume it"
            require(accepted or not is_used, unknown)
            waiting.append(run)
            continue
        is_done = record.status == "done" and not raises_a_limit(record.identity, now)
        if changes := changes_between(record.identity, now):
            say(f"{run.name} {'stays as it is' if is_done else 'goes on'}, though {_listed(changes)}")
        if is_done and changes:
            write(run, "done", now)  # it is accepted once. The run's own files still say what ran
        if not is_done:
            waiting.append(run)
    return waiting


def begin(run: Run, identity: Identity) -> str:
    """Prepare the folder, and say how the run starts. A kill between any two lines leaves a true record."""
    write(run, "waiting", identity)
    how = "resumes" if _has_checkpoint(run.folder) else "starts"
    if not _has_checkpoint(run.folder):
        if (run.folder / "final").exists():
            replace_folder(run.folder / "final", run.folder / "earlier_final")
            how = "has no checkpoint, so it starts again, and its model moves to earlier_final/"
        for name in ("config.yaml", "metrics.jsonl"):  # --resume would take up the flags of an earlier attempt
            (run.folder / name).unlink(missing_ok=True)
    write(run, "started", identity)
    return how


@contextlib.contextmanager
def claim(output: Path) -> Iterator[int]:
    """Only the sweep holds the first lock. Its runs inherit the second, so it is free once the last has ended."""
    output.mkdir(parents=True, exist_ok=True)
    with (output / ".sweep.lock").open("a") as of_sweep, (output / ".runs.lock").open("a") as of_runs:
        require(_try_lock(of_sweep.fileno(), output), f"another sweep is running in {output}")
        if not _try_lock(of_runs.fileno(), output):
            say("Waiting for the runs of an earlier sweep to end")
            fcntl.flock(of_runs, fcntl.LOCK_EX)
        yield of_runs.fileno()


def _try_lock(descriptor: int, output: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # some cluster file systems have no locks
        say(f"warning: {output} cannot be locked against a second sweep: {error.strerror}")
    return True

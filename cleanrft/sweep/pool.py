"""Running the runs, several at once, and showing their progress."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn

from tqdm import tqdm

from cleanrft.sweep import keeper, records
from cleanrft.sweep.grid import Run
from cleanrft.sweep.identity import changes_between, identity_of
from cleanrft.sweep.slots import Slot
from utils.errors import RunError
from utils.job import say
from utils.redaction import hide

LOG = "console.log"
SCORES = ("eval/accuracy", "eval/reward", "eval/loss", "reward/mean", "loss")
TAIL_BYTES = 1_000_000  # of the metrics, which are read every second
SECONDS_BETWEEN_LINES = 30  # of one run's progress, where the output is no terminal
ERROR_LINE = re.compile(r"\berror: |Error\b|Exception\b|^│ (Unrecognized|invalid)")  # tyro draws a box around its own


def progress(folder: Path) -> str:
    """The last step, and the latest value of each score."""
    lines = []
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
        lines = file.readlines()
    latest: dict[str, dict[str, float]] = {}  # the last step that has each metric
    for line in lines:
        with contextlib.suppress(ValueError, TypeError):  # half a line. The run reports any other damage
            metrics = dict(json.loads(line))
            latest |= dict.fromkeys(metrics, metrics)
    if "step" not in latest:
        return "no step yet"
    last_step = latest["step"]["step"]
    parts = [f"step {last_step}"]
    for name in (name for name in SCORES if name in latest):
        value, step = latest[name][name], latest[name].get("step")
        shown = "not finite" if value is None else f"{value:.3g}"
        parts.append(f"{name} {shown}" if step == last_step else f"{name} {shown} (step {step})")
    return "  ".join(parts)


class Job:
    """A run that is under way."""

    def __init__(self, run: Run, command: list[str], slot: Slot, lock: int) -> None:
        self.run, self.slot = run, slot
        self.identity = identity_of(run)
        say(f"{run.name} {records.begin(run, self.identity)}")
        self.last_lines: deque[str] = deque(maxlen=100)
        self.shown, self.next_line_at = progress(run.folder), 0.0
        self.process = subprocess.Popen(
            [sys.executable, "-P", keeper.__file__, json.dumps(slot.cores), *command],
            env=slot.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="backslashreplace",
            pass_fds=[lock],
            start_new_session=True,
        )
        self.copier = threading.Thread(target=self._copy_to_log, args=(self.process.stdout,), daemon=True)
        self.copier.start()
        self.bar = tqdm(desc=run.name, bar_format="{desc}", disable=None, leave=False, dynamic_ncols=True)

    def _copy_to_log(self, console: IO[str]) -> None:
        """By way of this process, since a parser's complaint or a task's own print may repeat a secret."""
        with console, (self.run.folder / LOG).open("a", encoding="utf-8", buffering=1) as log:
            for line in console:
                log.write(hide(line, plain_words=True))
                self.last_lines.append(line.strip())

    def show_progress(self) -> None:
        if time.monotonic() < self.next_line_at:
            return
        now = progress(self.run.folder)
        self.bar.set_description_str(f"{self.run.name}  {now}")
        self.next_line_at = time.monotonic() + 1
        if self.bar.disable and now != self.shown:
            say(f"{self.run.name}  {now}")
            self.shown, self.next_line_at = now, time.monotonic() + SECONDS_BETWEEN_LINES

    def ask_to_end(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def wait(self) -> None:
        self.process.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
            os.killpg(self.process.pid, signal.SIGKILL)  # what is left if the keeper or the launcher was killed
        self.copier.join(timeout=5)  # a process that the run has left behind may hold the pipe
        self.bar.close()

    def finish(self) -> str | None:
        """Record how it has ended, and describe a failure."""
        code = self.process.returncode
        records.write(self.run, "failed" if code else "done", self.identity)
        self.ask_to_end()
        self.wait()
        if not code:
            say(f"{self.run.name} is done: {progress(self.run.folder)}")
            return None
        lines = [line for line in self.last_lines.copy() if line]
        errors = [line for line in lines if ERROR_LINE.search(line)] or lines or ["It printed nothing."]
        failure = f"{self.run.name} failed with exit code {code}. Its log is {self.run.folder / LOG}"
        failure += "\n  " + hide(errors[-1], plain_words=True).strip("│ ")[:500]
        say(failure)
        return failure


def run_all(runs: list[Run], commands: dict[str, list[str]], slots: list[Slot], lock: int) -> list[str]:
    """Returns the failures. However it ends, no run goes on."""
    planned = {run.name: identity_of(run) for run in runs}
    waiting, free = deque(runs), deque(slots)
    jobs: list[Job] = []
    failures = []
    try:
        while waiting or jobs:
            while waiting and free:
                run = waiting.popleft()
                try:
                    jobs.append(Job(run, commands[run.name], free[0], lock))
                except RunError as error:  # as when its preset is being edited
                    failures.append(f"{run.name} could not start: {error}")
                    say(failures[-1])
                    continue
                free.popleft()
                for change in changes_between(planned[run.name], jobs[-1].identity):
                    say(f"warning: {run.name} differs from the runs before it: {change}")
            time.sleep(0.1)
            for job in list(jobs):
                if job.process.poll() is None:
                    job.show_progress()
                    continue
                jobs.remove(job)
                free.append(job.slot)
                if failure := job.finish():
                    failures.append(failure)
                if waiting or jobs:
                    say(f"Runs left: {len(waiting) + len(jobs)} of {len(runs)}")
    finally:
        for job in jobs:
            job.ask_to_end()
        for job in jobs:
            job.wait()
    return failures


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """A signal that is ignored stays so, as SIGHUP is under nohup."""

    def stop(number: int, _frame: object) -> NoReturn:
        with contextlib.suppress(OSError):  # after a hang-up there is no terminal
            os.write(2, f"\nStopped by {signal.Signals(number).name}. The same command goes on from here.\n".encode())
        sys.exit(128 + number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {number: signal.signal(number, stop) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

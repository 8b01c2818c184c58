"""mlflow and swanlab. Each has a thread of its own, so an outage holds no step up."""

import contextlib
import json
import os
import queue
import re
import threading
from pathlib import Path

from utils.config import settings
from utils.errors import import_extra
from utils.files import write_atomically
from utils.flags import RunFlags
from utils.job import say
from utils.lifetime import on_abort

CLOSE_SECONDS, ABORT_SECONDS = 60, 5  # the first is also the longest wait for the start


def _plain(name: str) -> str:
    """A metric's name, in the characters that both take."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))


class Tracker:
    def __init__(self, kind: str, folder: Path, args: RunFlags, run_id: str, first_step: int = 0) -> None:
        self.library = import_extra(kind, extra=kind)
        self.kind, self.folder, self.args, self.run_id = kind, folder, args, run_id
        self.first_step = first_step
        self.started = False
        self.tried_to_start = threading.Event()
        self.newest_file = folder / f"{kind}_{run_id}.step"  # the highest step that swanlab was given, by any start
        self.newest_before = int(self.newest_file.read_text()) if self.newest_file.exists() else -1
        self.steps: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self.logged = self.delivered = self.repeated = 0
        self.crashed = False
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()
        on_abort.append(self._crash)
        self.tried_to_start.wait(CLOSE_SECONDS)  # a crash in a step would leave a new store half set up

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.logged += 1
        self.steps.put((step, {_plain(name): float(value) for name, value in metrics.items()}))

    def close(self) -> None:
        on_abort.remove(self._crash)
        self.steps.put(None)
        self.thread.join(CLOSE_SECONDS)
        if missed := self.logged - self.delivered:
            say(f"warning: {self.kind} has missed {missed} of {self.logged} steps; metrics.jsonl has them all")
        if self.repeated:
            say(f"warning: swanlab keeps its earlier values of {self.repeated} steps that ran again after the resume")

    def _crash(self) -> str:
        self.crashed = True
        self.steps.put(None)
        self.thread.join(ABORT_SECONDS)
        return ""

    def _work(self) -> None:
        with contextlib.suppress(Exception):  # each step tries again, and says why it failed
            self._start()
        self.tried_to_start.set()
        was_working = True
        while item := self.steps.get():
            step, metrics = item
            try:
                if not self.started:
                    self._start()
                if self.kind == "mlflow":
                    self.library.log_metrics(metrics, step=step)
                elif step <= self.newest_before:  # its server drops these without a word
                    self.library.log(metrics, step=step)
                    self.repeated += 1
                else:
                    self.library.log(metrics, step=step)
                    write_atomically(self.newest_file, str(step))
                self.delivered += 1
                was_working = True
            except Exception as error:  # each back end has errors of its own
                if was_working:
                    say(f"warning: {self.kind} did not take step {step}, and the run goes on: {error}")
                was_working = False
        try:
            if self.started and self.kind == "mlflow":
                self.library.end_run("FAILED" if self.crashed else "FINISHED")
            elif self.started:
                self.library.finish(state="crashed" if self.crashed else "success")
        except Exception as error:
            say(f"warning: {self.kind} was not told that the run has ended: {error}")

    def _start(self) -> None:
        project = re.sub(r"[^A-Za-z0-9_.+-]", "_", self.args.project)  # swanlab's rule
        name = self.args.run_name or self.folder.name
        if self.kind == "swanlab":
            self._start_swanlab(project, name)
        else:
            self._start_mlflow(project, name)
        self.started = True

    def _start_swanlab(self, project: str, name: str) -> None:
        # By default it would also upload the console, the command, the git remote and the list of packages.
        probe = {"runtime": False, "git": False, "requirements": False}
        private = self.library.Settings(terminal={"proxy_type": "none"}, probe=probe)
        options = {"id": self.run_id, "resume": "allow", "log_dir": str(self.folder / "swanlab")}
        self.library.init(project=project, name=name, config=settings(self.args), settings=private, **options)

    def _start_mlflow(self, project: str, name: str) -> None:
        id_file = self.folder / f"mlflow_{self.run_id}.txt"  # mlflow chooses its own id
        known_id = id_file.read_text() if id_file.exists() else None
        self.library.end_run("FAILED")  # of a start that was broken off
        self.library.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", project))
        run = self.library.start_run(run_id=known_id, run_name=name)
        write_atomically(id_file, run.info.run_id)
        # mlflow refuses to change a parameter, so a resume's other flags go into a tag.
        flags, recorded = settings(self.args), run.data.params
        self.library.log_params({flag: value for flag, value in flags.items() if flag not in recorded})
        if recorded:
            changed = {flag: value for flag, value in flags.items() if str(value) != recorded.get(flag, str(value))}
            self.library.set_tag(f"flags_from_step_{self.first_step}", json.dumps(changed))

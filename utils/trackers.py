"""mlflow and swanlab. Each has a thread of its own, so an outage holds no step up."""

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

CLOSE_SECONDS, ABORT_SECONDS = 60, 5


def _plain(name: str) -> str:
    """A metric's name, in the characters that both take."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))


class Tracker:
    def __init__(self, kind: str, folder: Path, args: RunFlags, run_id: str) -> None:
        self.library = import_extra(kind, extra=kind)
        self.kind, self.folder, self.args, self.run_id = kind, folder, args, run_id
        self.started = False
        self.steps: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self.logged = self.delivered = 0
        self.crashed = False
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()
        on_abort.append(self._crash)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.logged += 1
        self.steps.put((step, {_plain(name): float(value) for name, value in metrics.items()}))

    def close(self) -> None:
        on_abort.remove(self._crash)
        self.steps.put(None)
        self.thread.join(CLOSE_SECONDS)
        if missed := self.logged - self.delivered:
            say(f"warning: {self.kind} has missed {missed} of {self.logged} steps; metrics.jsonl has them all")

    def _crash(self) -> str:
        self.crashed = True
        self.steps.put(None)
        self.thread.join(ABORT_SECONDS)
        return ""

    def _work(self) -> None:
        was_working = True
        while item := self.steps.get():
            step, metrics = item
            try:
                if not self.started:
                    self._start()
                    self.started = True
                if self.kind == "mlflow":
                    self.library.log_metrics(metrics, step=step)
                else:
                    self.library.log(metrics, step=step)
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
            options = {"id": self.run_id, "resume": "allow", "log_dir": str(self.folder / "swanlab")}
            self.library.init(project=project, name=name, config=settings(self.args), **options)
            return
        id_file = self.folder / f"mlflow_{self.run_id}.txt"  # mlflow chooses its own id
        known_id = id_file.read_text() if id_file.exists() else None
        self.library.end_run("FAILED")  # of a start that was broken off
        self.library.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", project))
        run = self.library.start_run(run_id=known_id, run_name=name)
        write_atomically(id_file, run.info.run_id)
        if not known_id:  # mlflow refuses to change a parameter
            self.library.log_params(settings(self.args))

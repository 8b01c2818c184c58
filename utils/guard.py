"""A process beside the run, which a task that holds the GIL cannot hold up. `lifetime.py` starts it.

On a signal, a missed deadline or the launcher's death, it tells the run to end, and kills a run that does not answer.
However the run ends, it then ends the processes that the run has started.
"""

import contextlib
import ctypes
import json
import math
import os
import signal
import sys
import threading
import time

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SHOW_STACK = signal.SIGURG  # the thread that gets it prints its stack, which needs no GIL
ANSWER_SECONDS = 2  # the launcher kills a run 5 s after a signal
CLEAN_UP_SECONDS = 30
Cause = tuple[str, int]  # the last message, and the exit code


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


class Guard:
    def __init__(self, run: int, launcher: int, mark: str) -> None:
        """`launcher` is 0 where there is none. The run's descendants inherit the environment variable `mark`."""
        self.run, self.mark = psutil.Process(run), mark
        self.launcher = psutil.Process(launcher) if launcher else None
        self.deadlines: dict[int, tuple[float, Cause]] = {}
        self.children: list[psutil.Process] = []  # a fork, or a child with an environment of its own, has no mark
        self.news = threading.Event()
        self.answered = threading.Event()

    def listen_to_the_run(self) -> None:
        for line in sys.stdin:
            kind, *values = json.loads(line)
            if kind == "deadline":
                number, due, message = values
                self.deadlines[number] = (due, (message, 1))
            elif kind == "met":
                del self.deadlines[values[0]]
            elif kind == "child":
                with contextlib.suppress(psutil.Error):
                    self.children = [*filter(is_alive, self.children), psutil.Process(values[0])]
            elif kind == "ending":
                self.answered.set()
            self.news.set()
        self.answered.set()
        self.news.set()

    def listen_to_its_signals(self, descriptor: int) -> None:
        while received := os.read(descriptor, 1):
            if (number := received[0]) in STOP_SIGNALS:
                self.deadlines[-1] = (0, (f"Stopped by {signal.Signals(number).name}.", 128 + number))
                self.news.set()

    def wait_for_a_cause(self) -> Cause | None:
        """None where the run has ended by itself."""
        while is_alive(self.run):
            if self.launcher and not is_alive(self.launcher):
                return "error: the launcher is gone", 1
            self.news.clear()
            due, cause = min(self.deadlines.copy().values(), default=(math.inf, None))
            if due <= time.monotonic():
                return cause
            self.news.wait(min(due - time.monotonic(), 0.2))
        return None

    def end_the_run(self, cause: Cause) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), json.dumps(cause).encode() + b"\n")
        if self.answered.wait(ANSWER_SECONDS):
            give_up = time.monotonic() + CLEAN_UP_SECONDS
            while is_alive(self.run) and time.monotonic() < give_up:
                time.sleep(0.05)
        else:
            print(f"\n{cause[0]}\nThe run does not answer, since this code holds the GIL:", file=sys.stderr, flush=True)
            self.show_busiest_thread()
        self.children += family(self.run)
        self.run.kill()

    def show_busiest_thread(self) -> None:
        before = {thread.id: thread.user_time for thread in self.run.threads()}
        time.sleep(0.3)
        busiest = max(self.run.threads(), key=lambda thread: thread.user_time - before.get(thread.id, 0))
        if sys.platform == "linux":
            ctypes.CDLL(None).tgkill(self.run.pid, busiest.id, SHOW_STACK)
        else:
            self.run.send_signal(SHOW_STACK)
        time.sleep(0.3)

    def end_the_children(self) -> None:
        marked = [one for one in psutil.process_iter(["environ"]) if self.mark in (one.info["environ"] or {})]
        left = {member for process in marked + self.children for member in family(process)}
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            give_up = time.monotonic() + ANSWER_SECONDS
            while any(map(is_alive, left)) and time.monotonic() < give_up:
                time.sleep(0.05)


def main(run: int, launcher: int, mark: str, signals: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    guard = Guard(run, launcher, mark)
    if os.fork():  # as no child of the run, it survives whoever kills the run with all its descendants
        return
    threading.Thread(target=guard.listen_to_the_run, daemon=True).start()
    threading.Thread(target=guard.listen_to_its_signals, args=(signals,), daemon=True).start()
    try:
        if cause := guard.wait_for_a_cause():
            with contextlib.suppress(psutil.NoSuchProcess):
                guard.end_the_run(cause)
    finally:
        guard.end_the_children()
    os._exit(0)  # a thread may still be reading


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

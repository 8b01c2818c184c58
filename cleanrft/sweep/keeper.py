"""A process between the sweep and one run. It ends the run when its own input closes, as a dead sweep's pipe does.

It leads a session of its own, so what a terminal or a kill sends to the sweep's group does not reach it.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import psutil

SECONDS_TO_END = 15


def end_everything(launcher: subprocess.Popen[bytes]) -> None:
    family = psutil.Process().children(recursive=True)  # several ranks have sessions of their own
    os.killpg(0, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        launcher.wait(SECONDS_TO_END)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    os.killpg(0, signal.SIGKILL)  # this process too, so a run that was stopped never counts as done


def main(cores: list[int], command: list[str]) -> None:
    stop = threading.Event()

    def wait_for_the_sweep() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    if cores:
        os.sched_setaffinity(0, cores)
    threading.Thread(target=wait_for_the_sweep, daemon=True).start()
    launcher = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)  # it holds the runs' lock too
    while not stop.is_set():
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = launcher.wait(0.1)
            if not stop.is_set():
                sys.exit(code if code >= 0 else 128 - code)
    end_everything(launcher)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])

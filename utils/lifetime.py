"""A recipe as a program: it ends promptly and with a cause, on an error, a signal or a missed deadline."""

import contextlib
import io
import os
import select
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch.distributed as dist
import transformers

from utils import job
from utils.errors import RunError
from utils.job import printable

on_abort: list[Callable[[], str]] = []  # each cleans something up and returns lines for the last message
_aborting = threading.Lock()
_threads_may_be_stuck = threading.Event()
EXIT_SECONDS = 10
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def abort(message: str, code: int = 1) -> NoReturn:
    """End the process from any thread, even while the main one is stuck in a collective."""
    _aborting.acquire()  # never released: the first cause is the one reported
    try:
        reports = [clean_up() for clean_up in reversed(on_abort)]
        if message:
            lines = [message] + [report for report in reports if report]
            print("\n" + printable("\n".join(lines)), file=sys.stderr, flush=True)
    finally:
        os._exit(code)


@contextlib.contextmanager
def deadline(seconds: float, what: str, flag: str) -> Iterator[None]:
    timer = threading.Timer(seconds, abort, [f"error: {what} took more than {seconds:g} s ({flag})"])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def expect_stuck_threads() -> None:
    """At exit Python waits for most threads, and a hung tool may have started some. From now on, that wait is short."""
    _threads_may_be_stuck.set()


def _spare_forked_children() -> None:
    """A child would inherit our handlers and wake-up descriptor, so a signal meant for it would end the run."""

    def block() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # one may reach the child before `reset` has run

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def reset() -> None:
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


def _watch_signals_and_launcher() -> None:
    """Python runs signal handlers only between the main thread's bytecodes, so a thread waits for them instead."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    _spare_forked_children()
    # Without a launcher the parent is a shell, and a run under nohup must outlive it.
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    parent = os.getppid()

    def watch() -> None:
        while not launched or os.getppid() == parent:
            ready, _, _ = select.select([signals], [], [], 0.5)
            if not ready:
                continue
            number = os.read(signals, 1)[0]
            if number in STOP_SIGNALS:
                message = f"Stopped by {signal.Signals(number).name}." if job.RANK == 0 else ""
                abort(message, 128 + number)
        abort("error: the launcher is gone")

    threading.Thread(target=watch, daemon=True).start()


def _leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def run_program(main: Callable[[], object]) -> None:
    _watch_signals_and_launcher()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may not be UTF-8
    transformers.logging.disable_progress_bar()
    # At exit the newest finalizer runs first, and that of a colocated vLLM needs the process groups.
    weakref.finalize(run_program, _leave_ranks)
    try:
        main()
    except RunError as error:
        if job.RANK > 0:
            time.sleep(10)  # rank 0 usually has the same message, and the launcher ends us once it has printed it
        abort(f"error: {error}")
    except BrokenPipeError:  # as in `--inspect | head`
        abort("Stopped: the output was closed.", 128 + signal.SIGPIPE)
    except SystemExit:
        raise
    except BaseException:
        abort(f"error on rank {job.RANK}:\n{traceback.format_exc()}")
    if dist.is_initialized():
        dist.barrier()
    if _threads_may_be_stuck.is_set():
        sys.stdout.flush()
        timer = threading.Timer(EXIT_SECONDS, abort, ["", 0])
        timer.daemon = True
        timer.start()

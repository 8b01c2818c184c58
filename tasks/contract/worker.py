"""Where a task's own code runs: plain code on its episode's thread, and coroutines on a loop that episodes share."""

import asyncio
import bdb
import contextlib
import ctypes
import functools
import inspect
import itertools
import math
import multiprocessing.process
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Self, TypeVar

import psutil

from runtime.engine.scheduler import LoopThread
from utils import guard, lifetime
from utils.episodes import Episode, TaskError
from utils.errors import RunError
from utils.flags import EpisodeFlags

T = TypeVar("T")
Outcome = asyncio.Future[Any]  # of a call: its result, or a `TaskError` as a value
END_SECONDS = 2  # for interrupted code to end, and for the shared loop to show that it is not blocked
CLOSE_SECONDS = 10  # the least that `close()` gets


class Abandoned(BaseException):
    """Raised inside code whose episode is over. `except Exception` lets it pass."""


def attempt(function: Callable[[], Any]) -> Any:
    """The result, or a `TaskError`: asyncio would act on a SystemExit or a CancelledError that passed through it."""
    try:
        return function()
    except BaseException as error:
        return _as_task_error(error)


async def attempt_async(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except BaseException as error:
        return _as_task_error(error)


def _as_task_error(error: BaseException) -> TaskError:
    if isinstance(error, bdb.BdbQuit):
        lifetime.abort("Stopped in the debugger. With --debug, episodes play one at a time, and without time limits.")
    return TaskError(error)


def unwrapped(result: Any) -> Any:
    if isinstance(result, TaskError):
        raise result
    return result


@contextlib.contextmanager
def outside_the_loop() -> Iterator[None]:
    """For plain code of the task that a coroutine of ours calls directly. It may then use `asyncio.run`."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)


class Worker:
    """Runs the task's code for one episode, within the episode's time. As a block, it records a failure, and closes."""

    def __init__(self, episode: Episode, args: EpisodeFlags, inline: bool = False) -> None:
        """`inline` code runs in the caller's thread, where no limit can hold. A debugger then shows the caller."""
        self.episode, self.inline = episode, inline
        self.seconds = self.seconds_left = math.inf if args.debug else args.rollout_timeout or math.inf
        self.jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None
        self.busy: dict[Future[Any], _Thread | _Coroutine] = {}  # what has been started, by its outcome
        self.newest: Future[Any] | None = None  # the outcome of the last call
        self.abandoned: dict[Future[Any], _Thread | _Coroutine] = {}
        self.release: Callable[[], None] = lambda: None  # lets go of code that waits for us
        self.own_close: Callable[[], Any] | None = None
        self.awaits_grade = False  # that of the episode's group
        self.stays_open = False  # after a block that did not fail

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, TaskError):
            self.episode.fail(error.cause)
        if error or not self.stays_open:
            await self.close()
        _refuse_alarms()

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """A plain or async function of the task. Raises a `TaskError` if it raises, or if the time runs out."""
        bound = functools.partial(function, *arguments, **options)
        if self.inline:
            return unwrapped(_call_here(bound))
        result = unwrapped(await self.within_time(asyncio.shield(self.start(bound))))
        if inspect.isawaitable(result):
            outcome = await self.start_coroutine(result)
            result = unwrapped(await self.within_time(asyncio.shield(outcome)))
        return result

    def start(self, function: Callable[[], Any]) -> Outcome:
        if self.jobs is None:
            self.jobs = queue.SimpleQueue()
            self.thread = _Thread(functools.partial(_serve, self.jobs))
        self.newest = Future()
        self.busy[self.newest] = self.thread
        self.jobs.put((function, self.newest))
        return asyncio.wrap_future(self.newest)

    async def start_coroutine(self, awaitable: Awaitable[Any]) -> Outcome:
        """The wait for the shared loop is another episode's doing, and does not count as this one's time."""
        coroutine = _Coroutine(awaitable, self.busy)
        await coroutine.begin(patience=self.seconds)
        self.newest = coroutine.outcome
        self.busy[self.newest] = coroutine
        return asyncio.wrap_future(self.newest)

    async def within_time(self, awaitable: Awaitable[T]) -> T:
        before = time.monotonic()
        try:
            async with asyncio.timeout(self.seconds_left):
                return await awaitable
        except TimeoutError:
            overdue = TimeoutError(f"the episode's own code took more than {self.seconds:g} s (--rollout-timeout)")
            for work in _unfinished(self.busy).values():
                overdue.add_note("It was in:\n" + "".join(traceback.StackSummary.extract(work.frames()).format()))
            raise TaskError(overdue, overdue=True) from None
        finally:
            self.seconds_left -= time.monotonic() - before

    async def interrupt(self) -> None:
        """End the call that still runs, with its threads. If the episode's thread is stuck, later calls get a new one.

        What a finished call has left running may serve other episodes, and stays.
        """
        is_running = self.newest and not self.newest.done() and self.newest not in self.abandoned
        unfinished = _unfinished(self.busy) if is_running else {}
        for work in unfinished.values():
            work.interrupt()
        self.release()
        if not unfinished:
            return
        self.abandoned |= unfinished
        if any(isinstance(work, _Coroutine) for work in unfinished.values()):
            await _Coroutine(asyncio.sleep(0), {}).begin(patience=END_SECONDS)  # replaces a loop that it has blocked
        await self._let_end()
        if self.jobs and self.thread in _unfinished(self.abandoned).values():
            self.jobs.put(None)
            self.jobs = None

    async def _let_end(self) -> None:
        if unfinished := _unfinished(self.abandoned):
            ended = asyncio.gather(*map(asyncio.wrap_future, unfinished), return_exceptions=True)
            await asyncio.wait([ended], timeout=END_SECONDS)

    async def close(self) -> None:
        await self.interrupt()
        self.seconds_left = max(self.seconds_left, CLOSE_SECONDS)
        try:
            if self.own_close:
                await self.call(self.own_close)
                await self._let_end()  # it may have freed what was stuck
        except TaskError as error:
            if "error" not in self.episode.info:
                self.episode.fail(error.cause)
            await self.interrupt()
        if self.jobs:
            self.jobs.put(None)
        if _unfinished(self.abandoned):
            self.episode.info["hung"] = True


def _unfinished(started: dict[Future[Any], T]) -> dict[Future[Any], T]:
    return {outcome: work for outcome, work in started.copy().items() if not outcome.done()}


def _serve(jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    while job := jobs.get():
        function, outcome = job
        outcome.set_result(attempt(function))


def _call_here(function: Callable[[], Any]) -> Any:
    with outside_the_loop():
        result = attempt(function)
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(attempt_async(result), _shared_loop().loop).result()
    return result


def _raise_in(thread: threading.Thread) -> None:
    """It takes effect at the thread's next line of Python, so a process that the thread waits for is killed."""
    waiting_for = [frame.f_locals.get("self") for frame, _ in _frames(thread)]
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Abandoned))
    for child in waiting_for:
        if isinstance(child, subprocess.Popen | multiprocessing.process.BaseProcess) and getattr(child, "pid", None):
            with contextlib.suppress(psutil.Error):
                for process in reversed(guard.family(psutil.Process(child.pid))):
                    process.kill()


def _frames(thread: threading.Thread) -> list[Any]:
    """Those of the task's code, the outermost first, each with its line."""
    innermost = sys._current_frames().get(thread.ident or 0)
    stack = traceback.walk_stack(innermost) if innermost else []
    return list(itertools.takewhile(lambda entry: entry[0].f_code.co_filename != __file__, stack))[::-1]


class _Thread(threading.Thread):
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__(target=attempt, args=(function,), daemon=True)  # an interrupt may come just after its call
        self.start()

    def frames(self) -> list[Any]:
        return _frames(self)

    def interrupt(self) -> None:
        _raise_in(self)


# ---- Coroutines ----

_busy: ContextVar[dict[Future[Any], Any]] = ContextVar("busy")  # that of the worker whose coroutine is running


class _ThreadForEachCall(ThreadPoolExecutor):
    """For `asyncio.to_thread`, whose own pool is small, and would keep a hung thread from its episode's account."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(function(*arguments, **options))
            except BaseException as error:
                outcome.set_exception(error)

        _busy.get({})[outcome] = _Thread(run)
        return outcome


class _SharedLoop(LoopThread):
    def __init__(self) -> None:
        super().__init__("tasks")
        self.loop.set_default_executor(_ThreadForEachCall())
        self.unstarted: set[Future[None]] = set()

    def replace(self) -> None:
        """Coroutines that have begun here cannot move. They go on if the blocking call ever returns."""
        if self is _shared_loop():
            _shared_loop.cache_clear()
            for started in list(self.unstarted):
                started.cancel()
            _raise_in(self)
            asyncio.run_coroutine_threadsafe(self._retire(), self.loop)

    async def _retire(self) -> None:
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        self.retired = True
        self.loop.stop()


_shared_loop = functools.cache(_SharedLoop)


class _Coroutine:
    def __init__(self, awaitable: Awaitable[Any], busy: dict[Future[Any], Any]) -> None:
        self.awaitable, self.busy = awaitable, busy
        self.outcome: Future[Any] = Future()

    async def begin(self, patience: float) -> None:
        """A loop that does not start it within that many seconds is blocked."""
        while True:
            self.host = _shared_loop()
            started: Future[None] = Future()
            self.host.unstarted.add(started)
            self.handle = asyncio.run_coroutine_threadsafe(self._run(started), self.host.loop)
            await asyncio.wait([asyncio.wrap_future(started)], timeout=patience)
            self.host.unstarted.remove(started)
            if not started.cancel():
                return
            self.host.replace()

    async def _run(self, started: Future[None]) -> None:
        if started.set_running_or_notify_cancel():
            started.set_result(None)
            _busy.set(self.busy)
            self.outcome.set_result(await attempt_async(self.awaitable))

    def frames(self) -> list[Any]:
        frame = getattr(self.awaitable, "cr_frame", None)
        return [(frame, frame.f_lineno)] if frame else []

    def interrupt(self) -> None:
        self.handle.cancel()


# ---- Alarms ----

_alarms: list[str] = []  # where one was set outside the main thread


def _noticing(function: Callable[..., Any], sets_alarm: Callable[..., object]) -> Callable[..., Any]:
    @functools.wraps(function)
    def noticed(*arguments: Any) -> Any:
        if threading.current_thread() is not threading.main_thread() and sets_alarm(*arguments):
            _alarms.append("".join(traceback.format_stack(limit=5)[:-1]))
            raise Abandoned
        return function(*arguments)

    return noticed


# An alarm cannot work in a thread. A task's own `except` would hide that, and give every episode a reward of 0.
signal.signal = _noticing(signal.signal, lambda number, _: number == signal.SIGALRM)
signal.alarm = _noticing(signal.alarm, lambda seconds: seconds)
signal.setitimer = _noticing(signal.setitimer, lambda _, seconds, *__: seconds)


def _refuse_alarms() -> None:
    if _alarms:
        place = _alarms[0]
        _alarms.clear()
        raise RunError(
            "the task sets an alarm signal, as math-verify does for its time limits, and signals work only in the "
            f"main thread. Grade in `grade_group`, which runs there, or turn that time limit off. It is in:\n{place}"
        )

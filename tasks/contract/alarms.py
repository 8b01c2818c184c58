"""Alarm signals work only in the main thread. Code that sets one elsewhere is stopped there, before it can go wrong.

Left alone it would get an error, which a grader's own `except` turns into a reward of 0 for every episode.
"""

import functools
import signal
import threading
import traceback
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from utils.errors import RunError

_alarmed: set[Hashable] = set()  # the names of code that has set an alarm, and now runs in the main thread at once
_refused: list[str] = []  # where other code has set one


class Abandoned(BaseException):
    """Raised inside code that must not go on. `except Exception` lets it pass."""


@dataclass(eq=False)
class OwnCall:
    """Of a function of the task."""

    function: Callable[[], Any]
    name: Hashable = None  # of code that may be begun again in the main thread
    moved: bool = False  # it has been stopped for that

    def __call__(self) -> Any:
        current_call.set(self)
        return self.function()

    @property
    def sets_alarms(self) -> bool:
        return self.name in _alarmed


current_call: ContextVar[OwnCall | None] = ContextVar("call", default=None)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def may_run_twice(name: Hashable) -> None:
    """The running method or tool may be begun again if it sets an alarm. All calls of that `name` then move."""
    if call := current_call.get():
        call.name = name
        if call.sets_alarms and not _is_main_thread():
            _stop()


def _stop() -> None:
    call = current_call.get()
    if call and call.name:
        _alarmed.add(call.name)
        call.moved = True
    else:
        refuse("".join(traceback.format_stack(limit=6)[:-2]))
    raise Abandoned


def refuse(place: str) -> None:
    _refused.append(place)


def require_none_refused() -> None:
    if _refused:
        place = _refused[0]
        _refused.clear()
        raise RunError(
            "the task sets an alarm signal, as math-verify does for its time limits, and signals work only in the main "
            "thread. `reward()` and `grade_group` are moved there, but not threads that they start. To have a tool or "
            f"`step` moved, begin it with `tasks.contract.may_run_twice(NAME)`. The alarm is in:\n{place}"
        )


def _noticing(function: Callable[..., Any], sets_alarm: Callable[..., object], otherwise: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def noticed(*arguments: Any, **named: Any) -> Any:
        if _is_main_thread():
            return function(*arguments, **named)
        if sets_alarm(*arguments, **named):
            _stop()
        return otherwise(*arguments, **named)

    return noticed


# A thread that clears its alarm must not clear the main thread's.
signal.signal = _noticing(signal.signal, lambda signalnum, handler: signalnum == signal.SIGALRM, signal.signal)
signal.alarm = _noticing(signal.alarm, lambda seconds: seconds, lambda _: 0)
signal.setitimer = _noticing(signal.setitimer, lambda _, seconds, *__: seconds, lambda *_: (0.0, 0.0))

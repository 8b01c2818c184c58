"""What the adapters share: finding a user's functions by name, and trying them before any weights load."""

import inspect
import pkgutil
import re
from typing import Any

from tasks.contract import Loader, Task
from utils.config import ROOT, validate
from utils.errors import RunError, require

TRIAL_REPLY = "The answer is 1."
OUR_FRAMES = re.compile(rf'  File "{re.escape(str(ROOT))}/(tasks|utils)/.*\n(    .*\n)*')  # in a traceback


def find(loader: Loader, name: Any, default: str) -> Any:
    """`FILE.py:NAME` or `MODULE:NAME`. A file or a module alone stands for its member `default`."""
    require(isinstance(name, str), f"--task-args: {name!r} is neither FILE.py:NAME nor MODULE:NAME")
    place, _, member = name.partition(":")
    try:
        module = loader.module(place) if place.endswith(".py") else pkgutil.resolve_name(place)
    except (ImportError, AttributeError, ValueError) as error:
        raise RunError(f"--task-args: {name} is no .py file, and could not be imported: {error}") from error
    if not member and not inspect.ismodule(module):  # MODULE.NAME
        return module
    member = member or default
    others = [one for one in dir(module) if not one.startswith("_") and callable(getattr(module, one))]
    require(hasattr(module, member), f"--task-args: {place} has no `{member}`; name one of {', '.join(others)}")
    return getattr(module, member)


def read_threshold(value: Any) -> float:
    """The least score of a right episode. YAML reads 1e-3 as text."""
    return validate(float, value, "--task-args threshold")


def try_a_reply(task: Task) -> None:
    """Code that raises on a wrong answer would also stop its own library's trainer."""
    episode = task.play_written(lambda _: [TRIAL_REPLY], graded=True)
    if "traceback" in episode.info:
        cause = OUR_FRAMES.sub("", episode.info["traceback"]).partition("\n")[2].rstrip()
        raise RunError(f"the reply {TRIAL_REPLY!r} to a row could not be graded:\n{cause}")


async def awaited(result: Any) -> Any:
    """The result of a function that may be async."""
    return await result if inspect.isawaitable(result) else result

"""An environment that draws its problem from Python's or NumPy's global generator gets one of its own for that.

All threads share the global ones. Seeding those would need a lock, under which slow environments start one by one.
"""

import functools
import random
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from utils.seeds import derive_seed

T = TypeVar("T")
_own: ContextVar[dict[type, Any] | None] = ContextVar("own", default=None)  # the generators, by their type


class Draws:
    def __init__(self, seed: object) -> None:
        """Without a seed, the global generators are used."""
        self.generators = None
        if seed is not None:
            number = derive_seed(seed)
            generators = random.Random(number), np.random.RandomState(number % 2**32)
            self.generators = {type(generator): generator for generator in generators}

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        before = _own.set(self.generators)
        try:
            return function(*arguments)
        finally:
            _own.reset(before)


def _redirected(shared_method: Any) -> Any:
    @functools.wraps(shared_method)
    def method(shared: Any, *arguments: Any, **options: Any) -> Any:
        generators = _own.get()
        generator = generators[type(shared)] if generators else shared
        return getattr(generator, shared_method.__name__)(*arguments, **options)

    return types.MethodType(method, shared_method.__self__)


for _module, _kind in ((random, random.Random), (np.random, np.random.RandomState)):
    for _name, _member in list(vars(_module).items()):
        if isinstance(getattr(_member, "__self__", None), _kind):
            setattr(_module, _name, _redirected(_member))
# These three are functions that call NumPy's global generator, and no methods of it.
_numpy = vars(np.random)
_numpy["sample"] = _numpy["ranf"] = _numpy["random_sample"]
_numpy["seed"] = _redirected(_numpy["random_sample"].__self__.seed)

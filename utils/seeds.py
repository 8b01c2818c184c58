"""All that is random follows from the seed and a position, so a checkpoint has no generator to save."""

import contextlib
import functools
import hashlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

_drawing = threading.RLock()


def derive_seed(*parts: object) -> int:
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1  # fits a signed 64-bit integer


def seed_everything(*parts: object) -> None:
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextlib.contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """The block draws from Python's and NumPy's global generators under its own seed, one thread at a time."""
    with _drawing:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(derive_seed(*parts))
        np.random.seed(derive_seed(*parts) % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@functools.lru_cache(maxsize=8)
def _epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed("order", seed, epoch)).permutation(size)


def shuffled_index(position: int, size: int, seed: int) -> int:
    """The item at `position` of an endless stream that is shuffled anew each epoch."""
    epoch, offset = divmod(position, size)
    return int(_epoch_order(size, seed, epoch)[offset])

"""This process's place among the ranks, and what they exchange."""

import functools
import os
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from utils.errors import require

T = TypeVar("T")
RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
LOCAL_WORLD_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
DEVICE = torch.device("cuda", LOCAL_RANK) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors; torch reads it at its first one


def join_ranks(timeout: float, core_share: float = 1.0) -> None:
    """Start torch.distributed, for one process too, so that there is one code path."""
    from utils import console, cpu  # both import this module

    if _drop_launchers_fsdp_settings():
        console.say("note: the FSDP settings of the accelerate config are not used; the recipe's flags set up FSDP")
    cpu.use_cores(core_share)
    cpu.tidy_heap()
    if DEVICE.type == "cuda":
        require(torch.cuda.device_count() >= LOCAL_WORLD_SIZE, f"{LOCAL_WORLD_SIZE} ranks need a GPU each")
        torch.cuda.set_device(DEVICE)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if DEVICE.type == "cuda" else "gloo"
        store = dist.HashStore() if WORLD_SIZE == 1 else None
        dist.init_process_group(backend, None, timedelta(seconds=timeout), WORLD_SIZE, RANK, store)
    for name in ("RANK", "LOCAL_RANK"):  # vLLM reads these
        os.environ.setdefault(name, "0")


def _drop_launchers_fsdp_settings() -> bool:
    """With these set, transformers loads zeros on all ranks but the first, and expects accelerate to send the rest."""
    names = [name for name in os.environ if name.startswith(("FSDP_", "ACCELERATE_USE_FSDP"))]
    for name in names:
        del os.environ[name]
    return bool(names)


@functools.cache
def device_mesh(replicas: int = 1) -> DeviceMesh:
    """Weights are sharded over all ranks, or within each of several replicas (HSDP)."""
    if replicas == 1:
        return init_device_mesh(DEVICE.type, (WORLD_SIZE,))
    return init_device_mesh(DEVICE.type, (replicas, WORLD_SIZE // replicas), mesh_dim_names=("replicate", "shard"))


def gather(items: list[T]) -> list[T]:
    """Every rank's items, in rank order, on every rank.

    An all-gather would pad each rank's share to the largest. With servers the first rank holds the whole batch, so each
    would receive it once for every rank.
    """
    if WORLD_SIZE == 1:
        return list(items)
    gathered: list[T] = []
    for source, count in enumerate(_all_gather(len(items))):
        if count:
            share = [items if source == RANK else []]
            dist.broadcast_object_list(share, src=source)
            gathered += share[0]
    return gathered


def _all_gather(small: T) -> list[T]:
    shares = [small] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(shares, small)
    return shares


def sum_over_ranks(values: dict[str, float]) -> dict[str, float]:
    shares = _all_gather(values)
    return {name: sum(share[name] for share in shares) for name in values}

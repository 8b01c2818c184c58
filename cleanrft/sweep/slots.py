"""Dividing the machine among the runs that go at once: cores, GPUs, ranks and ports."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate.commands.launch import launch_command_parser

from cleanrft.__main__ import LAUNCHER
from cleanrft.sweep.grid import Flags, Run
from utils.errors import require
from utils.job import say


@dataclass
class Slot:
    cores: list[int]  # none: all that the sweep has
    gpus: list[str]

    def environment(self) -> dict[str, str]:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        if self.cores:
            environment.pop("OMP_NUM_THREADS", None)  # a run then takes a thread for each of its cores
        if self.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        return environment


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.replace(" ", "").split(",")[:count] if chosen else [str(index) for index in range(count)]


def usable_cores(jobs: int) -> list[int]:
    """One thread of each physical core, where that gives each run one. A run starts a thread for each that it gets."""
    require(hasattr(os, "sched_getaffinity"), "--jobs above 1 needs Linux, which can keep a run to its own cores")
    logical = sorted(os.sched_getaffinity(0))
    physical: dict[str, int] = {}
    for core in logical:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        physical.setdefault(siblings.read_text() if siblings.exists() else str(core), core)
    return list(physical.values()) if len(physical) >= jobs else logical


def divide_machine(jobs: int | None, gpus_per_run: int | None) -> list[Slot]:
    """The shares are equal, and the same however many runs are left: on a CPU, the threads decide the rounding."""
    gpus = visible_gpus()
    if jobs is None:
        jobs = max(1, len(gpus) // gpus_per_run) if gpus_per_run else 1
    if gpus_per_run is None:
        gpus_per_run = max(1, len(gpus) // jobs) if gpus else 0
    needed = jobs * gpus_per_run
    require(needed <= len(gpus), f"--jobs {jobs} with --gpus-per-run {gpus_per_run} needs {needed} GPUs of {len(gpus)}")
    if jobs == 1:
        return [Slot([], gpus[:gpus_per_run])]

    cores = usable_cores(jobs)
    require(jobs <= len(cores), f"--jobs {jobs} needs as many cores, and this process may use {len(cores)}")
    if "OMP_NUM_THREADS" in os.environ:
        say("note: OMP_NUM_THREADS is not passed on, since each run takes its own share of the cores")
    cores_per_run = len(cores) // jobs
    slots = []
    for job in range(jobs):
        own_cores = cores[job * cores_per_run : (job + 1) * cores_per_run]
        own_gpus = gpus[job * gpus_per_run : (job + 1) * gpus_per_run]
        slots.append(Slot(own_cores, own_gpus))
    return slots


def _value(flags: Flags, name: str) -> str | None:
    """None where the flag is not given, or is empty."""
    word = (flags.get(name) or ["None"])[0]
    return None if word == "None" else word


def _count(flags: Flags, name: str) -> int:
    word = _value(flags, name) or "1"
    require(word.isdecimal(), f"--{name} takes a whole number, not {word!r}")
    return int(word)


def server_gpus(flags: Flags) -> int:
    """Those that a run's vLLM servers take, after those of its trainer ranks."""
    taken = 0
    if _value(flags, "rollout") == "server" and not _value(flags, "server-url"):
        taken += _count(flags, "num-engines") * _count(flags, "tensor-parallel-size")
    if _value(flags, "judge-model") and not _value(flags, "judge-url"):
        taken += _count(flags, "judge-tensor-parallel-size")
    return taken


class Launcher:
    """The user's flags of `accelerate launch`, and those that a sweep adds."""

    def __init__(self, words: list[str]) -> None:
        self.words = words
        self.given, unknown = launch_command_parser().parse_known_args([*words, "script.py"])
        problem = "before the recipe stand only the flags of accelerate launch, which takes no "
        require(not unknown, problem + " ".join(unknown))
        require(not self.given.training_script_args, problem + self.given.training_script)

    def flags(self, run: Run, gpus: int | None) -> list[str]:
        """With a rank for each of the run's GPUs that its servers leave, unless the user says how many."""
        if not gpus or self.given.num_processes:
            return self.words
        taken = server_gpus(run.flags())
        require(taken < gpus, f"the servers of {run.name} take {taken} GPUs: give --gpus-per-run {taken + 1} or more")
        ranks = gpus - taken
        is_distributed = self.given.multi_gpu or self.given.use_fsdp
        multi_gpu = ["--multi_gpu"] if ranks > 1 and not is_distributed else []
        return [*self.words, *multi_gpu, "--num_processes", str(ranks)]

    def command(self, run: Run, slots: list[Slot]) -> list[str]:
        """For any of this machine's slots. What is added beats the launcher's config file."""
        gpus = len(slots[0].gpus)
        words = [*LAUNCHER, *self.flags(run, gpus)]
        if gpus:
            require(not self.given.gpu_ids, "a sweep takes no --gpu_ids: choose its GPUs with CUDA_VISIBLE_DEVICES")
            words += ["--gpu_ids", "all"]
        if len(slots) > 1:
            flags = run.flags()
            fixes_a_port = self.given.main_process_port or _value(flags, "server-port") not in (None, "0")
            require(not fixes_a_port, "runs at once need free ports: leave out --main_process_port and --server-port")
            require(not _value(flags, "server-url"), "runs at once would mix their weights in one --server-url")
            words += ["--main_process_port", "0"]
        return words + run.words

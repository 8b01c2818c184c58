"""Starting vLLM servers beside the trainer, watching them, and stopping them."""

import atexit
import contextlib
import dataclasses
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from runtime.engine.colocated import import_vllm
from utils import job
from utils.config import name_values
from utils.errors import RunError, require
from utils.flags import EngineFlags
from utils.lifetime import abort, on_abort

# An engine that inherited these would try to join the trainer's process group.
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "ACCELERATE_")
SET_BY_THE_RUN = [
    "model",
    "dtype",
    "max_model_len",
    "enable_prefix_caching",
    "tensor_parallel_size",
    "logprobs_mode",
    "generation_config",
    "language_model_only",
    "seed",
    "gpu_memory_utilization",
    "enforce_eager",
    "distributed_executor_backend",
    "enable_sleep_mode",
    "skip_tokenizer_init",
    "weight_transfer_config",
    "worker_extension_cls",
]
SET_ON_A_CPU = ["kv_cache_memory_bytes", "block_size", "enable_chunked_prefill"]


def free_port(host: str = "127.0.0.1", port: int = 0) -> int:
    try:
        with socket.create_server((host, port)) as listener:
            return listener.getsockname()[1]
    except OSError as error:
        raise RunError(f"port {port} on {host} is in use or not allowed: {error.strerror}") from error


def spare_gpus(engines: int, tensor_parallel_size: int, taken: int = 0, trains: bool = True) -> list[str]:
    """Each engine's CUDA_VISIBLE_DEVICES: the GPUs after those of this node's trainer ranks, and `taken` more."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
    trainers = job.LOCAL_WORLD_SIZE if trains else 0
    spare = gpus[trainers:]
    needed = taken + engines * tensor_parallel_size
    require(
        len(spare) >= needed,
        f"the engines need {needed} GPUs, and {trainers} trainer ranks leave {len(spare)} of {len(gpus)}: "
        "lower --num-processes of accelerate, or use --rollout colocate",
    )
    starts = range(taken, needed, tensor_parallel_size)
    return [",".join(spare[start : start + tensor_parallel_size]) for start in starts]


def users_settings(args: EngineFlags) -> dict[str, Any]:
    given = name_values(args.vllm_args, "--vllm-args")
    return {name.replace("-", "_"): value for name, value in given.items()}


def check_users_settings(args: EngineFlags) -> None:
    if not args.vllm_args:
        return
    starts_vllm = args.rollout != "transformers" and not args.server_url
    require(starts_vllm, "--vllm-args is for a vLLM that the run starts, and this run starts none")
    vllm = import_vllm() if args.rollout == "colocate" else importlib.import_module("vllm")
    known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    taken = SET_BY_THE_RUN + ([] if job.ON_GPU else SET_ON_A_CPU)
    for name in users_settings(args):
        require(name not in taken, f"--vllm-args: the run sets {name} itself, from its flags or in vllm_settings()")
        require(name in known, f"--vllm-args: vLLM's engine has no setting {name}")


def device_settings(args: EngineFlags) -> dict[str, Any]:
    """vLLM's settings that depend on the machine: those for memory and compilation, and the user's `--vllm-args`."""
    if job.DEVICE.type == "cuda":
        share = args.engine_memory_share or (0.85 if args.rollout == "server" else 0.3)
        return {"gpu_memory_utilization": share, "enforce_eager": args.enforce_eager} | users_settings(args)
    return users_settings(args) | {
        "kv_cache_memory_bytes": int(args.engine_cpu_cache_gb * 2**30),
        "block_size": 32,  # small blocks let short prompts hit the prefix cache
        "enable_chunked_prefill": False,  # a seeded request that is split crashes the engine
        "enforce_eager": True,
    }


def start_servers(
    settings: dict[str, Any], count: int, first_port: int, log_folder: Path, trains: bool = True
) -> list[str]:
    """Start the servers and return their URLs at once, before they answer."""
    gpus = spare_gpus(count, settings["tensor_parallel_size"], trains=trains) if job.ON_GPU else [""] * count
    ports = [free_port(port=first_port + index if first_port else 0) for index in range(count)]
    threads = max(1, torch.get_num_threads() * job.LOCAL_WORLD_SIZE // count)  # the trainer's share of the cores
    urls = []
    for index in range(count):
        log = log_folder / f"engine_{index}.log"
        urls.append(EngineProcess(settings, ports[index], gpus[index], threads, log).url)
    return urls


def _as_words(name: str, value: Any) -> list[str]:
    """A setting on vLLM's command line."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list):
        return [f"--{flag}", *map(str, value)]
    return [f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"]


class EngineProcess:
    """One server on loopback. If it is vital and exits by itself, the job ends with its last log lines."""

    def __init__(
        self, settings: dict[str, Any], port: int, gpus: str, threads: int, log: Path, vital: bool = True
    ) -> None:
        self.url, self.log, self.stopped = f"http://127.0.0.1:{port}", log, False
        flags = [f"--port={port}", "--disable-uvicorn-access-log"]
        flags += [word for name, value in settings.items() for word in _as_words(name, value)]
        env = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), env.get("PYTHONPATH")]))
        env |= {"CLEANRFT_DIE_WITH_PARENT": "1", "OMP_NUM_THREADS": str(threads), "VLLM_HOST_IP": "127.0.0.1"}
        env.pop("VLLM_API_KEY", None)  # it is for the user's servers, and a judge's client does not send it
        if gpus:
            env["CUDA_VISIBLE_DEVICES"] = gpus
        with log.open("w") as output:  # a session of its own lets one signal reach all of vLLM's processes
            self.process = subprocess.Popen(
                [sys.executable, "-m", "utils.serve", *flags],
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        atexit.register(self.stop)
        on_abort.append(self._stop_and_report)
        if vital:
            threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        code = self.process.wait()
        if not self.stopped:
            abort(f"error: the vLLM engine at {self.url} exited with code {code}")

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def _stop_and_report(self) -> str:
        self.stop()
        lines = self.log.read_text(errors="replace").splitlines()
        # vLLM prints a start-up failure's cause far above the end of its log.
        causes = [line for line in lines[:-12] if "Error: " in line][:2]
        return "\n  ".join([f"Last lines of {self.log}:", *(line[:300] for line in causes + lines[-12:])])

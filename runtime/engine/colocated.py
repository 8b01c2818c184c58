"""Sampling from a vLLM in this process. The recipe builds it, and loads weights into it."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from runtime.engine.vllm_worker import incomplete_sync, unloaded_layers
from utils import job
from utils.episodes import Completion, Request
from utils.errors import require

_trainer_threads: list[int] = []


def import_vllm() -> Any:
    """vLLM, set to run inside this process. It reads these variables as it is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    _trainer_threads.append(torch.get_num_threads())
    import vllm

    return vllm


def _spare_the_trainer(model: Any) -> None:
    """vLLM runs OLMo and others on transformers' own class, which it patches to look for this attribute."""
    for module in model.modules():
        if "do_not_compile" in vars(module) and type(module).__module__.startswith("transformers."):
            type(module).do_not_compile = True  # the engine's instance keeps its own


class ColocatedEngine:
    def __init__(self, llm: Any, stop_ids: list[int]) -> None:
        if _trainer_threads:
            torch.set_num_threads(_trainer_threads.pop())  # vLLM's GPU worker has changed it
        llm.apply_model(_spare_the_trainer)
        self.llm = llm
        self.stop_ids = stop_ids
        self.asleep = False
        self.version = 0
        self.submitted = 0
        self.unloaded: list[str] = []

    def generate(self, requests: list[Request]) -> list[Completion]:
        from vllm import SamplingParams

        self.wake(["weights", "kv_cache"])
        prompts = [{"prompt_token_ids": request.prompt} for request in requests]
        params = [SamplingParams(**request.sampling_params(self.stop_ids)) for request in requests]
        results = self.llm.generate(prompts, params, use_tqdm=False)
        return [_completion(result.outputs[0]) for result in results]

    def submit(self, request: Request) -> str:
        """Add a request to those that `step` works on. Returns its ticket."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self.wake(["weights", "kv_cache"])
        self.submitted += 1
        ticket = f"turn-{self.submitted}"
        params = SamplingParams(**request.sampling_params(self.stop_ids), output_kind=RequestOutputKind.FINAL_ONLY)
        self.llm.llm_engine.add_request(ticket, {"prompt_token_ids": request.prompt}, params)
        return ticket

    def step(self) -> dict[str, Completion]:
        """One decoding step. Returns what it has finished, by ticket."""
        finished = {}
        for result in self.llm.llm_engine.step():
            if result.finished:
                finished[result.request_id] = _completion(result.outputs[0])
                finished[result.request_id].version = self.version
        return finished

    def sleep(self, keep_weights: bool) -> None:
        """Give the GPU memory back. Weights that are kept wait in host memory."""
        if not self.asleep:
            self.llm.sleep(level=1 if keep_weights else 2)
            self.asleep = True

    def wake(self, parts: list[str]) -> None:
        if self.asleep:
            torch.cuda.empty_cache()  # vLLM cannot use what the trainer's allocator holds on to
            self.llm.wake_up(tags=parts)
            self.asleep = "kv_cache" not in parts

    def checked(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """The weights. `finish_reload` then raises unless they have filled every layer."""
        yield from weights
        (self.unloaded,) = self.llm.apply_model(unloaded_layers)

    def finish_reload(self) -> None:
        require(not self.unloaded, incomplete_sync(self.unloaded))
        if job.DEVICE.type == "cpu":
            from runtime.engine.vllm_cpu import repack

            self.llm.apply_model(repack)


def _completion(output: Any) -> Completion:
    tokens = list(output.token_ids)
    logprobs = [candidates[token].logprob for token, candidates in zip(tokens, output.logprobs, strict=True)]
    return Completion(tokens, logprobs, finished=output.finish_reason == "stop")

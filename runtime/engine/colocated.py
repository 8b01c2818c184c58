"""Sampling from a vLLM in this process. The recipe builds it, and loads weights into it."""

import asyncio
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from runtime.engine import scheduler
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


class ColocatedEngine(scheduler.Engine):
    def __init__(self, llm: Any, stop_ids: list[int]) -> None:
        super().__init__()
        if _trainer_threads:
            torch.set_num_threads(_trainer_threads.pop())  # vLLM's GPU worker has changed it
        llm.apply_model(_spare_the_trainer)
        self.llm = llm
        self.stop_ids = stop_ids
        self.asleep = False
        self.submitted = 0
        self.running: dict[str, asyncio.Future[Completion]] = {}  # by ticket
        self.unloaded: list[str] = []

    async def sample(self, request: Request) -> Completion:
        return await scheduler.in_main_thread(self._complete(request))

    async def _complete(self, request: Request) -> Completion:
        """vLLM takes a new request between any two decoding steps, so no episode waits for another's turn."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self.wake(["weights", "kv_cache"])
        self.submitted += 1
        ticket = f"turn-{self.submitted}"
        params = SamplingParams(**request.sampling_params(self.stop_ids), output_kind=RequestOutputKind.FINAL_ONLY)
        self.llm.llm_engine.add_request(ticket, {"prompt_token_ids": request.prompt}, params)
        if not self.running:
            self.decoding = asyncio.create_task(self._decode())
        completion = self.running[ticket] = asyncio.get_running_loop().create_future()
        await asyncio.wait([completion, self.decoding], return_when=asyncio.FIRST_COMPLETED)
        if not completion.done():
            await self.decoding  # raises the engine's error
        return completion.result()

    async def _decode(self) -> None:
        while self.running:
            await asyncio.sleep(0)  # lets new requests in
            for result in self.llm.llm_engine.step():
                if result.finished:
                    self.running.pop(result.request_id).set_result(_completion(result.outputs[0], self.version))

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


def _completion(output: Any, version: int) -> Completion:
    tokens = list(output.token_ids)
    logprobs = [candidates[token].logprob for token, candidates in zip(tokens, output.logprobs, strict=True)]
    return Completion(tokens, logprobs, output.finish_reason == "stop", version)

"""A second model that grades answers, on an engine that we start or at `--judge-url`."""

import json
import os
import re
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from runtime.adapters import is_adapter
from runtime.engine import servers
from runtime.engine.resolve import vllm_obstacle
from tasks.mail import api
from tasks.mail.questions import Problem
from utils import job
from utils.chat import strip_reasoning
from utils.episodes import Episode, NoReward, Outage
from utils.errors import require
from utils.flags import RLFlags
from utils.job import say
from utils.lifetime import deadline

TEST_CASE = Problem("What is 2 + 2?", "4", "", "", None)
FAILURES_BEFORE_A_TEST = 3
CALLS_AT_ONCE = 64


@dataclass
class JudgeFlags:
    """The model that grades answers."""

    judge_model: str | None = None  # model that grades answers, on an engine of its own (default: a normalised match)
    judge_url: str | None = None  # reach that model at this OpenAI-compatible URL; a key goes in JUDGE_API_KEY
    judge_tensor_parallel_size: PositiveInt = 1  # GPUs of the judge's engine, after those of the trainer and servers
    judge_max_model_len: PositiveInt = 2500  # longest sequence of the judge's engine
    judge_max_tokens: PositiveInt = 128  # most tokens of a verdict
    judge_timeout: PositiveFloat = 120.0  # seconds that one call to the judge may take
    judge_retries: NonNegativeInt = 2  # further tries of a call that fails


@dataclass
class JudgedFlags(JudgeFlags, RLFlags):
    """The groups of a run that has a judge."""


Args = TypeVar("Args", bound=JudgedFlags)


def check_judge_flags(args: JudgedFlags) -> None:
    if args.judge_url:
        is_url = re.match(r"https?://\w", args.judge_url)
        require(is_url and args.judge_model, "--judge-url needs http:// and --judge-model")
    elif args.judge_model:
        require(not is_adapter(args.judge_model), "--judge-model is a LoRA adapter: give it merged")
        reachable = args.rollout == "server" or job.WORLD_SIZE == job.LOCAL_WORLD_SIZE  # it listens on loopback
        require(
            args.inspect or (not vllm_obstacle() and reachable),
            "--judge-model needs --judge-url, or vLLM and episodes played on one node",
        )


def judge_engine_args(args: Args) -> Args:
    """The run's flags, as they apply to the judge's engine."""
    return replace(
        args,
        model=str(args.judge_model),
        rollout="server",
        engine_memory_share=None,
        max_model_len=args.judge_max_model_len,
        tensor_parallel_size=args.judge_tensor_parallel_size,
    )


def _start_engine(args: JudgedFlags, settings: dict[str, Any], folder: Path) -> servers.EngineProcess:
    """On the GPUs after those of the trainer and its servers. If it exits, the recipe notices, and saves first."""
    starts_servers = args.rollout == "server" and not args.server_url
    taken_gpus = args.num_engines * args.tensor_parallel_size if starts_servers else 0
    gpus = servers.spare_gpus(1, args.judge_tensor_parallel_size, taken_gpus)[0] if job.ON_GPU else ""
    threads = torch.get_num_threads()
    return servers.EngineProcess(settings, servers.free_port(), gpus, threads, folder / "judge.log", vital=False)


class Judge:
    def __init__(self, args: JudgedFlags, folder: Path, prompt: str, engine_settings: dict[str, Any]) -> None:
        """Returns once the judge has given a verdict."""
        self.args, self.prompt = args, prompt
        self.url = args.judge_url or ""
        self.engine = None
        self.failures_in_a_row = 0
        self.free_calls = threading.Semaphore(CALLS_AT_ONCE)
        self.options: dict[str, Any] = {"temperature": 0, "max_tokens": args.judge_max_tokens}
        self.options["chat_template_kwargs"] = {"enable_thinking": False}
        if not args.judge_url:
            self.options["structured_outputs"] = {"choice": ["true", "false"]}
            if job.RANK == 0:
                self.engine = _start_engine(args, engine_settings, folder)
                self.url = self.engine.url
        with deadline(args.sync_timeout, "starting the judge", "--sync-timeout"):
            while job.RANK == 0 and not self.is_ready():
                time.sleep(1)
        self.url, self.options = job.gather([(self.url, self.options)])[0]  # the first rank's

    def is_ready(self) -> bool:
        try:
            self._ask(TEST_CASE, TEST_CASE.answer)
        except api.ApiFailure as failure:
            if isinstance(failure, api.Refused) and self.args.judge_url and self.options:
                # Only vLLM knows the switch for thinking, and OpenAI's reasoning models refuse the other two.
                refused = ["chat_template_kwargs"] if "chat_template_kwargs" in self.options else list(self.options)
                say(f"note: trying the judge without {' and '.join(refused)}, since {failure}")
                self.options = {name: value for name, value in self.options.items() if name not in refused}
                return False
            engine_runs = self.engine and self.engine.process.poll() is None
            require(engine_runs and isinstance(failure, api.Unreachable), f"the judge does not work: {failure}")
            return False
        return True

    def accepts(self, problem: Problem, answer: str) -> bool:
        """Raises `NoReward` where it gives no verdict, and `Outage` where it would give none on any answer."""
        try:
            with self.free_calls:
                verdict = self._ask(problem, answer)
        except api.Unreachable as failure:
            raise Outage(str(failure)) from failure
        except api.ApiFailure as failure:
            self.failures_in_a_row += 1
            if self.failures_in_a_row >= FAILURES_BEFORE_A_TEST:
                self._require_working()
            raise NoReward(str(failure)) from failure
        self.failures_in_a_row = 0
        return verdict

    def _require_working(self) -> None:
        """Answers that a model wrote may be the cause, so the test is one that it did not write."""
        try:
            self._ask(TEST_CASE, TEST_CASE.answer)
        except api.ApiFailure as failure:
            raise Outage(f"it fails even on a test case: {failure}") from failure
        self.failures_in_a_row = 0

    def _ask(self, problem: Problem, answer: str) -> bool:
        args = self.args
        case = {"question": problem.question, "reference": problem.answer, "given": answer}
        text = json.dumps(case).replace("<", r"\u003c")  # a special token spelt out must not end the judge's turn
        messages = [{"role": "system", "content": self.prompt}, {"role": "user", "content": text}]
        body = {"model": args.judge_model, "messages": messages}
        key = os.environ.get("JUDGE_API_KEY")
        remote = not re.match(r"http://(127\.|localhost)", self.url)
        reply = api.ask(self.url, body | self.options, args.judge_timeout, args.judge_retries, key, remote)
        verdict = strip_reasoning(reply).strip().removesuffix(".").lower()
        if verdict not in ("true", "false"):
            raise api.ApiFailure(f"the verdict {reply[:80]!r} is neither true nor false")
        return verdict == "true"


def judge_outage(episodes: list[Episode]) -> str | None:
    """The cause, if the judge cannot be reached, or failed on every one of eight or more answers."""
    failures = [episode for episode in episodes if episode.info.get("outcome") == "failure"]
    gave_a_verdict = any(episode.info.get("outcome") in ("correct", "wrong") for episode in episodes)
    if len(failures) >= 8 and not gave_a_verdict:
        return failures[0].error
    return next((episode.error for episode in failures if episode.info.get("outage")), None)

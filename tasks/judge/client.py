"""A judge behind an OpenAI-compatible URL. It tells a case that it fails on from an outage."""

import json
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tasks.judge import api
from utils.chat import strip_reasoning
from utils.episodes import NoReward, Outage
from utils.errors import RunError
from utils.job import say

FAILURES_BEFORE_A_TEST = 3
CALLS_AT_ONCE = 64


@dataclass
class Judge:
    """It gets `instruction`, and then a case as JSON. Any key for the URL goes in JUDGE_API_KEY."""

    url: str
    model: str
    instruction: str
    read: Callable[[str, Any], Any]  # the verdict, from the reply and its case; raises ValueError where there is none
    test_case: Any  # one that a working judge always has a verdict on
    max_tokens: int = 128
    timeout: float = 120.0  # seconds of one call
    retries: int = 2
    options: dict[str, Any] = field(default_factory=dict)  # further fields of each request

    def __post_init__(self) -> None:
        no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
        self.options = {"temperature": 0, "max_tokens": self.max_tokens} | no_thinking | self.options
        self.failures_in_a_row = 0
        self.free_calls = threading.Semaphore(CALLS_AT_ONCE)

    def connect(self) -> None:
        """Try the test case, and drop the options that the server refuses. Raises a `RunError` if it does not work."""
        while True:
            try:
                self._ask(self.test_case)
                return
            except api.ApiFailure as failure:
                if not (isinstance(failure, api.Refused) and self.options):
                    raise RunError(f"the judge does not work: {failure}") from failure
                # Only vLLM knows the switch for thinking, and OpenAI's reasoning models refuse the other two.
                refused = ["chat_template_kwargs"] if "chat_template_kwargs" in self.options else list(self.options)
                say(f"note: trying the judge without {' and '.join(refused)}, since {failure}")
                self.options = {name: value for name, value in self.options.items() if name not in refused}

    def verdict(self, case: Any) -> Any:
        """Raises `NoReward` where it gives none, and `Outage` where it would give none on any case."""
        try:
            with self.free_calls:
                verdict = self._ask(case)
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
        """Text that a model wrote may be the cause, so the test is a case that it did not write."""
        try:
            self._ask(self.test_case)
        except api.ApiFailure as failure:
            raise Outage(f"the judge fails even on a test case: {failure}") from failure
        self.failures_in_a_row = 0

    def _ask(self, case: Any) -> Any:
        text = json.dumps(case).replace("<", r"\u003c")  # a special token spelt out must not end the judge's turn
        messages = [{"role": "system", "content": self.instruction}, {"role": "user", "content": text}]
        body = {"model": self.model, "messages": messages} | self.options
        remote = not re.match(r"http://(127\.|localhost)", self.url)
        reply = api.ask(self.url, body, self.timeout, self.retries, os.environ.get("JUDGE_API_KEY"), remote)
        try:
            return self.read(strip_reasoning(reply).strip(), case)
        except ValueError as error:
            raise api.ApiFailure(f"the verdict {reply[:80]!r} cannot be read: {error}") from error

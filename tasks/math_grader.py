"""math-verify in a process of its own: an answer such as 9^{9^{9^9}} takes forever, and cannot be interrupted."""

import cmath
import contextlib
import json
import logging
import resource
import signal
import subprocess
import sys
import threading
from typing import Any

MAX_BYTES = 4 * 2**30


class MathGrader:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.lock = threading.Lock()
        self.process: subprocess.Popen[str] | None = None

    def equal(self, given: str, truth: str) -> bool | None:
        """Whether two LaTeX answers mean the same; None where the grader ran out of time or crashed."""
        from tasks.math_notation import (
            as_latex,
            verdict_by_notation,  # not for the child, which runs this file alone
        )
        from utils.episodes import Outage

        given, truth = as_latex(str(given)), as_latex(str(truth))
        verdict = verdict_by_notation(given, truth)
        if verdict is None:
            verdict = self._ask(given, truth)
        if verdict is None and self._ask("1", "1") is None:
            raise Outage("the maths grader fails on every answer")
        return verdict

    def _ask(self, given: str, truth: str) -> bool | None:
        with self.lock:
            if self.process is None or self.process.poll() is not None:
                # -P keeps this folder off the import path, where a task file could hide a library of its name.
                command = [sys.executable, "-P", __file__, str(self.seconds)]
                self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            assert self.process.stdin and self.process.stdout
            verdict = ""
            try:
                with contextlib.suppress(BrokenPipeError):
                    print(json.dumps([given, truth]), file=self.process.stdin, flush=True)
                verdict = self.process.stdout.readline()
            finally:
                if not verdict:  # if this episode was interrupted, the next must not read its verdict
                    self.process.kill()
                    self.process.wait()
            return json.loads(verdict) if verdict else None


def _boxed(answer: str) -> str:
    return r"\boxed{" + str(answer) + "}"


def _verdict_on_extremes(given: list[Any], truth: list[Any]) -> bool | None:
    """math-verify rounds to six places: all tiny numbers are equal to it, and no two spellings of a huge decimal."""
    import sympy

    values = [parsed[0] for parsed in (given, truth) if parsed and getattr(parsed[0], "is_number", False)]
    if len(values) < 2:
        return None
    try:
        first, second = (complex(sympy.N(value)) for value in values)
    except (TypeError, ValueError, OverflowError):
        return None
    size = max(abs(first), abs(second))
    if 0 < size < 1e-3 and first and second:
        return cmath.isclose(first, second, rel_tol=1e-4)
    if 0 < size < 1e-3 and all(value.is_Number for value in values):  # one is 0, and the other is no rounding error
        return False
    if size > 1e9 and any(value.has(sympy.Float) for value in values):
        return cmath.isclose(first, second, rel_tol=1e-14)
    return None


def serve(seconds: float) -> None:
    """Answer each line of standard input. The kernel ends an overdue comparison, so it ends even if the parent has."""
    import math_verify

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.disable()  # it would quote model output on the terminal
    with contextlib.suppress(ValueError):  # macOS refuses the limit
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    # math-verify's other parser would pass the model's text to `eval`.
    latex_only = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        given_text, truth_text = json.loads(line)
        given = math_verify.parse(_boxed(given_text), latex_only, parsing_timeout=None)
        truth = math_verify.parse(_boxed(truth_text), latex_only, parsing_timeout=None)
        verdict = _verdict_on_extremes(given, truth)
        if verdict is None:
            verdict = math_verify.verify(truth, given, timeout_seconds=None)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(bool(verdict)), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))

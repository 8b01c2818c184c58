"""Time of `grpo_multistep.py --inspect` on a task with one tool. The smallest size shows the time of starting up.

    python benchmarks/task_rows.py --save

This file is also the task.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib.record import ROOT, provenance, report, write_jsonl
from utils.chat import Message
from utils.errors import require
from utils.lifetime import run_program
from utils.run import Stopwatch


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.word, self.meaning = row["word"], row["meaning"]
        self.tools = [self.look_up]

    def look_up(self, word: str) -> str:
        """Find a word in the glossary.

        Args:
            word: The word to find.
        """
        return self.meaning if word == self.word else "unknown"

    def prompt(self) -> list[Message]:
        return [{"role": "user", "content": f"What does {self.word} mean? Look it up, and reply with the meaning."}]

    def reward(self) -> float:
        return 0.0


def measure(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "words.jsonl")
        write_jsonl(data, ({"word": f"word{n}", "meaning": f"meaning{n}"} for n in range(count)))
        command = [sys.executable, str(ROOT / "grpo_multistep.py"), "--task", __file__, "--dataset", str(data)]
        clock = Stopwatch()
        run = subprocess.run([*command, "--inspect"], capture_output=True, text=True)
        seconds = clock.elapsed()
    require(f"{count} usable rows" in run.stdout, f"--inspect failed:\n{run.stderr[-2000:]}")
    return {"seconds": round(seconds, 1), "ms a row": 1000 * seconds / count}


def main(rows: tuple[int, ...] = (1000, 100_000), save: bool = False) -> None:
    report("task_rows", provenance() | {f"{count} rows": measure(count) for count in rows}, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

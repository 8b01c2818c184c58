"""How long `cleanrft report --html` takes, and how soon headless Chromium can use its page.

    python benchmarks/page_speed.py

The run is generated: two evaluations hold half of its episodes, and each episode has a thought, a call and a result,
in about 3 kB of text beside its 700 token ids. Writing includes the start of Python. A page is usable once it has
answered a key with the next group. The search goes through all held-out episodes, for a text that none has.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib.browser import HOW_TO_GET, find_chromium, headless
from benchmarks.lib.record import ROOT, provenance, report, write_jsonl
from utils.errors import require
from utils.lifetime import run_program
from utils.run import Stopwatch

GROUP_SIZE, STEPS = 10, 50
WORDS = ["so", "the", "sum", "of", "both", "is", "less", "than", "we", "need", "wait", "check", "again", "a", "<", "b"]
TOOLS = [{"type": "function", "function": {"name": "calculate", "description": "Computes an expression. " * 10}}]


def episodes(step: int, split: str, count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(step)
    for number in range(count):
        group, correct = number // GROUP_SIZE, rng.random() < 0.5
        row = {"question": f"What is {group} times 7?", "answer": group * 7}
        thought = " ".join(rng.choices(WORDS, k=400))
        call = json.dumps({"name": "calculate", "arguments": {"expression": f"{group} * 7"}})
        messages = [
            {"role": "system", "content": "Think, and then use the calculator. " * 10},
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": f"<think>{thought}</think><tool_call>{call}</tool_call>"},
            {"role": "tool", "content": str(group * 7)},
            {"role": "assistant", "content": f"It is {group * 7 + (not correct)}."},
        ]
        place = {"step": step, "split": split, "group": group, "row": row}
        outcome = {"reward": float(correct), "correct": correct, "truncated": False}
        sequences = [{"tokens": rng.choices(range(50_000), k=700), "replies": [[200, 680], [690, 700]]}]
        yield place | outcome | {"tools": TOOLS, "messages": messages, "prompt_messages": 2, "sequences": sequences}


def write_run(folder: Path, count: int) -> None:
    for step in (0, STEPS):
        write_jsonl(folder / f"eval/step_{step}.jsonl", episodes(step, "eval", count // 4))
    for step in range(1, STEPS + 1):
        write_jsonl(folder / f"train/step_{step}.jsonl", episodes(step, "train", count // 2 // STEPS))
    curve = [{"step": step, "reward/mean": step / STEPS} for step in range(STEPS + 1)]
    for step in (0, STEPS):
        curve[step]["eval/accuracy"] = 0.5
    write_jsonl(folder / "metrics.jsonl", curve)
    (folder / "config.yaml").write_text("seed: 0\n")
    (folder / "run.json").write_text('{"format_version": 3, "starts": []}')


def measure(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, headless() as browser:
        path, clock = Path(folder, "page.html"), Stopwatch()
        write_run(Path(folder), count)
        with clock("write"):
            command = [sys.executable, "-m", "cleanrft", "report", folder, "--html", str(path)]
            subprocess.run(command, cwd=ROOT, check=True, stdout=sys.stderr)
        page = browser.new_page()
        with clock("open"):
            page.goto(path.as_uri())
            page.keyboard.press("j")
            page.wait_for_selector("#list button:nth-child(2)[aria-current=true]")
        page.select_option("#step", "all")
        with clock("search"):
            page.fill("#search", "no such text")
            require(page.inner_text("#count").startswith("0 of"), "the search did not run")
        held = page.evaluate("groups.flatMap((group) => group.episodes).length")
        megabytes = round(path.stat().st_size / 1e6, 1)
    write, usable, search = (round(seconds, 2) for seconds in clock.times.values())
    sizes = {"on the page": held, "MB": megabytes}
    return sizes | {"written in, s": write, "usable in, s": usable, "a search, s": search}


def main(episodes: tuple[int, ...] = (10_000, 100_000), save: bool = False) -> None:
    require(find_chromium(), HOW_TO_GET)
    result = provenance() | {f"{count:,} episodes": measure(count) for count in episodes}
    report("page_speed", result, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

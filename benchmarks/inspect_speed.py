"""Time and peak memory of `sft_fsdp.py --inspect` on generated one-turn conversations, with an empty cache.

    python benchmarks/inspect_speed.py

The last row is the largest size again, read by the first release. The smallest shows the time of starting up.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib.record import ROOT, provenance, release_tree, report, write_jsonl
from utils.errors import require
from utils.lifetime import run_program
from utils.run import Stopwatch


def measure(tree: Path, count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "chats.jsonl")
        write_jsonl(data, ({"prompt": f"What follows {n}?", "completion": f"It is {n + 1}."} for n in range(count)))
        command = [sys.executable, str(tree / "sft_fsdp.py"), "--dataset", str(data), "--inspect"]
        command += ["--max-model-len", "1024", "--eval-size", "60"]
        log, clock = Path(folder, "log"), Stopwatch()
        with log.open("w") as output:
            run = subprocess.Popen(
                command, env=os.environ | {"HF_DATASETS_CACHE": folder}, stdout=output, stderr=output
            )
        _, _, usage = os.wait4(run.pid, 0)
        seconds = clock.elapsed()
        require(f"{count} usable rows" in log.read_text(), f"--inspect failed:\n{log.read_text()[-2000:]}")
    return {"seconds": round(seconds, 1), "peak GB": round(usage.ru_maxrss * 1024 / 1e9, 2)}


def main(rows: tuple[int, ...] = (20, 20_000, 200_000), save: bool = False) -> None:
    result = provenance() | {f"{count} rows": measure(ROOT, count) for count in rows}
    with release_tree() as tree:
        result[f"{max(rows)} rows, at 9caf8d4"] = measure(tree, max(rows))
    report("inspect_speed", result, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

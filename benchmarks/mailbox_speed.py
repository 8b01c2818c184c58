"""Import a generated mbox, then search it.

    python benchmarks/mailbox_speed.py

The mails are about 80 words of a Zipf vocabulary of 50,000, among 150 inboxes. A query is one to three words of a
mail in its inbox, so the most common words are queried the most.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.lib.record import peak_memory_gb, provenance, report
from tasks.mail.mailbox import open_mailbox
from utils.errors import require
from utils.lifetime import run_program
from utils.run import Stopwatch


def write_mbox(path: Path, mails: int) -> list[tuple[str, list[str]]]:
    """Returns about 300 queries, as inbox and keywords."""
    rng, draws, queries = random.Random(0), np.random.default_rng(0), []
    vocabulary = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(3, 9))) for _ in range(50_000)]
    cumulative = np.cumsum(1 / np.arange(1, 50_001))
    with path.open("w") as file:
        for number in range(mails):
            words = [
                vocabulary[i] for i in cumulative.searchsorted(draws.random(rng.randint(20, 140)) * cumulative[-1])
            ]
            sender, inbox = (f"person{n}@example.com" for n in rng.sample(range(150), 2))
            file.write(
                f"From {sender} Mon Jan  1 00:00:00 2024\nMessage-ID: <{number}@example.com>\nFrom: {sender}\n"
                f"To: {inbox}\nDate: {rng.randint(1, 28)} Mar {rng.randint(2015, 2024)} 12:00:00 +0100\n"
                f"Subject: {' '.join(words[:4])}\n\n{' '.join(words[4:])}\n\n"
            )
            if number % max(mails // 300, 1) == 0:
                queries.append((inbox, rng.sample(words, rng.randint(1, 3))))
    return queries


def main(mails: int = 500_000, save: bool = False) -> None:
    result = provenance()
    with tempfile.TemporaryDirectory() as folder:
        queries = write_mbox(Path(folder, "mail.mbox"), mails)
        clock, times = Stopwatch(), []
        mailbox = open_mailbox(f"{folder}/mail.mbox", folder)
        figures: dict[str, float] = {"import, s": clock.elapsed(), "peak GB": peak_memory_gb()}
        figures["database GB"] = next(Path(folder).glob("*.db")).stat().st_size / 1e9
        for inbox, keywords in queries:
            start = time.perf_counter()
            require(mailbox.search(inbox, "2024-12-31", keywords), f"nothing found for {json.dumps(keywords)}")
            times.append(1000 * (time.perf_counter() - start))
    figures |= {"median search, ms": statistics.median(times), "slowest, ms": max(times)}
    result[f"{mails:,} mails"] = figures
    report("mailbox_speed", result, save)


if __name__ == "__main__":
    run_program(lambda: tyro.cli(main, description=__doc__))

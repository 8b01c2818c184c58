"""A run's episodes as a stream, and a sample of them that fits a page."""

import hashlib
import heapq
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cleanrft.runs import read_records
from utils.redaction import hide_within

Record = dict[str, Any]


def read_episodes(folder: Path) -> Iterator[Record]:
    """Each group is taken from the fullest file that has it, since samples.jsonl and extremes.jsonl repeat others."""
    paths = [*sorted(folder.glob("eval/step_*.jsonl")), *sorted(folder.glob("train/step_*.jsonl"))]
    paths += [*folder.glob("samples.jsonl"), *folder.glob("extremes.jsonl")]
    file_of_group: dict[tuple[int, bool, int | None], Path] = {}
    for path in paths:
        name = str(path.relative_to(folder))
        for record in read_records(path):
            group = (record["step"], is_held_out(record), record.get("group"))
            if file_of_group.setdefault(group, path) is path:
                record.pop("sequences", None)  # token ids, which nobody reads
                yield record | {"file": name}


def is_held_out(record: Record) -> bool:
    return record.get("split") == "eval"


def embedded(value: Any) -> bytes:
    """JSON that a browser can parse, without secrets, and in which no text can end the element around it."""
    value = hide_within(value)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:  # Python's JSON has NaN and Infinity, which become text here
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str), ensure_ascii=False)
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


class Sample:
    """Episodes come in bundles, which stay or go whole. Past a limit, the bundles with the lowest hashes go.

    So the sample does not depend on the order of reading. One bundle always stays, however large it is.
    """

    def __init__(self, max_episodes: int, max_bytes: int) -> None:
        self.max_episodes, self.max_bytes = max_episodes, max_bytes
        self.bundles: dict[bytes, list[bytes]] = {}  # by hash
        self.hashes: list[bytes] = []  # a heap
        self.highest_dropped = b""
        self.offered = self.episodes = self.bytes = 0

    def offer(self, bundle: str, record: Record) -> None:
        self.offered += 1
        digest = hashlib.sha256(bundle.encode()).digest()
        if digest <= self.highest_dropped:
            return
        if digest not in self.bundles:
            heapq.heappush(self.hashes, digest)
        if record.get("row") is not None:  # as text, since JavaScript would round long integers
            record = record | {"row": json.dumps(hide_within(record["row"]), ensure_ascii=False, indent=2)}
        line = embedded(record)
        self.bundles.setdefault(digest, []).append(line)
        self.episodes += 1
        self.bytes += len(line)
        while len(self.bundles) > 1 and (self.episodes > self.max_episodes or self.bytes > self.max_bytes):
            self.highest_dropped = heapq.heappop(self.hashes)
            dropped = self.bundles.pop(self.highest_dropped)
            self.episodes -= len(dropped)
            self.bytes -= sum(map(len, dropped))

    def lines(self) -> list[bytes]:
        return [line for bundle in self.bundles.values() for line in bundle]

"""Which problems of two evaluations are the same. The tables and the page both go by this."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

Record = dict[str, Any]


class Identity(NamedTuple):
    set: str
    row: str  # as JSON
    repeat: int  # how often the row has stood in this set before: where the environment draws the problem, all do


def identified(records: Iterable[Record]) -> Iterator[tuple[Identity, Record]]:
    """The episodes of one `eval/step_N.jsonl`, each with its problem."""
    of_group: dict[tuple[str, int], Identity] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for record in records:
        name = record.get("set", "default")
        if (name, record["group"]) not in of_group:
            row = json.dumps(record["row"], sort_keys=True)
            of_group[name, record["group"]] = Identity(name, row, seen[name, row])
            seen[name, row] += 1
        yield of_group[name, record["group"]], record

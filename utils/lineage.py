"""What a model has been trained on, as digests. They go into each checkpoint and export, and on to later stages.

A problem is known by its row, and by the text of its question, which a conversation about it has too.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import transformers

from utils import migration
from utils.errors import RunError
from utils.files import write_atomically
from utils.seeds import derive_seed

TRAINED_ROWS = "trained_rows.txt"
PART_COLUMN = "mixture_part"  # a problem is the same alone and in a mixture


def text_digest(text: str) -> int:
    return derive_seed(" ".join(text.split()))


def row_digest(row: dict[str, Any]) -> int:
    """The same for any order of the columns, and whether a number is stored as one or as text."""
    cells = {name: str(value) if isinstance(value, int | float) else value for name, value in row.items()}
    filled = {name: value for name, value in cells.items() if name != PART_COLUMN and value not in (None, "")}
    return derive_seed(json.dumps(filled, sort_keys=True, default=str))


def read_digests(model: str | Path) -> set[int]:
    """Of an export, here or on the Hub, or of a checkpoint. Any other model has none."""
    folder = migration.folder_with(TRAINED_ROWS, Path(model))
    try:
        path = transformers.utils.cached_file(str(folder), TRAINED_ROWS)
    except OSError:
        return set()
    try:
        return set(map(int, Path(path).read_text("utf-8-sig").split())) if path else set()
    except ValueError as error:
        raise RunError(f"{path} is damaged, and must hold one number a line: {error}") from error


def write_digests(folder: Path, digests: set[int]) -> None:
    if digests:
        write_atomically(folder / TRAINED_ROWS, "".join(f"{digest}\n" for digest in sorted(digests)))


def trained_problems(trained: set[int], rows: Iterable[tuple[Hashable, Iterable[int]]]) -> set[Hashable]:
    """Each row is its problem and its digests. A text that several problems share, as "Your move", tells nothing."""
    if not trained:
        return set()
    problems_with = defaultdict(set)
    for problem, digests in rows:
        for digest in trained.intersection(digests):
            problems_with[digest].add(problem)
    return {problems.pop() for problems in problems_with.values() if len(problems) == 1}

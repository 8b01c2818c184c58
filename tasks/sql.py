"""Text to SQL: the model queries a database through its own tool calls, and then answers.

    accelerate launch grpo_multistep.py --config configs/grpo_multistep/sql.yaml

A row has a `question`, the `db_id` of its database, and a right `query` (or `SQL`), as those of Spider and BIRD do. For
them, add `--dataset FILE --task-args databases=FOLDER`, where FOLDER holds each `db_id/db_id.sqlite`.
"""

import re
import sqlite3
import time
from collections import Counter
from pathlib import Path
from typing import Any

from tasks import shop
from utils.chat import strip_reasoning
from utils.data import UnusableRow, text_cell

OPTIONS: dict[str, Any] = {"databases": None, "seconds": 5.0}
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
MAX_ROWS, ROWS_SHOWN, MAX_CELL_BYTES = 10_000, 10, 100_000
generate_rows = shop.generate_rows


def configure(databases: str | None = None, seconds: float = 5.0) -> None:
    """`seconds` is the limit of one query."""
    OPTIONS.update(databases=databases, seconds=float(seconds))


def connect(name: str) -> sqlite3.Connection:
    """To a database that no statement can change, and from which none can reach another file."""
    if OPTIONS["databases"]:
        path = Path(OPTIONS["databases"]).expanduser().resolve() / name / f"{name}.sqlite"
        if Path(name).name != name or not path.is_file():
            raise UnusableRow(f"its database is not in {OPTIONS['databases']}")
        database = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, check_same_thread=False)
    elif name == shop.NAME:
        database = shop.connect()
    else:
        raise UnusableRow("it names a database: give --task-args databases=FOLDER")
    database.text_factory = lambda text: text.decode(errors="replace")  # some of Spider's are not UTF-8
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CELL_BYTES)
    database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
    return database


def execute(database: sqlite3.Connection, sql: str) -> list[tuple[Any, ...]]:
    deadline = time.monotonic() + OPTIONS["seconds"]
    database.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    try:
        rows = database.execute(sql).fetchmany(MAX_ROWS + 1)
    except sqlite3.OperationalError:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the query took more than {OPTIONS['seconds']:g} s") from None
        raise
    if len(rows) > MAX_ROWS:
        raise ValueError(f"the result has more than {MAX_ROWS} rows")
    return rows


def same_rows(ours: list[tuple[Any, ...]], theirs: list[tuple[Any, ...]]) -> bool:
    """In any order."""

    def counted(rows: list[tuple[Any, ...]]) -> Counter[tuple[Any, ...]]:
        return Counter(tuple(round(cell, 6) if isinstance(cell, float) else cell for cell in row) for row in rows)

    return counted(ours) == counted(theirs)


def mentions(answer: str, cell: Any) -> bool:
    """As a whole word. A number may have commas between its thousands."""
    whole_word = re.compile(rf"(?<!\w){re.escape(str(cell))}(?!\w)", re.IGNORECASE)
    return bool(whole_word.search(answer) or whole_word.search(answer.replace(",", "")))


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.question = "\n".join([text_cell(row, "question"), row.get("evidence") or ""]).strip()
        self.right_query = text_cell(row, "query" if "query" in row else "sql")
        self.database = connect(text_cell(row, "db_id"))
        self.tools = [self.query]
        self.result: list[tuple[Any, ...]] | None = None  # of the last query that ran
        self.answer = ""
        self.correct = False

    def query(self, sql: str) -> str:
        """Run one SQLite SELECT statement.

        Args:
            sql: The statement.
        """
        self.result = execute(self.database, sql)
        lines = [", ".join(map(str, row)) for row in self.result[:ROWS_SHOWN]]
        if len(self.result) > ROWS_SHOWN:
            lines.append(f"and {len(self.result) - ROWS_SHOWN} more rows")
        return "\n".join(lines) or "no rows"

    def prompt(self) -> list[dict[str, str]]:
        tables = execute(self.database, "SELECT sql FROM sqlite_master WHERE type = 'table'")
        schema = "\n".join(statement for (statement,) in tables)
        system = f"Answer from this database with one query, and then state its result in a few words.\n{schema}"
        return [{"role": "system", "content": system}, {"role": "user", "content": self.question}]

    def step(self, reply: str) -> None:
        self.answer = strip_reasoning(reply).strip()

    def reward(self) -> dict[str, float]:
        """An episode is correct if its last query gives the right rows: Spider's and BIRD's execution accuracy."""
        right_rows = execute(self.database, self.right_query)
        self.correct = self.result is not None and same_rows(self.result, right_rows)
        cells = [cell for row in right_rows[:ROWS_SHOWN] for cell in row]
        states_result = bool(self.answer) and all(mentions(self.answer, cell) for cell in cells)
        has_run = self.result is not None
        return {"runs": 0.1 * has_run, "result": self.correct, "answer": 0.1 * (self.correct and states_result)}

    def demonstration(self) -> list[Any]:
        call = {"function": {"name": "query", "arguments": {"sql": self.right_query}}}
        return [{"tool_calls": [call]}, f"The result is {self.query(self.right_query)}."]

    def close(self) -> None:
        self.database.close()

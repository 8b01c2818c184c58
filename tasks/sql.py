"""Text to SQL: the model queries a database through its own tool calls, and then answers.

    accelerate launch grpo_multistep.py --config configs/grpo_multistep/sql.yaml

A row has a `question`, the `db_id` of its database, and a right `query`, as Spider's do, or `SQL`, as BIRD's do. It is
graded by that benchmark's rule: see docs/graders.md. For such rows, add `--dataset FILE --task-args databases=FOLDER`,
where FOLDER holds each `db_id/db_id.sqlite`.
"""

import contextlib
import dataclasses
import itertools
import re
import sqlite3
from pathlib import Path
from typing import Any

from tasks import shop
from tasks.sql_grading import Bird, Spider, canonical, is_right
from tasks.sql_sandbox import ResultRow, compiles, open_file, restricted, stream
from utils.chat import Message, strip_reasoning
from utils.data import UnusableRow, text_cell
from utils.errors import require

OPTIONS: dict[str, Any] = {"databases": None, "seconds": None, "rule": None, "keep_distinct": False}
SHOP_RULE = Spider(seconds=5.0, keep_distinct=True)  # COUNT(DISTINCT seller) is not the number of sales
MAX_ROWS, ROWS_SHOWN, MAX_CELL_LENGTH = 10_000, 10, 100_000
generate_rows = shop.generate_rows


def configure(
    databases: str | None = None, seconds: float | None = None, rule: str | None = None, keep_distinct: bool = False
) -> None:
    """`seconds` is the CPU time of one query, by default the rule's. `keep_distinct` is for Spider's rule."""
    require(rule in (None, "spider", "bird"), f"--task-args rule={rule}: the rules are spider and bird")
    require(isinstance(keep_distinct, bool), f"--task-args keep_distinct={keep_distinct}: give true or false")
    if seconds is not None:
        seconds = float(seconds)
        require(seconds > 0, f"--task-args seconds={seconds:g}: give a time above 0")
    OPTIONS.update(databases=databases, seconds=seconds, rule=rule, keep_distinct=keep_distinct)


def rule_for(row: dict[str, Any]) -> Spider | Bird:
    name = OPTIONS["rule"] or ("spider" if "query" in row else "bird")
    rule: Spider | Bird
    if not OPTIONS["databases"] and not OPTIONS["rule"]:
        rule = SHOP_RULE
    elif name == "spider":
        rule = Spider(keep_distinct=OPTIONS["keep_distinct"])
    else:
        rule = Bird()
    return dataclasses.replace(rule, seconds=OPTIONS["seconds"] or rule.seconds)


def database_file(name: str) -> Path:
    path = Path(OPTIONS["databases"]).expanduser().resolve() / name / f"{name}.sqlite"
    if Path(name).name != name or not path.is_file():
        raise UnusableRow(f"its database is not in {OPTIONS['databases']}")
    return path


def connect(name: str) -> sqlite3.Connection:
    """To a database that no statement can change, and from which none can reach another file."""
    if OPTIONS["databases"]:
        return open_file(database_file(name))
    if name != shop.NAME:
        raise UnusableRow("it names a database: give --task-args databases=FOLDER")
    return restricted(shop.connect())


def execute(database: sqlite3.Connection, sql: str) -> list[ResultRow]:
    """All of a result that is small enough to keep."""
    result = stream(database, sql, OPTIONS["seconds"] or SHOP_RULE.seconds, MAX_CELL_LENGTH)
    rows = list(itertools.islice(result, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise ValueError(f"the result has more than {MAX_ROWS} rows")
    return rows


def mentions(answer: str, cell: str) -> bool:
    """As a whole word. A number may have commas between its thousands, and 12 stands for 12.0."""
    whole_word = re.compile(rf"(?<!\w){re.escape(cell.removesuffix('.0'))}(?!\w)", re.IGNORECASE)
    return bool(whole_word.search(answer) or whole_word.search(answer.replace(",", "")))


def talks_past_call(reply: Message) -> bool:
    """Whether words follow its last call. The result is not there yet, so they can only make one up."""
    words = reply.get("text", "").split()  # all that it has beside its calls and its thought
    return bool(words) and reply["content"].rstrip().endswith(words[-1])


class Environment:
    def __init__(self, row: dict[str, Any]) -> None:
        self.question = "\n".join([text_cell(row, "question"), row.get("evidence") or ""]).strip()
        self.right_query = text_cell(row, "query" if "query" in row else "sql")
        self.rule = rule_for(row)
        self.database_name = text_cell(row, "db_id")
        self.database = connect(self.database_name)
        self.tools = [self.query]
        self.prediction: str | None = None  # the last query that ran
        self.shown: list[list[str]] | None = None  # the rows of it that the model saw
        self.has_run = False  # whether any query ran to its end
        self.answer = ""
        self.correct = False

    def query(self, sql: str) -> str:
        """Run one SQLite SELECT statement.

        Args:
            sql: The statement.
        """
        graded = self.rule.as_graded(sql)
        if graded != sql and compiles(self.database, graded):  # the benchmark runs it, even if it fails as written
            self.prediction, self.shown = sql, None
        rows = stream(self.database, sql, self.rule.seconds)
        shown = [[str(cell)[:MAX_CELL_LENGTH] for cell in row] for row in itertools.islice(rows, ROWS_SHOWN)]
        further = sum(1 for _ in itertools.islice(rows, MAX_ROWS + 1))  # a runaway join is not read to its end
        self.prediction, self.shown = sql, shown

        lines = [", ".join(row) for row in shown]
        if further > MAX_ROWS:
            return "\n".join([*lines, f"and over {MAX_ROWS} more rows"])
        self.has_run = True
        if further:
            lines.append(f"and {further} more rows")
        return "\n".join(lines) or "no rows"

    def prompt(self) -> list[dict[str, str]]:
        tables = execute(self.database, "SELECT sql FROM sqlite_master WHERE type = 'table'")
        schema = "\n".join(statement for (statement,) in tables)
        system = f"Answer from this database with one query, and then state its result in a few words.\n{schema}"
        return [{"role": "system", "content": system}, {"role": "user", "content": self.question}]

    def step(self, reply: str) -> None:
        self.answer = strip_reasoning(reply).strip()

    def reward(self, transcript: list[Message]) -> dict[str, float]:
        """An episode is correct if its last query gives the right rows: the benchmark's execution accuracy."""
        self.correct = self.is_right_on_all_databases()
        return {
            "runs": 0.1 * (self.has_run or self.correct),
            "result": self.correct,
            "answer": 0.1 * (self.correct and self.states_result()),
            # Large enough that one such episode lifts its group over the preset's --min-group-std.
            "made_up": -0.5 if any(map(talks_past_call, transcript)) else 0.0,
        }

    def is_right_on_all_databases(self) -> bool:
        right = is_right(self.rule, self.database, self.prediction, self.right_query)
        test_suite = self.rule.test_suite(database_file(self.database_name)) if OPTIONS["databases"] else []
        for path in test_suite:
            # The reference runs on all, or a broken one would fail only the episodes that are right.
            prediction = self.prediction if right else None
            with contextlib.closing(open_file(path)) as database:
                right = is_right(self.rule, database, prediction, self.right_query)
        return right

    def states_result(self) -> bool:
        if not self.answer or self.shown is None:
            return False
        return all(mentions(self.answer, cell) for row in self.shown for cell in row)

    def demonstration(self) -> list[Any]:
        sql = self.rule.repaired(self.right_query)
        call = {"function": {"name": "query", "arguments": {"sql": sql}}}
        return [{"tool_calls": [call]}, f"The result is {self.query(sql)}."]

    def split_key(self) -> tuple[str, str]:
        """Spider asks for most queries twice, in other words."""
        return self.database_name, canonical(self.right_query)

    def close(self) -> None:
        self.database.close()

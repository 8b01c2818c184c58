"""Rows of data and their cells, and the account of a source: what was skipped, and what went unused."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from utils.errors import RunError, require
from utils.formats import LocalNumber, Located, column_key
from utils.job import say

T = TypeVar("T")
PLACES_SHOWN = 5


class UnusableRow(Exception):
    """A row that is well formed but cannot be trained on. The message is the reason that it is counted under."""


class DataRow(dict[str, Any]):
    """Finds a lower-case column under a name in any case, and remembers which columns were read."""

    def __init__(self, cells: dict[str, Any]) -> None:
        super().__init__(cells)
        self.read: set[str] = set()
        self.notes: set[str] = set()  # each is reported once, with its number of rows

    def _reading(self, name: str) -> str:
        column = name if name in self.keys() else column_key(name)
        self.read.add(column)
        return column

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._reading(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._reading(name), default)

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(self._reading(name), *default)

    def __contains__(self, name: object) -> bool:
        return name in self.keys() or column_key(name) in self.keys()


class Account:
    def __init__(self) -> None:
        self.usable = 0
        self.counts: Counter[str] = Counter()
        self.places: dict[str, list[str]] = defaultdict(list)
        self.unused: dict[str, None] = {}

    def count(self, line: str, place: str) -> None:
        """`line` has a {} for the number of rows."""
        self.counts[line] += 1
        if len(self.places[line]) < PLACES_SHOWN:
            self.places[line].append(place)

    def accept(self, row: DataRow, place: str) -> None:
        self.usable += 1
        for text in sorted(row.notes):
            self.count("in {}: " + text, place)
        for name, value in row.items():
            if name not in row.read and value is not None and value != "" and value != []:
                self.unused[name] = None

    def lines(self) -> Iterator[str]:
        for line, count in self.counts.items():
            more = ", ..." if count > PLACES_SHOWN else ""
            yield f"{line.replace('{}', str(count), 1)} ({', '.join(self.places[line])}{more})"
        if self.unused:
            yield f"unused columns: {', '.join(self.unused)}"[:1000]


def usable_rows(
    rows: Iterable[Located],
    convert: Callable[[DataRow], T],
    name: str,
    remarks: Sequence[str] = (),
    show: Callable[[str], None] = say,
) -> Iterator[T]:
    """Convert each row. Then show the source's `remarks`, the rows that `convert` refused, and unread columns."""
    account = Account()
    for place, cells in rows:
        try:
            if not isinstance(cells, dict):
                raise UnusableRow("not an object with named columns")
            row = DataRow(cells)
            converted = convert(row)
        except UnusableRow as reason:
            account.count("skipped {}: " + str(reason), place)
        except RecursionError:  # in JSON that a cell holds as text
            account.count("skipped {}: nested too deeply", place)
        except RunError as error:
            raise RunError(f"{place}: {error}") from error
        else:
            account.accept(row, place)
            yield converted
    details = "".join(f"\n  {line}" for line in [*remarks, *account.lines()])
    require(account.usable, f"{name} has no usable rows{details}")
    show(f"{name}: {account.usable} usable rows{details}")


def numbered(rows: Iterable[Any], noun: str = "row") -> Iterator[Located]:
    for number, row in enumerate(rows, 1):
        yield f"{noun} {number}", row


# ---- Cells ----


def keeping_indent(text: str) -> str:
    """Stripped, but for an indentation of its first line. A single space is none."""
    stripped = text.strip()
    indent = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    return indent + stripped if stripped and indent not in ("", " ") else stripped


def without_exponent(number: str) -> str:
    return format(Decimal(number), "f") if re.fullmatch(r"-?\d+\.?\d*[eE][-+]?\d{1,3}", number) else number


def answer_cell(row: dict[str, Any], column: str) -> str:
    """Text in which a number is written as programs write it. A list holds the parts of one answer."""
    value = row.get(column_key(column))
    if isinstance(value, list) and value:
        return ", ".join(answer_cell({column_key(column): part}, column) for part in value)
    text = text_cell(row, column)
    if isinstance(value, LocalNumber):
        mark = value.decimal_mark
        if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", text):
            problem = f"in a file with semicolons, {text} may have a decimal mark or a thousands separator"
            require(mark != "auto", f"{problem}: give --decimal-mark point or comma")
        if mark == "comma":
            return text.replace(".", "").replace(",", ".")
    return without_exponent(text)


def text_cell(row: dict[str, Any], column: str) -> str:
    if column_key(column) not in row:
        raise UnusableRow(f"no {column!r} column, only {', '.join(list(row)[:10])}")
    value = row[column_key(column)]
    if isinstance(value, list | dict | bytes):
        raise UnusableRow(f"{column!r} is not text or a number")
    is_nan = value != value  # how pandas writes an empty cell
    text = str(value).strip()
    if value is None or is_nan or not text:
        raise UnusableRow(f"{column!r} is empty")
    return text

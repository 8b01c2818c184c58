"""Rows from files, folders and the Hub, and a count of those that a recipe can use."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from utils import accounting, row_formats
from utils.accounting import Account, WatchedRow, remark
from utils.console import say
from utils.errors import RunError, require
from utils.files import open_text as open_text
from utils.row_formats import LocalNumber, Located, column_key, file_rows, own_fields
from utils.sources import load_dataset, local_files, visible_files

T = TypeVar("T")


class UnusableRow(Exception):
    """A row that is well formed but cannot be trained on. The message is the reason that it is counted under."""


def read_rows(
    source: str,
    columns: Collection[str],
    split: str = "train",
    subset: str | None = None,
    revision: str | None = None,
    unnamed: Sequence[str] = (),
) -> Iterator[Located]:
    """Each row, after its place. `columns` are names that a table's header may hold: they tell it from a title.

    `unnamed` are the columns of a table that has no header.
    """
    files = local_files(source, split, subset)
    if files is None:
        for number, row in enumerate(load_dataset(source, split, subset, revision), 1):
            yield f"row {number}", own_fields(row)
        return
    folder = Path(source).expanduser()
    if folder.is_dir():
        left_out = set(visible_files(folder)) - set(files)
        for verb, chosen in (("read", files), ("left out", sorted(left_out))):
            if chosen:
                remark(f"{verb}: {', '.join(str(file.relative_to(folder)) for file in chosen)}")
    for path in files:
        yield from file_rows(path, columns, unnamed)


def usable_rows(
    rows: Iterable[Located], convert: Callable[[dict[str, Any]], T], source: str, show: Callable[[str], None] = say
) -> Iterator[T]:
    """Convert each row, whose column names are lower-cased. Report those that `convert` refuses, and unread columns."""
    account = Account()
    outer = accounting.current.get()
    accounting.current.set(account)
    try:
        for account.place, row in rows:
            account.row_notes.clear()
            try:
                if not isinstance(row, dict):
                    raise UnusableRow("not an object with named columns")
                watched = WatchedRow({column_key(name): value for name, value in row.items()})
                converted = convert(watched)
            except UnusableRow as reason:
                account.count("skipped {}: " + str(reason))
            except RecursionError:  # in JSON that a cell holds as text
                account.count("skipped {}: nested too deeply")
            except RunError as error:
                raise RunError(f"{account.place}: {error}") from error
            else:
                account.accept(watched)
                yield converted
    finally:
        accounting.current.set(outer)
    require(account.usable, f"{source} has no usable rows{account.details()}")
    show(f"{source}: {account.usable} usable rows{account.details()}")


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
        mark = row_formats.TABLES.decimal_mark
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

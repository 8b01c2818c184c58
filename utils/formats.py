"""The rows of one JSON, CSV or Parquet file, read as a stream, each with the place it came from."""

import csv
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from utils.errors import RunError, require
from utils.files import open_bytes, open_text, suffix

Located = tuple[str, Any]  # ("train.jsonl line 7", the row)
Remark = Callable[[str], None]  # takes what the user should know about a source
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
MAX_ROW_CHARS = 8_000_000
# pandas writes an empty cell as NaN. Here it is empty as in a CSV file, so that no "nan" enters a prompt.
JSON_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda name: "" if name == "NaN" else float(name))
JSON_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]+")  # joining files leaves byte order marks and DOS's end-of-file mark
DELIMITERS = {".csv": ",\t;|", ".tsv": "\t,;|"}  # the likeliest first
HEADER_SEARCH_LINES = 30
MAX_NESTING = 100


@dataclass(frozen=True)
class Dialect:
    """What a user has said about tables, where they are ambiguous."""

    decimal_mark: str = "auto"
    tsv_quotes: str = "auto"
    last_column_wins: bool = False  # of two whose names differ only in letter case


class LocalNumber(str):
    """A number from a table with semicolons, which spreadsheets write where the comma is the decimal mark."""

    decimal_mark = "auto"


class _Lowered(str):
    written: str


def column_key(name: object) -> str:
    written = as_written(name).strip()
    if written == written.lower():
        return written
    key = _Lowered(written.lower())
    key.written = written
    return key


def as_written(name: object) -> str:
    """A column's name as its file spells it."""
    return name.written if isinstance(name, _Lowered) else str(name)


def file_rows(
    path: Path, columns: Collection[str], unnamed: Sequence[str], dialect: Dialect, remark: Remark
) -> Iterator[Located]:
    if suffix(path) == ".parquet":
        return _parquet_rows(path, remark)
    is_text = suffix(path) == ".txt" and not _holds_json(path)
    if suffix(path) in DELIMITERS or (is_text and unnamed):
        return _table_rows(path, {column_key(name) for name in columns}, unnamed, dialect, remark)
    return _text_rows(path) if is_text else _json_rows(path)


def _holds_json(path: Path) -> bool:
    with open_text(path) as file:
        return re.match(r'[\s\[]*(\{\s*"|$)', file.read(1000)) is not None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(MAX_ROW_CHARS + 2):
        require(len(line.rstrip("\n")) <= MAX_ROW_CHARS, f"{path}: a line is over {MAX_ROW_CHARS:,} characters")
        yield line


def _text_rows(path: Path) -> Iterator[Located]:
    with open_text(path) as file:
        for number, line in enumerate(_lines(file, path), 1):
            if line.strip("\x1a \t\n"):
                yield f"{path.name} line {number}", {"text": line.rstrip("\n")}


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _json_rows(path: Path) -> Iterator[Located]:
    """JSON Lines, one array, or indented objects in a row: all are values between separators."""
    text = ""  # a window on the file
    start = 0  # of what is not yet parsed in `text`
    line = 1
    item = 0  # a whole array may stand on one line, so its rows are numbered too
    in_array = False
    with open_text(path) as file:
        while True:
            # Keep enough in the window for the longest row that is allowed.
            if len(text) - start <= MAX_ROW_CHARS and (more := file.read(2 * MAX_ROW_CHARS)):
                text = text[start:] + more
                start = 0
            if start == len(text):
                break
            if separators := JSON_SEPARATORS.match(text, start):
                end = separators.end()
            elif text[start] == "[" and not in_array:
                in_array = True
                end = start + 1
            elif text[start] == "]" and in_array:
                in_array = False
                end = start + 1
            else:
                row, end = _json_value(text, start, f"{path} line {line}")
                where = f"{path.name} line {line}"
                if in_array:
                    item += 1
                    where += f" item {item}"
                yield where, row
            line += text.count("\n", start, end)
            start = end
    require(not in_array, f"{path} line {line}: the file ends before its closing ]")


def _json_value(text: str, start: int, where: str) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    too_long = f"{where}: a row is over {MAX_ROW_CHARS:,} characters"
    too_deep = f"{where}: a row is nested over {MAX_NESTING} deep"
    try:
        value, end = JSON_DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        # A sound row also fails where the window cuts it: inside a string, or in its last few characters.
        cut_off = "Unterminated" in error.msg or error.pos > len(text) - 8
        if cut_off and len(text) - start > MAX_ROW_CHARS:
            raise RunError(too_long) from error
        raise RunError(f"{where}: broken JSON: {error.msg}") from error
    except ValueError as error:  # a huge integer
        raise RunError(f"{where}: broken JSON: {error}") from error
    except RecursionError:
        raise RunError(too_deep) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
        require(_nesting(value) <= MAX_NESTING, too_deep)
    require(end - start <= MAX_ROW_CHARS, too_long)
    return value, end


def _delimiters(path: Path) -> str:
    return DELIMITERS.get(suffix(path), DELIMITERS[".tsv"])


def _find_header(path: Path, top_lines: list[str], columns: set[str]) -> tuple[int, str] | None:
    """How many lines stand above the header, and the delimiter: the first pair that shows the most known columns."""
    if not columns:
        return _first_line_as_header(path, top_lines)
    best = None
    most_known = 0
    for lines_above, line in enumerate(top_lines):
        for delimiter in _delimiters(path):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            known = columns & {column_key(cell) for cell in cells}
            if len(known) > most_known:
                best = (lines_above, delimiter)
                most_known = len(known)
    return best


def _first_line_as_header(path: Path, top_lines: list[str]) -> tuple[int, str]:
    """Where no column is known, the delimiter is the one that gives the first line the most cells."""
    for lines_above, line in enumerate(top_lines):
        if line.strip():
            return lines_above, max(_delimiters(path), key=line.count)
    raise RunError(f"{path} is empty")


def _layout(path: Path, top_lines: list[str], columns: set[str], unnamed: Sequence[str]) -> tuple[int, str, bool]:
    """The lines above the table, its delimiter, and whether it has a header."""
    if found := _find_header(path, top_lines, columns):
        return *found, True
    if unnamed:
        lines_above, delimiter = _first_line_as_header(path, top_lines)
        if top_lines[lines_above].count(delimiter) == len(unnamed) - 1:
            return lines_above, delimiter, False
    beginning = "".join(top_lines)[:80]
    raise RunError(f"{path}: no header with any of the columns {', '.join(sorted(columns))}; it starts {beginning!r}")


def _swallows_rows(cells: list[str]) -> bool:
    """Whether a quoted cell of a TSV file spans lines that each look like a row. Many such files have no quoting."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 > 0 and line[0] != "\t" for line in lines)


def _local_number(cell: str, decimal_mark: str) -> str:
    if not re.fullmatch(r"\s*-?[\d.,]+\s*", cell):
        return cell
    number = LocalNumber(cell)
    number.decimal_mark = decimal_mark
    return number


def _table_rows(
    path: Path, columns: set[str], unnamed: Sequence[str], dialect: Dialect, remark: Remark
) -> Iterator[Located]:
    csv.field_size_limit(MAX_ROW_CHARS)
    with open_text(path) as file:
        top_lines = [line[:10_000] for line in itertools.islice(_lines(file, path), HEADER_SEARCH_LINES)]
        lines_above, delimiter, has_header = _layout(path, top_lines, columns, unnamed)
        if not has_header:
            remark(f"{path.name} has no header, so its columns are taken as {', '.join(unnamed)}")
        file.seek(0)
        table = itertools.islice(_lines(file, path), lines_above, None)
        quotes = dialect.tsv_quotes if delimiter == "\t" else "quoting"
        quoting: Any = csv.QUOTE_NONE if quotes == "text" else csv.QUOTE_MINIMAL
        reader = csv.reader(table, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
        line = lines_above + 1  # on which the current row starts; a quoted cell can span several
        try:
            header = [column_key(name) for name in next(reader)] if has_header else list(unnamed)
            for name in header:
                if name and header.count(name) > 1:
                    may_be_read = name in columns or not columns
                    require(not may_be_read, f"{path} line {line}: the column {name!r} is named twice")
                    remark(f"the column {name!r} is named twice, and only the last is kept")
            line = lines_above + reader.line_num + 1
            for cells in reader:
                if "".join(cells[len(header) :]).strip():
                    raise RunError(f"{path} line {line}: more cells than columns; quote text that holds {delimiter!r}")
                if quotes == "auto" and _swallows_rows(cells):
                    problem = "a quotation mark joins lines that each look like a row"
                    raise RunError(f"{path} line {line}: {problem}; give --tsv-quotes text or quoting")
                if delimiter == ";":
                    cells = [_local_number(cell, dialect.decimal_mark) for cell in cells]
                is_blank = not "".join(cells).strip()
                repeats_header = [column_key(cell) for cell in cells] == header  # as in files that were joined
                if not is_blank and not repeats_header:
                    row = dict(itertools.zip_longest(header, cells[: len(header)]))  # a missing cell is None
                    yield f"{path.name} line {line}", row
                line = lines_above + reader.line_num + 1
        except csv.Error as error:
            hint = "; if quotation marks are text here, give --tsv-quotes text" if quotes == "auto" else ""
            raise RunError(f"{path} line {line}: broken CSV: {error}{hint}") from error


def own_fields(row: dict[str, Any], remark: Remark) -> dict[str, Any]:
    """Arrow gives each object the keys of all others in its column, as nulls. It also gives a key one type."""

    def own(value: Any, in_arguments: bool) -> Any:
        if isinstance(value, dict):
            present = {key: item for key, item in value.items() if item is not None}
            return {key: own(item, in_arguments or key == "arguments") for key, item in present.items()}
        if isinstance(value, list):
            return [own(item, in_arguments) for item in value]
        if isinstance(value, float) and math.isnan(value):
            return ""
        if in_arguments and isinstance(value, float) and value.is_integer():
            remark("note: Arrow merges types, so an argument such as 1.0 may have been 1; JSON text would keep it")
        return value

    return {name: own(value, False) for name, value in row.items()}


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types as JSON text, at any depth. `kind` is the value's Arrow type."""
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        return JSON_DECODER.decode(value)
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _parquet_rows(path: Path, remark: Remark) -> Iterator[Located]:
    import pyarrow.parquet

    number = 0
    with open_bytes(path) as file:
        try:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1000):
                has_json = "arrow.json" in str(batch.schema.types)
                for row in batch.to_pylist():
                    number += 1
                    if has_json:
                        row = _decoded(row, batch.schema)
                    yield f"{path.name} row {number}", own_fields(row, remark)
        except (pyarrow.ArrowException, json.JSONDecodeError) as error:
            raise RunError(f"{path}: broken Parquet: {error}") from error

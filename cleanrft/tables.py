"""Rows of cells as a table: for a terminal, or as Markdown, LaTeX or CSV. Text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from utils.job import printable

MARK = "Written by cleanrft report"
Rows = Sequence[Mapping[str, Any]]
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # at the start of a row, these two would be arguments of the \\ before it
    "*": "{*}",
    "±": r"$\pm$",
    "→": r"$\rightarrow$",
    "−": "$-$",
}
GREEK = {  # which pdfLaTeX has only in mathematics
    letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _lines(rows: Rows) -> list[list[str]]:
    """The header, and each row's cells."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return [columns, *([one_line(row.get(name, "-")) for name in columns] for row in rows)]


def as_table(rows: Rows) -> str:
    lines = _lines(rows)
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_markdown(rows: Rows, notes: list[str]) -> str:
    header, *body = [[_markdown(cell) for cell in line] for line in _lines(rows)]
    table = [f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body]]
    paragraphs = [f"<!-- {MARK} -->", "\n".join(table), *(f"Note: {_markdown(one_line(note))}" for note in notes)]
    return "\n\n".join(paragraphs) + "\n"


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", text)


def as_latex(rows: Rows, notes: list[str]) -> str:
    """A tabular for booktabs, with the notes as comments."""
    lines = _lines(rows)
    header, *body = [" & ".join(map(_latex, line)) + r" \\" for line in lines]
    comments = [f"% {one_line(note)}" for note in [MARK, *notes]]
    opening = r"\begin{tabular}{" + "l" * len(lines[0]) + "}"
    return "\n".join(
        [*comments, opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
    )


def _latex(text: str) -> str:
    escaped = text.translate(str.maketrans(LATEX | GREEK))
    return re.sub("-(?=-)", "-{}", escaped)  # two would become a dash


def as_csv(rows: Rows) -> str:
    """All rows have the same columns. None is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([_spreadsheet_cell(cell) for cell in row.values()] for row in rows)
    return text.getvalue()


def _spreadsheet_cell(cell: Any) -> Any:
    if isinstance(cell, float):
        return f"{cell:.6g}"
    if not isinstance(cell, str):
        return cell
    # Where the list separator is a semicolon, a spreadsheet begins a cell after each of those too.
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@＝＋－＠])", r"\1'", one_line(cell))

"""Rebuild the docs' tables from the stored results. Saving a result does this too.

    python benchmarks/tables.py

A table stands between `<!-- KIND: RESULT... -->` and `<!-- end -->`, where KIND names a function below.
"""

import json
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
RERUN = "CLEANRFT_RERUN"  # the variable that names a new folder for the runs and the results of a rerun
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROVENANCE = ("command", "commit", "versions", "hardware")
Result = dict[str, Any]
Rows = Iterator[dict[str, str]]


def load(name: str) -> Result:
    return json.loads((RESULTS / f"{name}.json").read_text())


def learning(result: Result) -> Rows:
    metric, style = ("eval/accuracy", ".0%") if "eval/accuracy" in result else ("eval/loss", ".3f")
    yield {
        "Run": "`" + re.sub(r".*?--save \S+ ", "", result["command"]) + "`",
        f"`{metric}` (step)": ", ".join(f"{value:{style}} ({step})" for step, value in result[metric].items()),
    }


def cost(result: Result) -> Rows:
    """A learning run with its time and memory."""
    (row,) = learning(result)
    yield row | {"Steps took": f"{result['training_seconds']} s", "Peak memory": f"{result['peak_gb']} GB"}


def arms(result: Result) -> Rows:
    """An experiment's measures: the mean over seeds, and the lowest and the highest."""
    names = dict.fromkeys(name for measures in result["arms"].values() for name in measures)
    for arm, measures in result["arms"].items():
        cells = {name: f"{statistics.fmean(v):.2f} ({min(v):.2f} to {max(v):.2f})" for name, v in measures.items()}
        seeds = max(map(len, measures.values()))
        yield {"Variant": arm, "Seeds": str(seeds)} | {name: cells.get(name, "") for name in names}


def checks(result: Result) -> Rows:
    for check in result["checks"]:
        verdict = "yes" if check["holds"] else "**no**"
        kind = "sanity check" if check["kind"] == "gate" else check["kind"]
        yield {"": kind, "What": check["statement"], "Found": check["figure"], "Holds": verdict}
    for fact, value in result["facts"].items():
        parts = ", ".join(f"{name} {part}" for name, part in value.items()) if isinstance(value, dict) else value
        found = f"{parts:.3g}" if isinstance(parts, float) else str(parts)
        yield {"": "note", "What": fact, "Found": found, "Holds": ""}


def speed(result: Result) -> Rows:
    def cell(trainer: str) -> str:
        seconds = result[trainer]["step_seconds"]
        spread = f" ({min(seconds):.0f} to {max(seconds):.0f})" if len(seconds) > 1 else ", one step"
        return f"{statistics.median(seconds):.1f} s{spread}, {result[trainer]['peak_gb']:.1f} GB"

    workload = re.findall(r"--workload (\w+)", result["command"])[0]
    for suffix in (name.removeprefix("speedup") for name in result if name.startswith("speedup")):
        yield {
            "Workload": f"`{workload}`"
            + " in bf16" * ("--bfloat16" in result["command"])
            + suffix.replace("_", ", TRL "),
            "cleanrft": cell("cleanrft"),
            "TRL": cell("trl" + suffix.replace("_", "-")),
            "Speed-up": f"{result['speedup' + suffix]:.2f}",
            "Our memory over TRL's": f"{result['memory_ratio' + suffix]:.2f}",
        }


def cases(result: Result) -> Rows:
    """A row for each entry that is itself a set of figures."""
    by_case = {case: figures for case, figures in result.items() if case not in PROVENANCE}
    blanks = {name: "" for figures in by_case.values() for name in figures}
    for case, figures in by_case.items():
        cells = {name: f"{value:.3g}" if value < 1000 else f"{value:,.0f}" for name, value in figures.items()}
        yield {"": case} | blanks | cells


def rules(source: str) -> Rows:
    """Not a result: what `cleanrft convert` does with each setting of a source."""
    from cleanrft.convert import SOURCES, translation

    return translation.as_markdown(SOURCES[source].RULES)


KINDS = {kind.__name__: kind for kind in (learning, cost, arms, checks, speed, cases)}


def table(match: re.Match[str]) -> str:
    if match[2] == "rules":
        return f"{match[1]}\n{as_markdown(list(rules(match[3])))}\n<!-- end -->"
    results = [load(name) for name in match[3].split()]
    rows = [row for result in results for row in KINDS[match[2]](result)]
    commits = ", ".join(dict.fromkeys(result["commit"] for result in results))
    source = "" if match[2] == "arms" else f"<sub>Measured at commit {commits}.</sub>\n\n"  # its `checks` follow
    return f"{match[1]}\n{as_markdown(rows)}\n{source}<!-- end -->"


def as_markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([row.get(name, "") for name in rows[0]] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rebuilt(page: Path) -> str:
    return re.sub(r"(<!-- (\w+): ([\w ]+) -->\n).*?<!-- end -->", table, page.read_text("utf-8"), flags=re.S)


def rebuild() -> None:
    for page in PAGES:
        page.write_text(rebuilt(page), "utf-8")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    rebuild()

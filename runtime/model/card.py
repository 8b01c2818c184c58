"""An export's README.md, which the Hub shows as its model card."""

import json
import shlex
import textwrap
from pathlib import Path
from typing import Any

from utils.job import printable
from utils.logger import HELD_OUT, read_description
from utils.redaction import hidden_command, hidden_flag

DESCRIBING = ("model", "task", "task_args", "dataset", "eval_dataset", "eval_sets")


def write_card(export: Path, run: Path, step: int, flags: dict[str, Any] | None = None) -> None:
    """A checkpoint has its own `flags`. If it was taken out of its run, the card has no command and no score."""
    starts = read_description(run)["starts"] if (run / "run.json").exists() else []
    starts = [start for start in starts if start["step"] <= step]
    flags = flags or (starts[-1].get("flags", {}) if starts else {})
    sections = {
        "Base and task": [f"{name}: {hidden_flag(name, flags[name])}" for name in DESCRIBING if flags.get(name)],
        "Command, and each resume": [_as_typed(start["command"]) for start in starts],
        "Held-out score": _scores(run / "metrics.jsonl", step),
    }
    base = flags.get("model", ".")
    header = "" if Path(base).exists() else f"base_model: {json.dumps(base)}\n"  # the Hub refuses a path
    card = f"---\n{header}tags: [cleanrft]\n---\n\n# Trained with cleanrft for {step} steps\n"
    for title, lines in sections.items():  # as code, so that no value is read as markup
        card += f"\n## {title}\n\n" + textwrap.indent("\n".join(lines) or "none recorded", "    ") + "\n"
    (export / "README.md").write_text(printable(card), "utf-8")


def _as_typed(command: str) -> str:
    """The launcher starts `python -u SCRIPT`. Earlier releases stored secrets."""
    script, *words = [word for word in shlex.split(command)[1:] if word != "-u"] or [""]
    return shlex.join(["accelerate", "launch", Path(script).name, *hidden_command(words)])


def _scores(path: Path, step: int) -> list[str]:
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a last line without its end is not whole
    logged = (json.loads(line) for line in lines if line.strip())
    metrics: dict[str, Any] = next((own for own in logged if own["step"] == step), {})
    names = [name for name in metrics if name in (*HELD_OUT, "eval/n") or "/avg@" in name]
    return [f"{name}: {metrics[name]:.4g}" for name in names if metrics[name] is not None]

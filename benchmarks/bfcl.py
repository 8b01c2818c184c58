"""Score a model on four categories of the Berkeley Function Calling Leaderboard, under mix_chord.py's prompt.

    python benchmarks/bfcl.py --model runs/mix_chord/final

Calls are matched by BFCL's rules. The prompt and the call format are ours, so scores do not compare with the
leaderboard's. As there, a reply that holds no readable call is right in `irrelevance`.
"""

import random
import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import mix_chord as chord
from benchmarks.lib.record import DATA, provenance, read_rows, report
from runtime.chat.template import Chat
from runtime.engine import scheduler
from tasks.contract import Task, load_task_file
from tasks.tool_calls import Call, parse_reply
from utils import job
from utils.errors import require
from utils.job import say
from utils.lifetime import run_program

CATEGORIES = ("simple_python", "multiple", "parallel", "irrelevance")
TYPES = {
    "string": str,
    "any": str,
    "integer": int,
    "float": float,
    "boolean": bool,
    "array": list,
    "tuple": list,
    "dict": dict,
}
OPTIONAL = ""  # among an argument's accepted values, this says that it may be left out


@dataclass
class Args:
    model: str = chord.Args.model  # Hub id or folder
    data: Path = DATA / "bfcl"  # the BFCL_v4_*.json files, with possible_answer/ beside them
    limit: int = 0  # score a fixed random sample of this many questions of each category; 0 scores all
    require_think: bool = False  # as the model was trained
    max_response_tokens: int = 256
    rollout: Literal["auto", "colocate", "transformers"] = "auto"
    save: str | None = None  # store the result under this name in benchmarks/results


def same_value(value: Any, accepted: Any) -> bool:
    """Strings match without case, spaces and some punctuation. In `accepted`, an object lists each key's options."""
    if isinstance(value, str) and isinstance(accepted, str):
        return len({re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"') for text in (value, accepted)}) == 1
    if isinstance(value, list) and isinstance(accepted, list):
        return len(value) == len(accepted) and all(
            a == b if isinstance(a, list) else same_value(a, b) for a, b in zip(value, accepted, strict=True)
        )
    if isinstance(value, dict) and isinstance(accepted, dict):
        return same_arguments(value, accepted)
    return value == accepted


def same_arguments(given: dict[str, Any], accepted: dict[str, Any]) -> bool:
    return given.keys() <= accepted.keys() and all(
        any(same_value(given[key], option) for option in options) if key in given else OPTIONAL in options
        for key, options in accepted.items()
    )


def right_type(value: Any, schema: dict[str, Any], options: list[Any], nested: bool = False) -> bool:
    """The schema's type, or that of the reference, which may name a variable. Only a bare integer is also a float."""
    reference = [type(option) for option in options if option != OPTIONAL][:1]
    if type(value) is list and TYPES.get(schema["type"]) is list and "items" in schema and not nested:
        return any(
            type(option) is not list or all(right_type(item, schema["items"], option, True) for item in value)
            for option in options
        )
    widened = type(value) is int and schema["type"] == "float" and not nested
    return widened or type(value) in (TYPES.get(schema["type"]), *reference)


def call_matches(call: Call, reference: dict[str, Any], functions: list[dict[str, Any]]) -> bool:
    ((name, accepted),) = reference.items()
    schema = next(function["parameters"] for function in functions if function["name"] == name)
    given, properties = call["arguments"], schema["properties"]
    return (
        call["name"] == name
        and isinstance(given, dict)
        and set(schema.get("required", [])) <= given.keys() <= properties.keys()
        and same_arguments(given, accepted)
        and all(right_type(value, properties[key], accepted[key]) for key, value in given.items())
    )


def is_right(calls: list[Call] | None, question: dict[str, Any]) -> bool:
    """Each reference call takes the first call left that matches it, in any order."""
    left = list(calls or [])
    for reference in question["ground_truth"]:
        match = next((i for i, call in enumerate(left) if call_matches(call, reference, question["function"])), None)
        if match is None:
            return False
        del left[match]
    return not left


def load_questions(folder: Path, category: str) -> list[dict[str, Any]]:
    name = f"BFCL_v4_{category}.json"
    questions = read_rows(folder / name)
    if category == "irrelevance":
        return [question | {"ground_truth": []} for question in questions]
    answers = {row["id"]: row for row in read_rows(folder / "possible_answer" / name)}
    return [question | answers[question["id"]] for question in questions]


def as_row(question: dict[str, Any]) -> dict[str, Any]:
    """For the recipe's task file. Its reward goes unused, since BFCL accepts several answers."""
    return {"tools": question["function"], "conversations": question["question"][0], "answer": []}


def main(args: Args) -> None:
    result, chat = provenance(), Chat(args.model)
    questions = {category: load_questions(args.data, category) for category in CATEGORIES}
    recipe = chord.Args(model=args.model, rollout=args.rollout, max_response_tokens=args.max_response_tokens)
    recipe.max_model_len = 4096 + args.max_response_tokens
    chord.resolve_args(recipe)
    file = load_task_file(
        recipe, chat, recipe.max_model_len, args.max_response_tokens, require_think=args.require_think
    )
    job.join_ranks(timeout=600)
    policy = chord.load_policy(recipe, trainable=False)
    engine = chord.start_engine(recipe, chat, policy, Path(recipe.output_dir))
    chord.sync_weights(recipe, engine, policy, 0)  # an engine starts from the base of a LoRA export
    for category, rows in questions.items():
        rows = random.Random(0).sample(rows, min(args.limit or len(rows), len(rows)))
        tasks = [Task(file, as_row(row)) for row in rows]
        episodes = scheduler.wait(chord.rollout(recipe, engine, dict(enumerate(tasks)), evaluates=True))
        errors = [episode.error for episode in episodes if episode.failed]
        require(not errors, f"{category}: {len(errors)} questions could not be asked: {errors[:1]}")
        calls = [parse_reply(episode.messages[-1]["content"], args.require_think) for episode in episodes]
        result[category] = {
            "accuracy": statistics.fmean(map(is_right, calls, rows)),
            "unreadable": calls.count(None),
            "truncated": sum(episode.truncated for episode in episodes),
            "n": len(rows),
        }
        say(f"{category}: {result[category]}")
    report(args.save or "", result, save=bool(args.save))


if __name__ == "__main__":
    run_program(lambda: main(tyro.cli(Args, description=__doc__)))

"""Keeping problems for evaluation out of training. The split depends on the data alone."""

import random
import re
from collections.abc import Callable, Hashable, Iterable

from tasks.contract.reading import check_at_start, read_source, seed_drawn_problems
from tasks.contract.task_file import Task, TaskFile
from utils import lineage, migration
from utils.errors import require
from utils.flags import SplitFlags
from utils.holdout import draw_held_out
from utils.job import say
from utils.seeds import derive_seed

Key = Callable[[Task], Hashable]
Sets = dict[str, list[Task]]


def split_tasks(args: SplitFlags, tasks: list[Task]) -> tuple[list[Task], Sets]:
    """Training problems, and each evaluation set by name: the given sets, or else a held-out share."""
    file = tasks[0].file
    training, held_out = divide(args, tasks)
    file.trained_rows = {digest for task in training for digest in task.digests}
    file.held_out = [task for whole in held_out.values() for task in whole]
    if args.eval_dataset or args.eval_sets:
        sets = evaluated_parts(args, held_out)
    else:
        untrained = _untrained(held_out["default"], tasks)
        sets = {"default": untrained[: args.eval_size or None]} if untrained else {}
    say(f"{len(training)} problems are for training; evaluating on {sizes(sets, held_out)} (--eval-size)")
    return training, sets


def divide(args: SplitFlags, tasks: list[Task]) -> tuple[list[Task], Sets]:
    """Training problems, and each whole set that is kept from them."""
    given = given_sets(args, tasks[0].file)
    migration.restore_keys(args, [tasks, *given.values()])
    key = split_key(tasks)
    held_out = {name: sample(args, whole, migration.given_limit(args)) for name, whole in given.items()}
    if given and not _without(tasks, given.values(), key):  # one file as both sets is a test of the plumbing
        say("warning: all training problems are also in an evaluation set, so nothing is held out")
        return tasks, held_out

    held_out = held_out or {"default": _hold_out(args, tasks, key)}
    training = _without(tasks, held_out.values(), key)
    require(training, "no problem is left to train on once some are held out: add rows, or set --eval-share 0")
    removed = len(tasks) - len(training)
    if given and removed:
        say(f"warning: {removed} training problems are also in an evaluation set, and were removed from training")
    elif not given and (copies := removed - len(held_out["default"])) > 0:
        say(f"{copies} more problems repeat a held-out one, and were removed from training")
    return training, held_out


def given_sets(args: SplitFlags, file: TaskFile) -> Sets:
    """All of `--eval-dataset` as "default", and all of each of `--eval-sets`."""
    sources = {"default": args.eval_dataset} if args.eval_dataset else {}
    sources |= named_sources(args.eval_sets)
    sets = {name: read_source(file, args.evaluation_source(source)) for name, source in sources.items()}
    for tasks in sets.values():
        seed_drawn_problems(args, tasks)
        check_at_start(tasks)
    return sets


def named_sources(entries: Iterable[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for entry in entries:
        name, _, source = entry.partition("=")
        is_new_name = re.fullmatch(r"[\w.-]+", name) and name not in ("default", *sources)
        require(is_new_name and source, "--eval-sets takes name=source, with distinct names")
        sources[name] = source
    return sources


def _hold_out(args: SplitFlags, tasks: list[Task], key: Key) -> list[Task]:
    file = tasks[0].file
    if file.held_out_rows and not args.dataset and args.eval_share:
        places = {id(task.row): place for place, task in enumerate(tasks)}
        chosen = [places[id(row)] for row in file.held_out_rows([task.row for task in tasks]) if id(row) in places]
        require(chosen, f"{file.path}: held_out_rows() must return some of the rows that it is given")
        return [tasks[place] for place in migration.own_order(args, chosen)[: args.max_held_out or None]]

    positions = [task.key_position if task.has_split_key else task.position for task in tasks]
    drawn = [tasks[index] for index in draw_held_out(args, list(map(key, tasks)), positions, tasks[0].source_size)]
    if args.split_rule != "problems":
        return drawn
    problems = set(map(key, drawn))
    wordings = [task for task in tasks if task.has_split_key and key(task) in problems]  # such as paraphrases
    return list({repr(task): task for task in drawn + wordings}.values())


def sample(args: SplitFlags, tasks: list[Task], count: int) -> list[Task]:
    """A `count` of 0 takes all."""
    if args.eval_choice == "sample" and 0 < count < len(tasks):  # a file may be sorted
        return [tasks[index] for index in sorted(random.Random(0).sample(range(len(tasks)), count))]
    return tasks[: count or None]


def evaluated_parts(args: SplitFlags, given: Sets) -> Sets:
    """Rows that the model knows stay in a given set, so that every model is scored on the same ones."""
    sets = {name: sample(args, whole, args.eval_size) for name, whole in given.items()}
    for name, tasks in sets.items():
        if known := len(tasks) - len(_new_to_the_model(tasks, given[name])):
            say(f"warning: --model has been trained on {known} of the {len(tasks)} rows in the set {name}")
    return sets


def _untrained(held_out: list[Task], source: list[Task]) -> list[Task]:
    untrained = _new_to_the_model(held_out, source)
    if known := len(held_out) - len(untrained):
        say(f"warning: --model has been trained on {known} of the {len(held_out)} held-out rows, which are left out")
    return untrained


def _new_to_the_model(tasks: list[Task], source: list[Task]) -> list[Task]:
    key = split_key(source)
    rows = ((key(task), [*task.digests, derive_seed(task)]) for task in source)  # a run of format 3 lists the last
    known = lineage.trained_problems(source[0].file.model_digests, rows)
    return [task for task in tasks if key(task) not in known]


def sizes(sets: Sets, whole_sets: Sets) -> str:
    places = {name: "" if name == "default" else f" in {name}" for name in whole_sets}
    return ", ".join(f"{len(sets.get(name, []))} of {len(whole)}{places[name]}" for name, whole in whole_sets.items())


def split_key(tasks: list[Task]) -> Key:
    """Rows with one prompt are one problem, unless most share theirs: then the problem is hidden from the prompt."""
    if any(task.has_split_key for task in tasks):
        return lambda task: task.key
    prompts_tell = 2 * len({task.key for task in tasks}) >= len({repr(task) for task in tasks})
    return (lambda task: task.key) if prompts_tell else repr


def _without(tasks: list[Task], sets: Iterable[list[Task]], key: Key) -> list[Task]:
    """The problems whose key is in none of the sets."""
    taken = {key(task) for one_set in sets for task in one_set}
    return [task for task in tasks if key(task) not in taken]

"""All that knows the earlier formats of run folders and checkpoints.

Format 1 has no checksums, no `starts` in run.json, and no source/. Formats 1 and 2 rely on other defaults, evaluate on
the top of a file, and know a built-in task's data by its problems as they were parsed, where later ones take the rows.
Formats 1 to 3 hold AdamW's state without a description, and only SFT's checkpoints say how to prompt.
They hold out only the rows that they evaluate, and their exports do not list the rows that were trained.
Their mail databases are of mail format 1, which has a repeated mail only in the inboxes of its first copy.
"""

import itertools
import json
import math
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from torch.distributed.checkpoint import HuggingFaceStorageReader

from utils.flags import DATA_FLAGS, DataFlags
from utils.job import say
from utils.seeds import derive_seed
from utils.sources import Source

FORMAT = 4
# What a run did whose release lacked the flag.
UNSTORED_FLAGS = {"eval_choice": "first", "world": "typed", "tool_call_newlines": True, "lora_mergeable": False}
UNSTORED_FLAGS |= {"mail_format": 1}
OF_THE_MACHINE = ("output_dir", "attention", "engine_memory_share")  # their stored values may not hold here
CHANGED_PRESETS = ("configs/mix_chord/parcels.yaml", "configs/grpo_multistep/sql.yaml")  # since format 3


def current_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """`task: null` meant the recipe's built-in task, which is the flag's default now."""
    return {name: value for name, value in flags.items() if (name, value) != ("task", None)}


def current_description(run: dict[str, Any]) -> dict[str, Any]:
    """Of `run.json`."""
    return {"starts": []} | run | {"format_version": FORMAT}


def completed_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """A run's stored flags, with those that its release lacked."""
    flags = UNSTORED_FLAGS | current_flags(flags)
    if "mu_peak" in flags:  # CHORD seeded its turns, and drew its held-out rows, in ways of its own
        flags.setdefault("number_first_turn", False)
        flags.setdefault("split_rule", "shuffle" if flags["eval_choice"] == "first" else "sample")
    flags.setdefault("split_rule", "permutation" if "conversation_column" in flags else "sample")
    flags.setdefault("max_held_out", flags.get("eval_size", 0))
    return flags


def current_episode(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a replay buffer. Up to format 3, each turn of an agent held a copy of its whole sequence."""
    if "sequences" in stored:
        return stored
    turns = []
    sequences: list[list[int]] = []
    for turn in stored["turns"]:
        if tokens := turn.get("sequence"):
            turn = turn | {"sequence": len(sequences)}
            sequences.append(tokens)
        turns.append(turn)
    return stored | {"turns": turns, "sequences": sequences}


def mail_holder(address: str, mail_format: int) -> str:
    """For whom a copy of a mail makes the next one a duplicate."""
    return "everyone" if mail_format == 1 else address


def earlier_held_out(args: DataFlags, size: int) -> list[int]:
    """Indices among the usable rows."""
    tenth = math.ceil(size / 10)
    if args.split_rule == "permutation":  # SFT's
        drawn = np.random.default_rng(0).permutation(size)[: math.ceil(args.eval_share * size)].tolist()
    else:
        drawn = random.Random(0).sample(range(size), size if args.split_rule == "shuffle" else tenth)[:tenth]
    return drawn[: args.max_held_out or None]


def own_order(args: DataFlags, places: list[int]) -> list[int]:
    """The order in which `held_out_rows` returned its rows did not count."""
    return places if args.split_rule == "problems" else sorted(places)


def given_limit(args: DataFlags) -> int:
    """How many rows of a given evaluation set are kept out of training. Today that is 0, for all."""
    return 0 if args.split_rule == "problems" else args.max_held_out


def restore_keys(args: DataFlags, sets: list[list[Any]]) -> None:
    """The SQL task had no `split_key`."""
    if args.split_rule != "problems" and sets[0][0].file.path.match("tasks/sql.py"):
        for task in itertools.chain(*sets):
            task.key, task.has_split_key = derive_seed(task.wording), False


def folder_with(name: str, model: Path) -> Path:
    """What an export or a checkpoint lacks, the folder of its run may hold."""
    run = model.resolve().parent
    run = run.parent if run.name == "checkpoints" else run
    return run if model.is_dir() and not (model / name).exists() and (run / "run.json").exists() else model


def _newest_record(folder: Path) -> dict[str, Any]:
    """The `state.json` of the newest checkpoint, or the like for a run that has none. A resume reports damage."""
    numbered = [path for path in folder.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    for path in sorted(numbered, key=lambda path: int(path.name.removeprefix("step_")), reverse=True):
        try:
            stored = json.loads((path / "state.json").read_bytes())
            return {"format": stored.get("first_format", stored["format_version"]), "flags": stored["settings"]}
        except (OSError, ValueError, KeyError, AttributeError):
            continue
    try:
        version = json.loads((folder / "run.json").read_bytes())["format_version"]
        text = re.sub(r"\$\{oc\.env:(\w+)\}", r"<hidden:\1>", (folder / "config.yaml").read_text("utf-8"))
        return {"format": version, "flags": yaml.safe_load(text)}
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        return {"format": FORMAT, "flags": {}}


def first_format(folder: Path) -> int:
    """The format that a run began in, which its checkpoints keep."""
    return _newest_record(folder)["format"]


def began_under_other_preset(folder: Path, preset: str | None) -> bool:
    return str(preset).endswith(CHANGED_PRESETS) and first_format(folder) < FORMAT


def stored_flags(folder: Path) -> dict[str, Any]:
    """Those of the newest checkpoint, or of the last start if there is none. An empty folder has none."""
    flags = _newest_record(folder)["flags"]
    if not flags:
        return {}
    return {name: value for name, value in completed_flags(flags).items() if name not in OF_THE_MACHINE}


def tool_format_of(stored: dict[str, Any]) -> str | None:
    """For an RL checkpoint that does not say how to prompt: "hermes" for the mail, "auto" for a task file."""
    flags = current_flags(stored["settings"])
    if "prompting" in stored["state"] or flags.get("tool_call_parser"):  # a parser reads the model's own format
        return None
    if "mailbox" in flags and flags.get("task", "mail") == "mail":
        return "hermes"
    return "auto" if "tool_call_parser" in flags else None


def _adamw_description(path: Path) -> dict[str, Any]:
    """What `TrainedState.describe` would have written. In self-play a name starts with its role and a slash."""
    described: dict[str, Any] = {}
    for name, stored in HuggingFaceStorageReader(str(path)).read_metadata().state_dict_metadata.items():
        parameter, _, key = name.partition(":")
        if key in ("step", "exp_avg", "exp_avg_sq"):
            role, slash, _ = parameter.rpartition("/")
            empty: dict[str, Any] = {"class": "AdamW", "parameters": {}, "own": {}, "groups": []}
            states = described.setdefault(f"{role}{slash}0", empty)["parameters"]
            place = {"on_parameters_device": True} if key == "step" else {"sharded_along": 0}
            tensor = {"<tensor>": name, "dtype": "float32", "shape": list(stored.size)}  # type: ignore[union-attr]
            states.setdefault(parameter, {})[key] = tensor | place
    return described


def _data_is_older(path: Path, flags: dict[str, Any]) -> bool:
    """Whether the local files that the flags name were last written before this checkpoint."""
    names = [value for flag, value in flags.items() if DATA_FLAGS.fullmatch(flag) and value and isinstance(value, str)]
    places = [Path(name).expanduser() for name in names]
    files = [file for place in places for file in [place, *place.rglob("*")] if file.is_file()]
    return all(file.stat().st_mtime < (path / "state.json").stat().st_mtime for file in files)


def upgrade(path: Path, stored: dict[str, Any], settings: dict[str, Any], data: tuple[Any, ...]) -> None:
    """Rewrite a checkpoint's `state.json`, in memory. It gets today's fingerprint if the run may go on with `data`."""
    if (best_loss := stored["state"].pop("best_loss", None)) is not None:  # only SFT had a best step
        stored["state"]["best_score"] = [-best_loss]
    if stored["settings"].get("model_weights") is None and not Path(settings["model"]).is_dir():  # a Hub id had none
        stored["settings"].pop("model_weights", None)
    if stored["format_version"] < 4:
        stored["optimizers"] = _adamw_description(path)
    if stored["format_version"] >= 3:
        return
    before = stored["settings"] = current_flags(stored["settings"])
    name = next(name for name in before if name.endswith("fingerprint"))
    fingerprint = before.pop(name)
    before["fingerprint"] = None
    if before.keys() - settings.keys():  # it is of another recipe
        return

    of_tasks = name == "the tasks' fingerprint"
    if of_tasks and "task" not in before:
        data_as_stored = ([_ReleasedTask(task, before) for task in data[0]], *data[1:])
    elif "conversation_column" in before:
        data_as_stored = (_released_digest(settings) or data[0], *data[1:])
    else:
        data_as_stored = data
    if fingerprint != derive_seed(*data_as_stored):
        changed = [flag for flag in before if DATA_FLAGS.fullmatch(flag) and before[flag] != settings[flag]]
        skips_more_rows = of_tasks and "task" in before and data[0][0].file.skipped_media
        reads_otherwise = stored["format_version"] == 1 or skips_more_rows or _data_is_older(path, before)
        if changed or not reads_otherwise:
            return
        stored["state"].pop("waiting", None)
        stored["lost_tensors"] = ["selector:alpha", "selector:beta"]
        say(
            "warning: the data does not read as it did for this checkpoint, which is of an earlier release. The run "
            "goes on without its order of the data, its split, any problems in flight, and BOTS's posterior."
        )
    before["fingerprint"] = settings["fingerprint"]


def _released_digest(flags: dict[str, Any]) -> str | None:
    """SFT knew data that `datasets` reads by that library's fingerprint, where later formats take the content."""
    if not flags["dataset"]:
        return None
    source = Source(flags["dataset"], flags["dataset_split"], flags["dataset_subset"], flags["dataset_revision"])
    return source.load_dataset()._fingerprint if source.files() is None else None


class _ReleasedTask:
    """Has the `repr` of a built-in task of formats 1 and 2."""

    def __init__(self, task: Any, flags: dict[str, Any]) -> None:
        problem = getattr(task.environment(), "problem", None)  # another --task has none
        self.fields = dict(vars(problem)) if problem else {}
        if "selector" in flags:
            columns = flags["feature_keys"] or ([] if flags["dataset"] else ["weak", "strong"])
            cells = [str(task.row.get(column.strip().lower(), "nan")) for column in columns]
            self.fields |= {"rates": tuple(float(cell.replace(",", ".")) for cell in cells), "row": {}}

    def __repr__(self) -> str:
        return f"Task({', '.join(f'{name}={value!r}' for name, value in self.fields.items())})"

"""What each start of a run ran with: its flags, and digests of its code and its data."""

import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from utils.errors import RunError, require
from utils.logger import read_description
from utils.redaction import HIDDEN, hidden_flag

DIGEST_LENGTH = 6
UNKNOWN = "?"  # the value of a flag that a start did not record
NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


class Start(NamedTuple):
    step: int  # the first that it ran
    settings: dict[str, Any]  # the script's name, the flags, and then the digests
    typed: set[str]  # the flags on its command line


def read_starts(folder: Path, last_step: int) -> list[Start]:
    """Those that have left a step in the log, which ends at `last_step`; or else the newest."""
    records = read_description(folder)["starts"] or [{"step": 0}]  # format 1 lists none
    commands = [_typed_flags(record.get("command", "")) for record in records]
    flags = _flags_of_each(folder, records, commands)
    starts: list[Start] = []
    for record, own_flags, command in zip(records, flags, commands, strict=True):
        step = record.get("step", 0)
        starts = [start for start in starts if start.step < step]  # this one ran the steps of the others again
        starts.append(Start(step, _settings(record, own_flags), set(command)))
    return [start for start in starts if start.step <= last_step] or starts[-1:]


def over_time(starts: list[Start]) -> dict[str, Any]:
    """Each setting's value, or as text all its values, with the step at which each later one took over."""
    settings = {}
    for name in dict.fromkeys(name for start in starts for name in start.settings):
        first, *later = [start for start in starts if name in start.settings]
        settings[name] = current = first.settings[name]
        for start in later:
            if as_text(start.settings[name]) != as_text(current):
                current = start.settings[name]
                settings[name] = f"{as_text(settings[name])}→{as_text(current)}@{start.step}"
    return settings


def as_text(value: Any) -> str:
    """The same for a value from YAML, from JSON and from a command line."""
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return HIDDEN.sub("<hidden>", str(value))  # which variable held a secret makes no experiment


def _settings(record: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    source = record.get("source", {})
    scripts = [name for name in source if name.endswith(".py") and "/" not in name]
    settings = {"script": "+".join(scripts) or "unrecorded"}  # so a format 1 run, which lacks later flags, stands apart
    settings |= {name: _without_secrets(name, value) for name, value in flags.items()}
    digests = source | record.get("shared_code", {})
    if "data" in record:
        digests["data"] = record["data"]
    settings |= {name: str(digest)[:DIGEST_LENGTH] for name, digest in digests.items()}
    if "shared_code" not in record and record.get("commit"):  # all that is known of that code
        settings["commit"] = record["commit"]
    return settings


def _without_secrets(name: str, value: Any) -> Any:
    """The first releases stored them in the clear. Whether this shell has one in a variable must not show."""
    if isinstance(value, list):
        return [_without_secrets(name, item) for item in value]
    if not isinstance(value, str):
        return value
    hidden = hidden_flag(name, value)
    return value if hidden == value else HIDDEN.sub("<hidden>", hidden)


# ---- Starts that have not recorded their flags ----


def _flags_of_each(folder: Path, records: list[dict[str, Any]], commands: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """config.yaml has those of the last start. Going back from there, the commands tell what changed."""
    flags = [records[-1].get("flags") or _read_config(folder / "config.yaml")]
    typed_so_far = [commands[0]]  # a resume keeps what it is not given
    for command in commands[1:]:
        typed_so_far.append(typed_so_far[-1] | command)
    for place in reversed(range(len(records) - 1)):
        recorded = records[place].get("flags")
        flags.insert(0, recorded or _earlier_flags(flags[0], typed_so_far[place], commands[place + 1]))
    if len({typed.get("config") for typed in typed_so_far}) > 1 and "flags" not in records[0]:
        # The presets' values are lost, so their names have to do.
        flags = [own | {"config": typed.get("config")} for own, typed in zip(flags, typed_so_far, strict=True)]
    return flags


def _earlier_flags(later: dict[str, Any], typed: dict[str, Any], typed_later: dict[str, Any]) -> dict[str, Any]:
    flags = dict(later)
    for name, value in later.items():
        if typed.get(name) == typed_later.get(name):
            continue
        flags[name] = typed.get(name, UNKNOWN)
        if isinstance(value, list) and name in typed and not isinstance(typed[name], list):
            flags[name] = [typed[name]]
    return flags


def _typed_flags(command: str) -> dict[str, Any]:
    words_of: dict[str, list[str]] = {}
    words: list[str] = []
    for word in shlex.split(command):
        if word.startswith("--"):
            flag, equals, value = word.removeprefix("--").partition("=")
            words = words_of[flag.replace("-", "_")] = [value] if equals else []
        else:
            words.append(word)
    typed: dict[str, Any] = {}
    for name, words in words_of.items():
        values = [float(word) if NUMBER.fullmatch(word) else word for word in words]
        if not values:
            typed[name.removeprefix("no_")] = not name.startswith("no_")
        elif values != ["auto"]:  # that is no value, but leaves it open
            typed[name] = values[0] if len(values) == 1 else values
    return typed


def _read_config(path: Path) -> dict[str, Any]:
    """Its interpolations stand for secrets, and are not resolved."""
    text = re.sub(r"(?<!\\)\$\{oc\.env:(\w+)\}", r"<hidden:\1>", path.read_text("utf-8-sig", errors="replace"))
    try:
        flags = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise RunError(f"{path} is damaged: {error}") from error
    require(isinstance(flags, dict), f"{path} is damaged: expected `flag: value` lines")
    return flags

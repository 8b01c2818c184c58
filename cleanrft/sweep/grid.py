"""From `--grid`, `--setting` and `--seeds` to the runs: the flags and the folder of each."""

import functools
import hashlib
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cleanrft.__main__ import located
from utils.config import read_preset
from utils.errors import RunError, require
from utils.redaction import HIDDEN, hidden_command, hidden_flag, hide

Flags = dict[str, list[str]]  # the words of each flag's value, by its name without the leading dashes
Choice = tuple[str, list[str]]  # a part of a folder's name, and the words that it adds to the command
NO_SETTING = "default"
MAX_PART_CHARS, MAX_NAME_CHARS = 60, 240
RESERVED = {
    "seed": "use --seeds",
    "output-dir": "each run gets a folder of its own",
    "inspect": "use `cleanrft run`",
    "debug": "use `cleanrft run`",
}


@dataclass(frozen=True)
class Run:
    script: Path
    setting_folder: Path
    seed: int
    given: list[str]  # the common flags, then the setting's, which beat them

    @property
    def folder(self) -> Path:
        return self.setting_folder / f"seed_{self.seed}"

    @property
    def name(self) -> str:
        return f"{self.setting_folder.name}/{self.folder.name}"

    @property
    def words(self) -> list[str]:
        """In a folder with no checkpoint, --resume starts from the beginning."""
        own = ["--seed", str(self.seed), "--output-dir", str(self.folder), "--resume"]
        flags = self.flags()
        if flags.get("logger") and "run-name" not in flags:  # a tracker would call it by its seed alone
            own += ["--run-name", self.name]
        return [str(self.script), *self.given, *own]

    def flags(self) -> Flags:
        """What the command and its preset say, without secrets. The script's defaults are not known here."""
        flags = _flags_in(hidden_command(self.given))
        flags.pop("resume", None)
        if "config" in flags:
            flags = _flags_of_preset(flags.pop("config")[-1]) | flags
        return {name: [_without_secrets(word) for word in words] for name, words in flags.items()}


def plan_runs(
    script: Path, output: Path, common: list[str], grids: list[list[str]], named: list[list[str]], seeds: list[int]
) -> list[Run]:
    """Each setting runs with the first seed before any runs with the second, so a comparison comes early."""
    require(min(seeds) >= 0 and len(set(seeds)) == len(seeds), "--seeds must differ, and none may be negative")
    axes = [_grid_choices(flag, values) for flag, *values in grids]
    axes.sort(key=lambda choices: choices[0][0])  # so that their order in the command changes no folder's name
    if named:
        axes.insert(0, [_named_choice(name, entries) for name, *entries in named])
    find = functools.cache(lambda word: located(word, script.parent))  # it then prints each note once

    settings = []
    for choices in itertools.product(*axes):
        name = "+".join(part for part, _ in choices) or NO_SETTING
        varied = [word for _, words in choices for word in words]
        _refuse_repeats([flag for _, words in choices for flag in _flags_in(words)], "a setting's flag")
        for flag in _flags_in(common + varied).keys() & RESERVED:
            raise RunError(f"a sweep takes no --{flag}: {RESERVED[flag]}")
        settings.append((_shortened(name, name, MAX_NAME_CHARS), [find(word) for word in common + varied]))
    _refuse_repeats([name.lower() for name, _ in settings], "the setting")  # some file systems ignore case
    return [Run(script, output / name, seed, given) for seed in seeds for name, given in settings]


def _without_secrets(word: str) -> str:
    """The same for a new secret, and whether or not a variable holds it."""
    return HIDDEN.sub("<hidden>", hide(word))


def _refuse_repeats(names: list[str], what: str) -> None:
    for name, count in Counter(names).items():
        require(count == 1, f"{what} {name} is given twice")


def _grid_choices(flag: str, values: list[str]) -> list[Choice]:
    require(values and "=" not in flag, "--grid takes a flag's name and its values, as in --grid group-size 4 8")
    choices = []
    for value in values:
        words = _as_words(flag, value)
        shown = " ".join(hidden_command(words)[1:]) or value.lower()  # a switch has no words of its own
        choices.append((f"{_flag_name(flag)}_{_safe(_without_secrets(shown))}", words))
    return choices


def _named_choice(name: str, entries: list[str]) -> Choice:
    usage = "--setting takes a name of letters, digits, _ . and -, then its flags, as in --setting big group-size=16"
    require(re.fullmatch(r"\w[\w.-]*", name, re.ASCII) and all("=" in entry for entry in entries), usage)
    words = []
    for entry in entries:
        flag, _, value = entry.partition("=")
        words += _as_words(flag, value)
    return name, words


def _as_words(flag: str, value: str) -> list[str]:
    name = _flag_name(flag)
    require(re.fullmatch(r"[a-z][a-z\d-]*", name), f"{flag!r} is no flag's name")
    if value.lower() == "true":
        return [f"--{name}"]
    if value.lower() == "false":
        return [f"--no-{name}"]
    if not value.startswith("["):
        return [f"--{name}", value]
    try:
        items = yaml.load(value, yaml.BaseLoader)  # which leaves each item as it is written
    except yaml.YAMLError:
        items = None
    is_list = isinstance(items, list) and all(isinstance(item, str) for item in items)
    require(is_list, f"""a value of {name} starts with [ and is no list of words: write it as '[one, "two, three"]'""")
    return [f"--{name}", *items]


def _safe(value: str) -> str:
    """For a folder's name. It depends on this value alone, so it stays the same when the grid grows."""
    readable = re.sub(r"[^\w.-]+", "-", value, flags=re.ASCII).strip("-")
    return _shortened(readable, value, MAX_PART_CHARS)


def _shortened(name: str, original: str, limit: int) -> str:
    """A name that has lost anything ends in a digest, which keeps it distinct. A path's end says most."""
    if name == original and len(name) <= limit:
        return name
    digest = hashlib.sha256(original.encode(errors="surrogateescape")).hexdigest()[:6]
    return f"{name[-limit:].lstrip('.-')}-{digest}"


def _flag_name(written: object) -> str:
    return str(written).strip().lstrip("-").replace("_", "-").lower()


def _flags_in(words: list[str]) -> Flags:
    """The last of a repeated flag counts, as in the recipes."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            groups.append(word.split("=", 1))
        else:
            require(groups, f"{word!r} follows no flag")
            groups[-1].append(word)
    flags = {}
    for flag, *values in groups:
        name = _flag_name(flag)
        if name.startswith("no-") and not values:
            flags[name.removeprefix("no-")] = ["false"]
        else:
            flags[name] = values or ["true"]
    return flags


def _flags_of_preset(path: str) -> Flags:
    flags = {}
    for key, value in read_preset(path).items():
        items = value if isinstance(value, list) else [value]
        flags[_flag_name(key)] = [hidden_flag(str(key), _as_word(item)) for item in items]
    return flags


def _as_word(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)

"""What `cleanrft convert` does with each key of another trainer's config. The rules are also the docs' tables.

A rule's `keys` are dotted paths with spaces between them, in which `*` stands for anything.
"""

import fnmatch
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from utils.config import flag_types, validate


@dataclass
class Carry:
    """The first of the keys that is set, or else the source's default, becomes a flag."""

    keys: str
    flag: str
    default: Any = None
    names: dict[Any, Any] | None = None  # our value for each of theirs; any other is an error
    harmless: Any = None  # if given, any other value is an error in a recipe that lacks the flag


@dataclass
class Derive:
    """The source's own function reads these."""

    keys: str
    how: str


@dataclass
class Drop:
    keys: str
    reason: str


@dataclass
class Demand:
    """Any other value would change the method."""

    keys: str
    allowed: tuple[Any, ...]
    reason: str


Rule = Carry | Derive | Drop | Demand


def flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


class Translation:
    def __init__(self, config: dict[str, Any]) -> None:
        entries = dict(flattened(config))
        self.values = {key: value for key, value in entries.items() if value not in (None, "", [], [""])}
        self.left_out = {key: "it is empty" for key in entries if key not in self.values}  # each with its reason
        self.used: set[str] = set()
        self.preset: dict[str, Any] = {}
        self.errors: list[str] = []
        self.notes: list[str] = []
        self.recipe = ""
        self.flags: dict[str, Any] = {}  # the recipe's, with their types
        self.ranks = 1  # of all nodes
        self.nodes = 1

    def choose(self, recipe: str) -> None:
        self.recipe = recipe
        self.flags = flag_types(importlib.import_module(recipe).Args)

    def matching(self, keys: str) -> list[str]:
        return [key for pattern in keys.split() for key in self.values if fnmatch.fnmatchcase(key, pattern)]

    def get(self, keys: str, default: Any = None, kind: Any = Any) -> Any:
        """The value of the first of these keys that is set."""
        found = self.matching(keys)
        if not found:
            return default
        self.used.add(found[0])
        self.left_out.pop(found[0], None)  # it may have been overruled for another flag
        for overruled in set(found[1:]) - self.used:
            self.left_out[overruled] = f"{found[0]} comes first"
        return validate(kind, self.values[found[0]], found[0])

    def count(self, keys: str, default: int | None = None) -> Any:
        return self.get(keys, default, PositiveInt)

    def put(self, flag: str, value: Any, origin: str = "") -> None:
        if value is not None:
            self.preset[flag] = validate(self.flags[flag], value, origin or f"the derived {flag}")

    def refuse(self, keys: str, reason: str) -> None:
        found = self.matching(keys)
        self.errors.append(f"{found[0] if found else keys.split()[0]}: {reason}")

    def apply(self, rules: Sequence[Rule]) -> None:
        for rule in rules:
            if isinstance(rule, Carry):
                self._carry(rule)
                continue
            for key in self.matching(rule.keys):
                if key in self.used or key in self.left_out:
                    continue
                if isinstance(rule, Derive):
                    self.left_out[key] = "it has no effect with these settings"
                    continue
                self.left_out[key] = rule.reason
                if isinstance(rule, Demand) and self.values[key] not in rule.allowed:
                    self.refuse(key.replace("[", "[[]"), f"is {self.values[key]!r}, but {rule.reason}")

    def _carry(self, rule: Carry) -> None:
        found = self.matching(rule.keys)
        value = self.get(rule.keys, rule.default)
        if value is None:
            return
        if rule.flag not in self.flags:
            lack = f"{self.recipe}.py has no {as_flag(rule.flag)}"
            self.left_out |= dict.fromkeys(found, lack)
            if rule.harmless is not None and value != rule.harmless:
                self.refuse(rule.keys, f"is {value!r}{'' if found else ' by default'}, but {lack}")
        elif rule.names is None:
            self.put(rule.flag, value, rule.keys.split()[0])
        elif value in list(rule.names):
            self.put(rule.flag, rule.names[value])
        else:
            self.refuse(rule.keys, f"is {value!r}, but {as_flag(rule.flag)} has only {list(rule.names)} of these")

    def not_carried(self) -> dict[str, str]:
        unknown = [key for key in self.values if key not in self.used and key not in self.left_out]
        return self.left_out | dict.fromkeys(unknown, "it is unknown to this command; check that it does not matter")


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _with_parent(key: str) -> str:
    """The end of a key, from its nearest parent that is no index in a list. Many keys share their last name."""
    parts = key.split(".")
    is_in_list = len(parts) > 2 and (parts[-2].isdigit() or parts[-2] == "*")
    return ".".join(parts[-3:] if is_in_list else parts[-2:])


def as_markdown(rules: Sequence[Rule]) -> Iterator[dict[str, str]]:
    """The rows of a table of the rules."""
    for rule in rules:
        names = [_with_parent(key) for key in rule.keys.split()]
        if isinstance(rule, Carry):
            here = f"`{as_flag(rule.flag)}`"
        elif isinstance(rule, Derive):
            here = rule.how
        elif isinstance(rule, Drop):
            here = f"none: {rule.reason}"
        else:
            allowed = " or ".join(f"`{value}`" for value in rule.allowed)
            here = f"{f'only {allowed}' if allowed else 'an error'}: {rule.reason}"
        yield {"Setting": ", ".join(f"`{name}`" for name in dict.fromkeys(names)), "Here": here}

"""Flags and presets: a flag beats a preset, which beats the default."""

import argparse
import dataclasses
import difflib
import json
import os
import re
import sys
import typing
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
import tyro
import yaml
from tyro._docstrings import get_field_docstring

from utils import migration
from utils.errors import RunError, require
from utils.files import open_text
from utils.flags import NAMES_DATA, RunFlags
from utils.job import say
from utils.redaction import HIDDEN, hidden_command, hidden_flag

Args = TypeVar("Args", bound=RunFlags)
ROOT = Path(__file__).parents[1]
NOT_SETTINGS = ("config", "resume", "inspect", "debug")  # these say how to start, not which experiment to run
LIMITS = {"total_steps", "epochs"}
MAX_PRESET_CHARS = 1_000_000


def parse_args(cls: type[Args], argv: list[str] | None = None) -> Args:
    argv = sys.argv[1:] if argv is None else argv
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    path = early.parse_known_args(argv)[0].config
    preset = _preset_values(cls, path) if path else {}
    if "--help" in argv or "-h" in argv:
        _show_help(cls, {name: hidden_flag(name, value) for name, value in preset.items()})
    args = _parse(cls, argv, preset)

    written = {_flag_name(word.partition("=")[0]) for word in argv if word.startswith("--")}
    unused = sorted(name for name in written if not _is_offered(cls, name.removeprefix("no_")))
    require(not unused, f"this command takes no {', '.join('--' + name.replace('_', '-') for name in unused)}")
    folder = Path(args.output_dir).expanduser()
    if args.resume and migration.began_under_other_preset(folder, args.config):
        say(f"{args.config} has changed since {folder} began, so the run keeps its stored values")
        preset = {"output_dir": args.output_dir}
    given = preset.keys() | written
    names_data = args.config or any(NAMES_DATA in typing.get_args(flag_types(cls).get(name)) for name in given)
    implied = {}  # what stands between the preset and the defaults
    if args.resume and (not names_data or migration.first_format(folder) < migration.FORMAT):
        implied = _stored_values(args, folder, given)
    if not implied and not names_data and args.demo:
        implied = _demo_values(args, given)
    return _parse(cls, argv, implied | preset) if implied else args


def _is_offered(cls: Any, name: str) -> bool:
    return cls.offered is None or name in cls.offered


def _parse(cls: type[Args], argv: list[str], defaults: dict[str, Any]) -> Args:
    try:
        args = tyro.cli(cls, args=argv, default=cls(**defaults), console_outputs=False)
    except SystemExit:
        tyro.cli(cls, args=hidden_command(argv), default=cls(**defaults))  # the same complaint, without the secrets
        raise
    for name, annotation in flag_types(cls).items():
        flag, value = "--" + name.replace("_", "-"), vars(args)[name]
        require(not HIDDEN.search(str(value)), f"{flag} had a secret, which was not stored: give {flag} again")
        hidden_flag(name, value)
        validate(annotation, value, flag)
    return args


def _stored_values(args: RunFlags, folder: Path, given: set[str]) -> dict[str, Any]:
    """The flags of the run in the folder that this command does not give."""
    stored = migration.stored_flags(folder)
    if any(stored.get(name) != vars(args)[name] for name in given & LIMITS):  # the old limit must not end the run
        given = given | LIMITS
    values = {}
    for name, annotation in flag_types(type(args)).items():
        if name in stored and name not in given:
            values[name] = validate(annotation, _with_secrets(stored[name]), f"{folder}: {name}")
    if values:
        say(f"A flag that is not given keeps the value that {folder} has stored")
    return values


def _with_secrets(value: Any) -> Any:
    """A secret that came from an environment variable comes from there again."""
    if isinstance(value, list):
        return [_with_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    return HIDDEN.sub(lambda hidden: os.environ.get(hidden[1] or "", hidden[0]), value)


def _demo_values(args: RunFlags, given: set[str]) -> dict[str, Any]:
    say(f"No task, data or preset is given, so this run takes {args.demo}")
    demo = _preset_values(type(args), str(ROOT / str(args.demo)))
    if given & LIMITS:  # the demo's limit must not end the run before the user's
        return {name: value for name, value in demo.items() if name not in LIMITS}
    return demo


def flag_types(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _flag_name(written: object) -> str:
    return str(written).strip().lstrip("-").replace("-", "_").lower()


def _preset_values(cls: Any, path: str) -> dict[str, Any]:
    types, plain_types = flag_types(cls), typing.get_type_hints(cls)
    preset = migration.current_flags(read_preset(path))
    if not preset:
        return {}
    text = preset_text(path)
    as_written = _json_object(text, parse_float=str, parse_int=str) or yaml.load(text, yaml.BaseLoader)
    values = {}
    for key, value in preset.items():
        name = _flag_name(key)
        nearest = difflib.get_close_matches(name, types, n=1, cutoff=0)[0]
        require(name in types, f"{path}: unknown key {key!r}; did you mean {nearest!r}?")
        require(name not in values, f"{path}: {name} is set twice")
        is_number = isinstance(value, int | float) and "${" not in str(as_written.get(key, "${"))
        if is_number and plain_types[name] in (str, str | None):
            value = str(as_written[key])  # the revision 1.10 is not the number 1.1
        if typing.get_origin(plain_types[name]) is tuple and isinstance(value, str | dict):
            value = [value if isinstance(value, str) else json.dumps(value)]
        hidden_flag(name, value)  # before a message can show it
        values[name] = validate(types[name], value, f"{path}: {key}")
    return {name: value for name, value in values.items() if _is_offered(cls, name)}


def validate(annotation: Any, value: object, where: str) -> Any:
    config = pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
    try:
        return pydantic.TypeAdapter(annotation, config=config).validate_python(value)
    except pydantic.ValidationError as error:
        raise RunError(f"{where}: {error.errors()[0]['msg'].lower()}, not {value!r}") from error


def _with_one_default(comment: str, value: Any) -> tuple[str, str | None]:
    """A flag's help, and what follows it: None is tyro's own note of the default."""
    if "(default: " not in comment:
        return comment, "(default: none)" if value in ((), None) else None
    if value in ((), None):  # the comment says what that means
        return comment, ""
    return comment.replace("(default: ", "(if None: "), None  # a preset or the recipe has set it


def _show_help(cls: Any, preset: dict[str, Any]) -> None:
    """Print a box of flags for each class that `cls` inherits from, the recipe's own first, and exit."""
    defaults = cls(**preset)
    boxes: dict[type, list[Any]] = {base: [] for base in cls.__mro__}
    for name, annotation in flag_types(cls).items():
        declared_in = [base for base in cls.__mro__ if name in vars(base).get("__annotations__", {})]
        comments = [get_field_docstring(base, name, ()) for base in declared_in]
        comment = next((text for text in comments if text), None)
        group = declared_in[-1] if declared_in[-1].__name__.endswith("Flags") else cls
        if _is_offered(cls, name):
            comment, hint = _with_one_default(comment or "", getattr(defaults, name))
            boxes[group].append((name, Annotated[annotation, tyro.conf.arg(help=comment, help_behavior_hint=hint)]))

    page = []  # tyro draws a box for each nested dataclass
    for base, fields in boxes.items():
        if fields:
            title = "method" if base is cls else base.__name__.removesuffix("Flags").lower()
            box = dataclasses.make_dataclass(title, fields, frozen=True, eq=False)
            about = tyro.conf.arg(help="" if base is cls else base.__doc__)
            default = box(**{name: getattr(defaults, name) for name, _ in fields})
            page.append((title, Annotated[box, about], dataclasses.field(default=default)))
    page_class = dataclasses.make_dataclass("Help", page)
    tyro.cli(page_class, args=["--help"], description=cls.__doc__, config=(tyro.conf.OmitArgPrefixes,))


class _ValueLoader(yaml.SafeLoader):
    """Reads 1e-6 as a number, as a preset does. PyYAML asks for a point and a sign."""


_ValueLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), None)


def name_values(entries: typing.Iterable[str], flag: str) -> dict[str, Any]:
    """Each entry is `name=value`, with a value as in YAML, or a JSON object."""
    values: dict[str, Any] = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        is_object = entry.lstrip().startswith("{")
        require(equals or is_object, f"{flag} takes name=value, not {entry!r}")
        try:
            values |= json.loads(entry) if is_object else {name: yaml.load(value, _ValueLoader)}
        except (yaml.YAMLError, ValueError) as error:
            raise RunError(f"{flag} {entry}: {error}") from error
    return values


def preset_text(path: str) -> str:
    with open_text(Path(path).expanduser()) as file:
        text = file.read(MAX_PRESET_CHARS + 1)
    require(len(text) <= MAX_PRESET_CHARS, f"{path}: a preset holds at most {MAX_PRESET_CHARS:,} characters")
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON with a trailing comma is left to YAML, which forbids tabs
    return text


def _json_object(text: str, **options: Any) -> dict[str, Any] | None:
    """None where the text is not one. YAML reads most JSON too, but not all of its escapes."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError  # the YAML reader names the key
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=without_repeats, **options)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def read_preset(path: str) -> dict[Any, Any]:
    from omegaconf import OmegaConf, errors

    text = preset_text(path)
    try:
        values = _json_object(text)
        is_mapping = values is not None or isinstance(yaml.compose(text), yaml.MappingNode | None)
        require(is_mapping, f"{path}: expected `flag: value` lines")
        preset = OmegaConf.create(text if values is None else values)
        return typing.cast(dict[Any, Any], OmegaConf.to_container(preset, resolve=True))
    except (yaml.YAMLError, errors.OmegaConfBaseException) as error:
        raise RunError(f"{path}: {error}") from error


def settings(args: RunFlags) -> dict[str, Any]:
    """The flags that describe the experiment, as plain JSON values, and without secrets."""
    values = {name: value for name, value in dataclasses.asdict(args).items() if _is_offered(type(args), name)}
    return {name: hidden_flag(name, value) for name, value in values.items() if name not in NOT_SETTINGS}


def as_yaml(values: dict[str, Any]) -> str:
    from omegaconf import OmegaConf

    return OmegaConf.to_yaml({name: _literal(value) for name, value in values.items()})


def _literal(value: Any) -> Any:
    """So that it reads back as it is. A secret that came from the environment comes from there again."""
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if not isinstance(value, str):
        return value
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # `${` and the backslashes before it
    return HIDDEN.sub(lambda hidden: f"${{oc.env:{hidden[1]}}}" if hidden[1] else hidden[0], escaped)

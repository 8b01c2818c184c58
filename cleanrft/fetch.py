"""Download a preset's data, and write a preset that reads the copies. The recipe then builds its split and shows it.

    cleanrft fetch mix_chord data/chord --config configs/mix_chord/chord_phi.yaml

Each set on the Hub becomes one Parquet file in FOLDER, with its rows in order. Local files stay where they are.
"""

import argparse
import hashlib
import importlib
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub

from cleanrft.__main__ import located
from cleanrft.installed import RECIPES
from tasks.contract.splits import named_sources
from utils.config import as_yaml, parse_args, settings
from utils.errors import RunError, require
from utils.job import say
from utils.sources import Source

# Paths that presets name, for a file that is only one part of its repository's split.
HUB_FILES = {"data/train/math__combined_54.4k.parquet": ("LLM360/guru-RL-92k", "train/math__combined_54.4k.parquet")}
DATA_FLAGS = ("dataset", "eval_dataset", "expert_dataset", "eval_sets", "mailbox", "graph", "eval_graph")


def main(words: list[str]) -> None:
    usage = "cleanrft fetch RECIPE FOLDER [flags of the recipe]"
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("cleanrft fetch", usage, __doc__, formatter_class=layout)
    parser.add_argument("recipe", choices=RECIPES, type=lambda word: word.removesuffix(".py"))
    parser.add_argument("folder", type=Path, help="for the data and preset.yaml")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="of the recipe, such as --config")
    given = parser.parse_args(words)
    recipe = importlib.import_module(given.recipe)
    args = parse_args(recipe.Args, [located(word) for word in given.flags])
    names_data = any(settings(args).get(name) for name in DATA_FLAGS)
    require(names_data, "there is nothing to fetch: give a --dataset, or a --config that names data")
    preset = given.folder / "preset.yaml"
    require(not preset.exists(), f"{given.folder} holds fetched data already: choose another folder")
    given.folder.mkdir(parents=True, exist_ok=True)

    args = replace(args, **local_sources(args, given.folder))
    defaults = settings(recipe.Args())
    preset.write_text(as_yaml({name: value for name, value in settings(args).items() if value != defaults[name]}))
    say(f"To train on this data, give the recipe --config {preset}")
    recipe.main(replace(args, inspect=True))


def local_sources(args: Any, folder: Path) -> dict[str, Any]:
    """The new value of each flag that names data."""
    local: dict[str, Any] = {}
    for flag, value in settings(args).items():
        if flag not in DATA_FLAGS or not value:
            continue
        if flag == "eval_sets":
            local[flag] = tuple(
                f"{name}={local_copy(folder / f'eval_set_{name}.parquet', args.evaluation_source(source))}"
                for name, source in named_sources(value).items()
            )
        else:
            local[flag] = local_copy(folder / f"{flag}.parquet", source_of(args, flag, value))
    return local


def source_of(args: Any, flag: str, name: str) -> Source:
    """With the split, subset and revision that the recipe reads."""
    if flag == "dataset":
        return args.training_source(name)
    if flag == "eval_dataset":
        return args.evaluation_source(name)
    if flag == "expert_dataset":
        return Source(name, args.expert_split)
    return Source(name)


def local_copy(path: Path, source: Source) -> str:
    """The source's own name if it is on this machine, or else `path`, once that holds its rows."""
    if Path(source.name).expanduser().exists():
        return source.name
    if source.name in HUB_FILES:
        shutil.copyfile(download(*HUB_FILES[source.name], source.revision), path)
    else:
        source.files()  # it refuses what is no Hub id
        source.load_dataset().to_parquet(path)
    with path.open("rb") as file:
        say(f"{source.name} is now {path}, with SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()}")
    return str(path.resolve())


def download(repository: str, file: str, revision: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, repo_type="dataset", revision=revision))
    except Exception as error:  # the Hub's client raises many unrelated types for a wrong name, a login or the network
        raise RunError(f"{file} of {repository} did not download: {error}") from error

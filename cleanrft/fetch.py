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
from tasks.contract.splits import eval_subset, named_sources
from utils.config import as_yaml, parse_args, settings
from utils.data import load_dataset, local_files
from utils.errors import RunError, require
from utils.job import say

# Paths that presets name, for a file that is only one part of its repository's split.
HUB_FILES = {"data/train/math__combined_54.4k.parquet": ("LLM360/guru-RL-92k", "train/math__combined_54.4k.parquet")}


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
    flags = settings(args)
    parts: dict[str, tuple[Any, ...]] = dict.fromkeys(("mailbox", "graph", "eval_graph"), ("train",))
    if "dataset" in flags:
        parts["dataset"] = (args.dataset_split, args.dataset_subset, args.dataset_revision)
        parts["eval_dataset"] = (args.eval_split, eval_subset(args))
        parts["expert_dataset"] = (flags.get("expert_split"),)

    local: dict[str, Any] = {}
    for name, part in parts.items():
        if flags.get(name):
            local[name] = local_copy(folder / f"{name}.parquet", flags[name], *part)
    if flags.get("eval_sets"):
        local["eval_sets"] = tuple(
            f"{name}={local_copy(folder / f'eval_set_{name}.parquet', source, *parts['eval_dataset'])}"
            for name, source in named_sources(args.eval_sets).items()
        )
    return local


def local_copy(path: Path, source: str, split: str, subset: str | None = None, revision: str | None = None) -> str:
    """The source itself if it is on this machine, or else `path`, once that holds its rows."""
    if Path(source).expanduser().exists():
        return source
    if source in HUB_FILES:
        shutil.copyfile(download(*HUB_FILES[source], revision), path)
    else:
        local_files(source, split)  # it refuses what is no Hub id
        load_dataset(source, split, subset, revision).to_parquet(path)
    with path.open("rb") as file:
        say(f"{source} is now {path}, with SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()}")
    return str(path.resolve())


def download(repository: str, file: str, revision: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, repo_type="dataset", revision=revision))
    except Exception as error:  # the Hub's client raises many unrelated types for a wrong name, a login or the network
        raise RunError(f"{file} of {repository} did not download: {error}") from error

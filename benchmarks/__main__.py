"""List the published figures, or rerun one and see whether its claim holds.

    python -m benchmarks
    python -m benchmarks demo --seeds 7 8 9

A rerun starts from nothing, in a new folder under runs/benchmarks. It exits with 1 if the claim does not hold.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import tables
from benchmarks.figures import FIGURES, Figure
from benchmarks.tables import RESULTS, ROOT, Result


def listing() -> str:
    rows = [["name", "minutes", "claim"]]
    for name, figure in FIGURES.items():
        rows.append([name, str(figure.minutes), figure.claim + (f" Needs {figure.needs}." if figure.needs else "")])
    width = max(map(len, FIGURES))
    lines = [f"{name:<{width}}  {minutes:>7}  {claim}" for name, minutes, claim in rows]
    return "\n".join([*lines, "\nThe minutes are about those of two CPU cores."])


def with_seeds(commands: dict[str, str], seeds: list[int]) -> dict[str, str]:
    """The commands by the names of their results. A learning run has one for each seed, and an experiment takes all."""
    seeded = {}
    for name, command in commands.items():
        if "learning.py" not in command:
            seeded[name] = f"{command} --seeds {' '.join(map(str, seeds))}"
            continue
        for seed in seeds:
            own_name = re.sub(r"_\d+$", "", name) + f"_{seed}"
            unseeded = re.sub(r" --seed \d+", "", command.replace(f"--save {name} ", f"--save {own_name} "))
            seeded[own_name] = f"{unseeded} --seed {seed}"
    return seeded


def rerun(commands: dict[str, str], folder: Path) -> dict[str, Result]:
    for command in dict.fromkeys(commands.values()):
        print(f"$ {command}", flush=True)
        _, *words = shlex.split(command)
        if subprocess.run([sys.executable, *words], cwd=ROOT, env=os.environ | {tables.RERUN: str(folder)}).returncode:
            sys.exit("error: that command failed")
    return {name: json.loads((folder / "results" / f"{name}.json").read_text()) for name in commands}


def show(title: str, figure: Figure, results: dict[str, Result]) -> None:
    hardware = ", ".join(dict.fromkeys(result["hardware"] for result in results.values()))
    print(f"\n{title}, on {hardware}:")
    for kind in figure.tables.split():
        print(tables.as_markdown([row for result in results.values() for row in tables.KINDS[kind](result)]))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("name", nargs="?", choices=FIGURES, metavar="NAME", help="the figure to rerun")
    parser.add_argument("--seeds", type=int, nargs="+", help="in the place of the stored ones")
    parser.add_argument("--data", type=Path, help="the folder of public data, for a figure that needs it")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--small", action="store_true", help="only see that it runs, at a size that proves nothing")
    choice.add_argument("--save", action="store_true", help="store the new results, and rebuild the docs' tables")
    options = parser.parse_args()
    if not options.name:
        print(listing())
        return

    figure = FIGURES[options.name]
    stored = {name: tables.load(name) for name in figure.results.split()}
    commands = {name: result["command"] for name, result in stored.items()}
    learns = figure.tables in ("learning", "arms checks")
    if options.seeds and not learns:
        parser.error(f"{options.name} learns nothing, and takes no --seeds")
    if learns and (options.seeds or options.small):
        commands = with_seeds(commands, options.seeds or [0])
    if options.data and "--data" not in figure.needs:
        parser.error(f"{options.name} reads no public data, and takes no --data")
    if options.data:
        flag = shlex.join(["--data", str(options.data)])
        commands = {name: f"{command} {flag}" for name, command in commands.items()}
    if options.small:
        commands = {name: f"{command} {figure.small}" for name, command in commands.items()}
    (ROOT / "runs/benchmarks").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{options.name}-", dir=ROOT / "runs/benchmarks"))
    results = rerun(commands, folder)

    show("Stored", figure, stored)
    show("Now", figure, results)
    print(f"The runs are in {folder.relative_to(ROOT)}\nClaim: {figure.claim}")
    if options.small:
        print("It is not checked at this size.")
        return
    if options.save:
        shutil.copytree(folder / "results", RESULTS, dirs_exist_ok=True)
        tables.rebuild()
    holds = figure.holds(list(results.values()))
    print("It holds." if holds else "It does not hold.")
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()

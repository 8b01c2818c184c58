"""Run a script over a grid of flags and seeds, into FOLDER/SETTING/seed_N. Run it again to finish what is left.

Every other flag goes to the script. A VALUE is one word, `true` or `false` for a switch, or '[a, b]' for several words.
docs/sweeps.md has examples.
"""

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from cleanrft.__main__ import LAUNCHER, find_script, located
from cleanrft.sweep import pool, records, slots
from cleanrft.sweep.grid import Run, plan_runs
from utils.errors import require
from utils.job import say
from utils.redaction import HIDDEN, hidden_command, hide

USAGE = "cleanrft sweep [flags of accelerate launch] RECIPE --output-dir FOLDER [options] [flags of the recipe]"


def make_parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("cleanrft sweep", USAGE, __doc__, formatter_class=layout, allow_abbrev=False)
    add = parser.add_argument
    add("--output-dir", type=Path, required=True, metavar="FOLDER", help="for all the runs")
    add("--grid", nargs="+", action="append", default=[], metavar=("FLAG", "VALUE"), help="several give their product")
    add("--setting", nargs="+", action="append", default=[], metavar=("NAME", "FLAG=VALUE"), help="flags set together")
    add("--seeds", nargs="+", type=int, default=[0], metavar="N", help="each setting runs with each (default: 0)")
    add("--jobs", type=int, metavar="N", help="runs at once (default: 1, or as many as --gpus-per-run allows)")
    add("--gpus-per-run", type=int, metavar="N", help="for trainer and servers together (default: an equal share)")
    add("--accept-changes", action="store_true", help="keep and resume runs that began with other flags or code")
    add("--print-commands", action="store_true", help="one a line, for a cluster; run and write nothing")
    return parser


def main(words: list[str]) -> None:
    hidden_command(words)  # from now on, no message shows their secrets
    parser = make_parser()
    scripts = [(place, script) for place, word in enumerate(words) if (script := find_script(word))]
    if not scripts and {"-h", "--help"} & set(words):
        parser.parse_args(["--help"])
    require(scripts, f"give a recipe's name or a script's path: {USAGE}")
    place, script = scripts[0]
    options, common_flags = parser.parse_known_args(words[place + 1 :])
    output = options.output_dir.expanduser()
    for flag, count in (("--jobs", options.jobs), ("--gpus-per-run", options.gpus_per_run)):
        require(count is None or count > 0, f"{flag} must be at least 1")

    with contextlib.redirect_stdout(sys.stderr):  # notes stay out of the printed commands
        launcher = slots.Launcher([located(word, script.parent) for word in words[:place]])
        runs = plan_runs(script, output, common_flags, options.grid, options.setting, options.seeds)
        runs = records.in_earlier_folders(runs, output)
    if options.print_commands:
        records.refuse_changes(runs, options.accept_changes)
        commands = [[*LAUNCHER, *launcher.flags(run, options.gpus_per_run), *run.words] for run in runs]
        print("\n".join(map(shell_line, commands)))
        return

    places = slots.divide_machine(options.jobs, options.gpus_per_run)
    commands_by_name = {run.name: launcher.command(run, places) for run in runs}
    with pool.stopping_on_signals(), records.claim(output) as lock:
        records.refuse_changes(runs, options.accept_changes)
        waiting = records.unfinished(runs, options.accept_changes)
        say(f"Runs: {len(runs) - len(waiting)} done, {len(waiting)} to run, {len(places)} at once")
        if waiting:
            check_flag_names(script, waiting)
        failures = pool.run_all(waiting, commands_by_name, places, lock)

    say(f"\n{len(runs) - len(failures)} of {len(runs)} runs are done.")
    for failure in failures:
        say(failure)
    say(f"For the table and the curves: cleanrft report {shlex.quote(str(output))}")
    if failures:
        sys.exit(1)


def shell_line(command: list[str]) -> str:
    """A secret is left to the shell, which takes it from the variable that holds it here."""
    line = shlex.join(map(hide, hidden_command(command)))
    require("<hidden>" not in line, "a command would show a secret: export it in an environment variable first")
    require(line.isprintable(), "a flag has a line break or another control character: put its value into a preset")
    return HIDDEN.sub(r"""'"$\1"'""", line)  # it stands within single quotes


def check_flag_names(script: Path, runs: list[Run]) -> None:
    """Against the script's --help, since a flag that only the last setting has would fail hours from now."""
    wide = os.environ | {"COLUMNS": "200"}
    command = [sys.executable, str(script), "--help"]
    shown = subprocess.run(command, env=wide, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    known = set(re.findall(r"--[\w-]+", shown.stdout.replace("_", "-")))
    if "--output-dir" not in known:
        say(f"note: `{script} --help` lists no flags, so they are not checked before the runs start")
        return
    given = {word.partition("=")[0].replace("_", "-") for run in runs for word in run.words if word.startswith("--")}
    require(given <= known, f"{script} has no flag {', '.join(sorted(given - known))}")

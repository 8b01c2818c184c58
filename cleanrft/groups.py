"""Which runs are seeds of one experiment, and what each such group is called."""

import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cleanrft.runs import Curve, RunFolder
from cleanrft.starts import Start, as_text, over_time
from utils.errors import require
from utils.job import say

# These say where a run is stored and logged, how often, and when it gives up. They change no step's result.
OPERATIONAL = re.compile(
    "output_dir|run_name|project|logger|keep_checkpoints|keep_episodes|save_interval|eval_interval|async_save"
    "|upload_url|hub_repo|hub_public|export_dtype|mail_cache|profile_steps|server_url|.*_port|.*_timeout|patience"
    "|max_logprob_gap|gap_per_lag|engine_memory_share|engine_cpu_cache_gb|sync_bucket_mb"
)
LIMITS = ("total_steps", "epochs", "rounds")
LONG_PATH = re.compile(r"(?=[^\s=,→\[]*/)[^\s=,→\[\]@]{21,}")
UNTELLING = re.compile(r"final\w*|best|checkpoints|step_\d+")  # as the end of a path
Settings = dict[str, str]


@dataclass
class Group:
    runs: list[RunFolder]  # one for each seed
    settings: Settings
    name: str = "all"  # by the settings that set it apart
    given_label: str | None = None

    @property
    def label(self) -> str:
        return self.given_label or self.name

    @property
    def curves(self) -> list[Curve]:
        return [run.curve for run in self.runs]


def grouped(runs: list[RunFolder]) -> list[Group]:
    experiments: dict[frozenset[tuple[str, str]], list[RunFolder]] = {}
    for run in runs:
        experiments.setdefault(frozenset(_settings(run).items()), []).append(run)
    groups = []
    for alike in experiments.values():
        for members in _by_limits(alike):
            furthest = max(members, key=lambda run: run.last_step)
            groups.append(Group(_one_of_each_seed(members), _limits(furthest.starts[-1]) | _settings(furthest)))
    groups.sort(key=lambda group: runs.index(group.runs[0]))
    _name(groups)
    return groups


# ---- What makes an experiment ----


def _settings(run: RunFolder) -> Settings:
    """Without the limits, unless they shape the learning rate."""
    settings = over_time(run.starts)
    if not _decays(run) or not _decayed_under_another_limit(run):
        settings |= _limits(run.starts[-1])
    ignored = {"seed"} if _decays(run) else {"seed", *LIMITS}
    if "world" in settings and not settings.get("graph"):  # self-play draws its graphs from the seed
        ignored.add("data")
    names = [name for name in settings if name not in ignored and not OPERATIONAL.fullmatch(name)]
    if as_text(settings.get("sync_interval", 1)) != "1":  # a save or an evaluation then adds a sync
        names += [name for name in ("save_interval", "eval_interval") if name in settings]
    return {name: _one_spelling(as_text(settings[name])) for name in names}


def _one_spelling(value: str) -> str:
    """Of a path, which may begin with ./ or end in a slash."""
    return os.path.normpath(value) if value.startswith("./") or value.endswith("/") else value


def _limits(start: Start) -> Settings:
    return {name: as_text(start.settings[name]) for name in LIMITS if name in start.settings}


def _decays(run: RunFolder) -> bool:
    return any(start.settings.get("decay", "none") != "none" for start in run.starts)


def _decayed_under_another_limit(run: RunFolder) -> bool:
    """A limit that is raised during the warm-up or the plateau has changed no step."""
    changes = [new.step for old, new in itertools.pairwise(run.starts) if _limits(old) != _limits(new)]
    if not changes:
        return False
    rates = [row["learning_rate"] for row in run.curve if row["step"] < changes[-1] and "learning_rate" in row]
    return not rates or rates != sorted(rates)


def _by_limits(runs: list[RunFolder]) -> list[list[RunFolder]]:
    """Runs belong together if they have ever had the same limits, so that training one for longer splits no group."""

    def share_limits(one: RunFolder, other: RunFolder) -> bool:
        return any(_limits(own) == _limits(theirs) for own in one.starts for theirs in other.starts)

    parts: list[list[RunFolder]] = []
    for run in runs:
        joined, apart = [], []
        for part in parts:
            if any(share_limits(run, other) for other in part):
                joined += part
            else:
                apart.append(part)
        parts = [*apart, [*joined, run]]
    return parts


def _one_of_each_seed(runs: list[RunFolder]) -> list[RunFolder]:
    """The one that has come furthest."""
    of_seed: dict[str, list[RunFolder]] = {}
    for run in runs:
        of_seed.setdefault(as_text(run.flags.get("seed")), []).append(run)
    kept = []
    for seed, repeats in of_seed.items():
        furthest, *others = sorted(repeats, key=lambda run: -run.last_step)
        kept.append(furthest)
        for other in others:
            say(f"{other.path} has the settings and the same seed, {seed}, as {furthest.path}, and is left out")
    return kept


# ---- Names ----


def _name(groups: list[Group]) -> None:
    """By the flags that were typed, and by as few other settings as it takes to tell the groups apart."""
    if len(groups) == 1:
        return
    names = dict.fromkeys(name for group in groups for name in group.settings)
    differing = [name for name in names if len({group.settings.get(name) for group in groups}) > 1]
    typed = {name for group in groups for run in group.runs for start in run.starts for name in start.typed}
    # Between recipes, each has flags that the other lacks, and those say no more than the script's name.
    disputed = [name for name in differing if len({group.settings.get(name) for group in groups} - {None}) > 1]
    essential = (typed | {"script"}) & set(disputed)

    needed = sorted(differing, key=lambda name: (_is_digest(name), name in LIMITS))
    for name in needed[::-1]:
        others = [other for other in needed if other != name]
        distinct = {tuple(map(group.settings.get, others)) for group in groups}
        if name not in essential and len(distinct) == len(groups):
            needed = others

    shown = {name: _shortened([group.settings.get(name) for group in groups]) for name in needed}
    for place, group in enumerate(groups):
        pairs = [f"{name}={shown[name][place]}" for name in needed if name in group.settings]
        group.name = " ".join(pairs) or f"no {', '.join(needed)}"
    if unnamed := [name for name in disputed if name not in needed]:
        say(f"Besides what their names say, the groups differ in {', '.join(unnamed)}")


def _is_digest(name: str) -> bool:
    return name in ("data", "commit") or not name.isidentifier()


def _shortened(values: list[str | None]) -> list[str]:
    """Long paths keep as few of their last parts as tell the values apart."""
    texts = [str(value) for value in values]
    for parts in itertools.count(1):
        shortened = [_with_short_paths(text, parts) for text in texts]
        if len(set(shortened)) == len(set(texts)):
            break
    return shortened


def _with_short_paths(text: str, parts: int) -> str:
    def end_of(path: re.Match[str]) -> str:
        pieces = path[0].split("/")
        untelling = len(list(itertools.takewhile(UNTELLING.fullmatch, reversed(pieces))))
        return "/".join(pieces[-(parts + untelling) :])

    return LONG_PATH.sub(end_of, text)


# ---- The user's names for groups ----


def _matching(groups: list[Group], text: str) -> list[Group]:
    """The group of that label or name, or else those with a run in that folder."""
    labelled = [group for group in groups if group.label == text] or [group for group in groups if group.name == text]
    if labelled or not text:
        return labelled
    folder = Path(text).expanduser().resolve()
    return [group for group in groups if any(run.path.resolve().is_relative_to(folder) for run in group.runs)]


def _names(groups: list[Group]) -> str:
    return ", ".join(repr(group.name) for group in groups)


def choose(groups: list[Group], text: str, flag: str) -> Group:
    found = _matching(groups, text)
    require(found, f"{flag}: {text} is neither a folder with these runs nor one of the groups {_names(groups)}")
    require(len(found) == 1, f"{flag}: {text} holds different experiments, which are never pooled: {_names(found)}")
    return found[0]


def attach_labels(groups: list[Group], entries: list[str]) -> None:
    """Each entry is LABEL=FOLDER or LABEL=NAME, where either side may have an `=` of its own."""
    labelled = []
    for entry in entries:
        readings = [(entry[: sign.start()], entry[sign.end() :]) for sign in re.finditer("(?<=.)=", entry)]
        require(readings, f"--labels takes LABEL=FOLDER, not {entry!r}")
        meaningful = [(label, target) for label, target in readings if _matching(groups, target)]
        label, target = (meaningful or readings)[0]
        labelled.append((label, choose(groups, target, "--labels")))
    for label, group in labelled:
        require(group.given_label in (None, label), f"--labels: {group.label} and {label} are one group, {group.name}")
        group.given_label = label
    for label, _ in labelled:
        bearers = [group for group in groups if group.label == label]
        require(len(bearers) == 1, f"--labels: {label} would pool different experiments: {_names(bearers)}")

"""The episodes that `--steps`, `--set` and `--search` choose, before any sample is drawn."""

import argparse
import re
from collections.abc import Iterator

from cleanrft.page.episodes import StoredEpisode, read_episodes
from cleanrft.page.parts import mentions
from cleanrft.runs import RunFolder
from utils.errors import require


def step_range(word: str) -> range:
    if not re.fullmatch(r"[0-9]+(-[0-9]+)?", word):
        raise argparse.ArgumentTypeError(f"{word!r} is neither a step nor a range such as 10-20")
    ends = [int(end) for end in word.split("-")]
    return range(min(ends), max(ends) + 1)


def spelled(steps: range) -> str:
    return str(steps.start) if len(steps) == 1 else f"{steps.start}-{steps[-1]}"


def in_steps_and_sets(options: argparse.Namespace, runs: list[RunFolder]) -> Iterator[StoredEpisode]:
    """Ends with an error if a step or a set that is asked for has no episode."""
    all_sets: set[str] = set()
    steps_of_sets: set[int] = set()
    for episode in read_episodes(runs):
        names = {episode.set_label}
        if episode.problem:
            names.add(episode.problem.set)
        all_sets |= names
        if options.set and names.isdisjoint(options.set):
            continue
        steps_of_sets.add(episode.step)
        if not options.steps or any(episode.step in steps for steps in options.steps):
            yield episode
    for name in options.set:
        require(name in all_sets, f"--set {name}: the runs have kept episodes only of {sorted(all_sets)}")
    for steps in options.steps:
        nearest = min(steps_of_sets, key=lambda step: abs(step - steps.start), default="none")
        problem = f"--steps {spelled(steps)}: no such episode was kept. The nearest step that has one is {nearest}"
        require(any(step in steps for step in steps_of_sets), problem)


def chosen_episodes(options: argparse.Namespace, runs: list[RunFolder]) -> tuple[Iterator[StoredEpisode], set[str]]:
    """With the identities of the phrase's first use in each set of each run.

    A match brings all that has its identity: its group, and its held-out problem at the other steps and in other runs.
    """
    if not options.search:
        return in_steps_and_sets(options, runs), set()
    matching = set()
    first_uses: dict[tuple[int, str], StoredEpisode] = {}
    for episode in in_steps_and_sets(options, runs):
        if mentions(episode, options.search):
            matching.add(episode.identity)
            place = (episode.run, episode.set_label)
            if place not in first_uses or episode.step < first_uses[place].step:
                first_uses[place] = episode
    episodes = (episode for episode in in_steps_and_sets(options, runs) if episode.identity in matching)
    return episodes, {episode.identity for episode in first_uses.values()}


def choice_notes(options: argparse.Namespace) -> list[str]:
    notes = []
    if options.steps:
        notes.append(f"The page holds only the episodes of --steps {' '.join(map(spelled, options.steps))}.")
    if options.set:
        notes.append(f"The page holds only the episodes of --set {' '.join(options.set)}.")
    if options.search:
        notes.append(f'The page holds only the problems and groups in which --search finds "{options.search}".')
    return notes

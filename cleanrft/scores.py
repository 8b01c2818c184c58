"""Each group's held-out scores with their intervals. The unit is the problem, and not the episode."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np

from cleanrft.groups import Group
from cleanrft.intervals import Estimate, score_estimate, seed_estimate, wilson_estimate, within
from cleanrft.pairing import Identity, identified
from cleanrft.runs import read_records, series

MEASURES = ("accuracy", "reward", "loss")  # in the order in which they are preferred
OF_A_SET = re.compile(r"eval/(.+)/avg@\d+|eval/(?!task/|reward/)(.+)/reward")
ALL_SETS = "all sets"  # the mean of their accuracies, or the mean reward of all their episodes
Problems = dict[Identity, list[float]]  # the outcomes of each one's episodes
BySeed = dict[int, list[float]]  # at each step


@dataclass
class Outcomes:
    """Of one set in one evaluation. An undecided episode is in no accuracy, and a failed one in no reward."""

    accuracy: Problems = field(default_factory=dict)
    reward: Problems = field(default_factory=dict)
    problems: set[Identity] = field(default_factory=set)
    undecided: int = 0


@dataclass
class Score:
    group: Group
    set: str
    measure: str
    step: int
    logged: BySeed  # up to that step
    episodes: list[Problems]  # of each seed; none, unless all seeds have kept them and share a problem
    undecided: int
    is_of_one_set: bool

    @property
    def by_seed(self) -> list[float]:
        if self.episodes:
            return by_problem(self.episodes, shared(self.episodes)).mean(axis=1).tolist()
        return self.logged[self.step]

    @property
    def problems(self) -> int | None:
        if self.episodes:
            return len(shared(self.episodes))
        counts = series(self.group.curves, "eval/n").get(self.step)
        return int(min(counts)) if counts and self.is_of_one_set else None

    def estimate(self) -> tuple[Estimate, str]:
        """With what its interval counts, which is nothing where there is none."""
        has_seeds = len(self.group.runs) > 1
        if self.episodes:
            counts = "seeds and problems" if has_seeds else "problems only"
            return estimate_of(self.episodes, self.measure), counts
        mean = fmean(self.by_seed)
        if not has_seeds and self.measure == "accuracy" and self.problems:
            return wilson_estimate(mean, self.problems), "problems only"
        estimate = seed_estimate(mean, [self.by_seed])
        if math.isinf(estimate.low):
            return estimate, ""
        if self.measure == "accuracy":
            estimate = within(estimate, 0, 1)
        return estimate, "seeds only"


# ---- From episodes ----


def read_outcomes(path: Path) -> dict[str, Outcomes]:
    """Of each set in an `eval/step_N.jsonl`."""
    sets: dict[str, Outcomes] = defaultdict(Outcomes)
    for problem, record in identified(read_records(path)):
        outcomes = sets[problem.set]
        outcomes.problems.add(problem)
        if record["correct"] is None:
            outcomes.undecided += 1
        else:
            outcomes.accuracy.setdefault(problem, []).append(record["correct"])
        if record.get("reward") is not None:
            outcomes.reward.setdefault(problem, []).append(record["reward"])
    return dict(sets)


def shared(episodes: list[Problems]) -> list[Identity]:
    return [problem for problem in episodes[0] if all(problem in own for own in episodes)]


def by_problem(episodes: list[Problems], problems: list[Identity]) -> np.ndarray:
    """The mean outcomes, as [seeds, problems]."""
    return np.array([[fmean(own[problem]) for problem in problems] for own in episodes])


def samples_of(episodes: list[Problems], measure: str) -> int | None:
    """As the intervals take it."""
    if measure != "accuracy":
        return None
    return round(fmean(len(outcomes) for own in episodes for outcomes in own.values()))


def estimate_of(episodes: list[Problems], measure: str) -> Estimate:
    return score_estimate(by_problem(episodes, shared(episodes)), samples_of(episodes, measure))


def accuracy_tells(accuracies: list[float], rewards: list[float]) -> bool:
    """Not where nothing is ever right although there are rewards, as those of a reward model."""
    return bool(accuracies) and (any(accuracies) or not any(rewards))


# ---- From a group's logs ----


def held_out_scores(groups: list[Group], measure: str | None, last_step: float) -> list[Score]:
    """One for each group and set. A set has the same measure in all groups that have that measure."""
    choices = [(name, own) for group in groups for name, own in _possible_scores(group, last_step).items()]
    scores = []
    for name, own in choices:
        wanted = measure or _telling_measure([other for other_name, other in choices if other_name == name])
        scores.append(own.get(wanted) or next(iter(own.values())))
    return scores


def _telling_measure(choices: list[dict[str, Score]]) -> str:
    if any("reward" in own and "accuracy" not in own for own in choices):  # all of its episodes are undecided
        return "reward"
    values: dict[str, list[float]] = {measure: [] for measure in MEASURES}
    for own in choices:
        for measure, score in own.items():
            values[measure] += [*score.by_seed, *map(fmean, score.logged.values())]
    return "accuracy" if accuracy_tells(values["accuracy"], values["reward"]) else "reward"


def _possible_scores(group: Group, last_step: float) -> dict[str, dict[str, Score]]:
    """By set and measure, at the last step that all seeds have logged. An evaluation is logged once it is whole."""
    pooled = {measure: series(group.curves, f"eval/{measure}") for measure in MEASURES}
    steps = [step for logged in pooled.values() for step in logged if step <= last_step]
    if not steps:
        return {}
    step = max(steps)
    paths = [run.path / "eval" / f"step_{step}.jsonl" for run in group.runs]
    kept = [read_outcomes(path) if path.exists() else {} for path in paths]

    logs = _logs_of_sets(group, step)
    names = list(dict.fromkeys([*logs, *kept[0]])) or ["default"]
    if len(names) == 1:
        logs[names[0]] = pooled
    else:
        logs[ALL_SETS] = pooled
        names.append(ALL_SETS)

    scores: dict[str, dict[str, Score]] = defaultdict(dict)
    for name in names:
        outcomes = [own.get(name, Outcomes()) for own in kept]
        undecided = sum(own.undecided for own in outcomes)
        episodes_of = {"accuracy": [own.accuracy for own in outcomes], "reward": [own.reward for own in outcomes]}
        for measure in MEASURES:
            logged = {at: values for at, values in logs[name].get(measure, {}).items() if at <= step}
            episodes = episodes_of.get(measure, [{}])
            if not shared(episodes):
                episodes = []
            if episodes or step in logged:
                scores[name][measure] = Score(group, name, measure, step, logged, episodes, undecided, len(names) == 1)
    return scores


def _logs_of_sets(group: Group, step: int) -> dict[str, dict[str, BySeed]]:
    """By set and measure, of the sets that were evaluated at that step."""
    logs: dict[str, dict[str, BySeed]] = defaultdict(dict)
    for metric in next(row for row in group.curves[0] if row["step"] == step):
        if match := OF_A_SET.fullmatch(metric):
            measure = "accuracy" if match[1] else "reward"
            logs[match[1] or match[2]][measure] = series(group.curves, metric)
    return logs

"""A group's score less the baseline's, and what a reader must know before trusting it."""

import math
import re
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from cleanrft.groups import Group
from cleanrft.intervals import Estimate, difference_estimate, seed_estimate
from cleanrft.scores import Score, by_problem, samples_of, shared
from cleanrft.starts import as_text

# How an evaluation is sampled and graded. Its choice of problems is no part of that: only shared ones are compared.
PROTOCOL = re.compile(
    r"eval_(samples|temperature|top_p|top_k)|max_(response_tokens|episode_tokens|turns|model_len)|chat_template.*"
    r"|task|task_args|tasks/.*|(question|answer)_column|(tool_call|reasoning)_parser"
)
# Where problems cannot be paired, these have to tell whether they are the same; the second, for held-out training data.
PROBLEMS = re.compile(r"eval_(?!interval).*")
SPLIT = re.compile(r"dataset.*|data|split_rule|max_held_out")


@dataclass
class Difference:
    estimate: Estimate | None  # None where there is nothing to compare
    counts: str = ""  # what its interval counts
    of_problems: np.ndarray | None = None  # of each shared one; None where no episodes were kept


def difference(baseline: Score, score: Score) -> Difference:
    fewest_seeds, most_seeds = sorted([len(baseline.group.runs), len(score.group.runs)])
    whose_seeds = "seeds" if fewest_seeds > 1 else "one side's seeds"
    if baseline.episodes and score.episodes:
        problems = shared(baseline.episodes + score.episodes)
        if not problems:
            return Difference(None, of_problems=np.array([]))
        before, after = by_problem(baseline.episodes, problems), by_problem(score.episodes, problems)
        estimate = difference_estimate(before, after, samples_of(baseline.episodes + score.episodes, score.measure))
        counts = f"{whose_seeds} and problems" if most_seeds > 1 else "problems only"
        return Difference(estimate, counts, (after.mean(axis=0) - before.mean(axis=0)).round(12))

    estimate = seed_estimate(fmean(score.by_seed) - fmean(baseline.by_seed), [baseline.by_seed, score.by_seed])
    return Difference(estimate, "" if math.isinf(estimate.low) else f"{whose_seeds} only")


def caveats(score: Score, baseline: Score | None, last_step: float) -> list[str]:
    """Sentences without their subject, which is the group."""
    said = []
    steps = [row["step"] for curve in score.group.curves for row in curve if f"eval/{score.measure}" in row]
    if later := [step for step in steps if score.step < step <= last_step]:
        said.append(f"is scored at step {score.step}, since not all of its seeds have a score at step {max(later)}")
    if score.undecided:
        said.append(f"has {score.undecided} undecided episodes in {score.set}, which are in no accuracy")
    if left_out := len(set().union(*score.episodes)) - len(shared(score.episodes) if score.episodes else []):
        said.append(f"is scored without {left_out} problems of {score.set}, which some of its seeds have no score for")
    if baseline is None or baseline is score:
        return said

    if score.step != baseline.step:
        said.append(f"is at step {score.step}, and the baseline at step {baseline.step}")
    own, theirs = _protocol(score), _protocol(baseline)
    if differing := [name for name in own if own[name] != theirs.get(name, own[name])]:
        details = ", ".join(f"{name}={own[name]} against {theirs[name]}" for name in differing)
        said.append(f"was not evaluated as the baseline was: {details}")
    return said


def baseline_of(score: Score, scores: list[Score], baseline: Group) -> Score | None:
    alike = [other for other in scores if (other.set, other.measure) == (score.set, score.measure)]
    return next((other for other in alike if other.group is baseline), None)


def _protocol(score: Score) -> dict[str, str]:
    settings = dict(score.group.runs[0].settings_at(score.step))
    if settings.get("eval_temperature", 0) is None:
        settings["eval_temperature"] = settings.get("temperature") if settings.get("eval_samples", 1) > 1 else 0
    names = [name for name in settings if PROTOCOL.fullmatch(name)]
    if not score.episodes:
        names += [name for name in settings if PROBLEMS.fullmatch(name)]
    if not (score.episodes or settings.get("eval_dataset") or settings.get("eval_sets")):
        names += [name for name in settings if SPLIT.fullmatch(name)]
    return {name: as_text(settings[name]) for name in names}

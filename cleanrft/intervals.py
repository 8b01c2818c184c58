"""95% intervals that count the problems, the seeds, or both. benchmarks/intervals.py measures their coverage.

A group's `values` are an array of [seeds, problems]: each problem's share of right episodes, or its mean reward.
`samples` is the number of episodes behind a share, and None for rewards, which have no bounds.
"""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

Z = NormalDist().inv_cdf(0.975)
OPPOSITE_JUMP = 1 / 3  # where some problems gain much, others may lose this share of it, unseen. Chosen by simulation


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def score_estimate(values: np.ndarray, samples: int | None) -> Estimate:
    """For one seed and one episode of each problem, this is Wilson's interval."""
    by_problem = values.mean(axis=0)
    if samples is None:
        return _with_seeds(_of_rewards(by_problem), [values])
    return within(_with_seeds(_of_shares(by_problem, samples * len(values)), [values]), 0, 1)


def difference_estimate(before: np.ndarray, after: np.ndarray, samples: int | None) -> Estimate:
    """Of `after` less `before`, which have the same problems in the same order. Their seeds are not paired."""
    by_problem = (after.mean(axis=0) - before.mean(axis=0)).round(12)  # rounding errors are no changes
    if samples is None:
        return _with_seeds(_of_rewards(by_problem), [before, after])
    episodes = samples * min(len(before), len(after))
    return within(_with_seeds(_of_differences(by_problem, episodes), [before, after]), -1, 1)


def wilson_estimate(share: float, count: int) -> Estimate:
    """Where only the share of `count` problems is known. Several episodes of each could only narrow it."""
    variance = share * (1 - share)
    low = share - _margin(count, variance, jump=share)
    high = share + _margin(count, variance, jump=1 - share)
    return within(Estimate(share, low, high), 0, 1)


def within(estimate: Estimate, lowest: float, highest: float) -> Estimate:
    return Estimate(estimate.mean, max(estimate.low, lowest), min(estimate.high, highest))


# ---- Over problems ----


def _margin(count: int, variance: float, jump: float) -> float:
    """How far the true mean may lie to one side, where the sample has too few of the problems `jump` away on that side.

    As in Wilson's interval, the variance is taken at the limit: with the missing problems, it is
    variance + margin * (jump - variance / jump) - margin^2, which must equal count * (margin / Z)^2.
    """
    if jump <= 0:
        return 0.0
    slope = jump - variance / jump
    scale = count / Z**2 + 1
    return (slope + math.sqrt(slope**2 + 4 * scale * variance)) / (2 * scale)


def _typical_jump(distances: np.ndarray) -> float:
    """The mean of the positive distances, each weighed by its part in the variance."""
    positive = distances[distances > 0]
    return float((positive**3).sum() / (positive**2).sum()) if len(positive) else 0.0


def _bounded_margin(count: int, variance: float, jump: float, room: float, doubt: float) -> float:
    """`room` is the distance to the bound. `doubt`, from 0 to 1, stretches the jump towards it."""
    jump = min(jump, room)
    return _margin(count, variance, jump + doubt * (room - jump))


def _of_shares(shares: np.ndarray, episodes: int) -> Estimate:
    """The more problems are always wrong, or always right, the likelier it is that unseen ones are the opposite."""
    count, mean = len(shares), float(shares.mean())
    variance = max(float(shares.var()), mean * (1 - mean) / episodes)  # sampling alone gives that much
    doubt = float(max(np.mean(shares == 0), np.mean(shares == 1)))
    down = max(_typical_jump(mean - shares), 1 / episodes)
    up = max(_typical_jump(shares - mean), 1 / episodes)
    low = mean - _bounded_margin(count, variance, down, mean, doubt)
    high = mean + _bounded_margin(count, variance, up, 1 - mean, doubt)
    return Estimate(mean, low, high)


def _of_differences(differences: np.ndarray, episodes: int) -> Estimate:
    """The more problems are unchanged, the likelier it is that the change lies in a few unseen ones."""
    count, mean, variance = len(differences), float(differences.mean()), float(differences.var())
    least_jump = max(OPPOSITE_JUMP * _typical_jump(abs(differences - mean)), 1 / episodes)
    down = max(_typical_jump(mean - differences), least_jump)
    up = max(_typical_jump(differences - mean), least_jump)

    def limits(doubt: float) -> tuple[float, float]:
        low = mean - _bounded_margin(count, variance, down, 1 + mean, doubt)
        high = mean + _bounded_margin(count, variance, up, 1 - mean, doubt)
        return low, high

    low, high = limits(doubt=float(np.mean(differences == 0)))
    # Where the problems show a clear gain, unseen ones may gain more, but nothing suggests that they lose all.
    seen_low, seen_high = limits(doubt=0)
    if seen_low > 0:
        low = seen_low
    if seen_high < 0:
        high = seen_high
    return Estimate(mean, low, high)


def _of_rewards(rewards: np.ndarray) -> Estimate:
    """Student's, and wider on the side of a long tail."""
    count, mean, variance = len(rewards), float(rewards.mean()), float(rewards.var())
    if count == 1:
        return Estimate(mean, -math.inf, math.inf)
    students = student_quantile(count - 1) * math.sqrt(variance / (count - 1))
    low = mean - max(students, _margin(count, variance, _typical_jump(mean - rewards)))
    high = mean + max(students, _margin(count, variance, _typical_jump(rewards - mean)))
    return Estimate(mean, low, high)


# ---- Over seeds ----


@functools.cache
def student_quantile(degrees: float) -> float:
    """The 97.5% point of Student's t. With t = sqrt(degrees) tan(angle), the density is cos(angle)^(degrees - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    middles = (edges[:-1] + edges[1:]) / 2
    mass = np.cumsum(np.cos(middles) ** (degrees - 1))
    angle = np.interp(0.95 * mass[-1], mass, edges[1:])
    return math.sqrt(degrees) * math.tan(angle)


def _over_seeds(groups: list[np.ndarray]) -> tuple[float, float]:
    """The variance of one group's mean score, or of a difference of two, and its quantile. One seed adds nothing."""
    parts = [(float(scores.var(ddof=1)) / len(scores), len(scores) - 1) for scores in groups if len(scores) > 1]
    variance = sum(part for part, _ in parts)
    if not variance:
        return 0.0, Z
    degrees = variance**2 / sum(part**2 / own_degrees for part, own_degrees in parts)  # Welch's
    return variance, student_quantile(round(degrees, 1))


def seed_estimate(mean: float, groups: list[list[float]]) -> Estimate:
    """Around one group's mean, or a difference of two, from each seed's score. Limits take two scores that differ."""
    if all(len(set(scores)) == 1 for scores in groups):
        return Estimate(mean, -math.inf, math.inf)
    variance, quantile = _over_seeds([np.array(scores) for scores in groups])
    margin = quantile * math.sqrt(variance)
    return Estimate(mean, mean - margin, mean + margin)


def _residual_variance(values: np.ndarray) -> float:
    """The part of the mean's variance that is neither a seed's on all problems nor a problem's in all seeds."""
    seeds, problems = values.shape
    if seeds == 1 or problems == 1:
        return 0.0
    residuals = values - values.mean(axis=0) - values.mean(axis=1, keepdims=True) + values.mean()
    mean_square = (residuals**2).sum() / ((seeds - 1) * (problems - 1))
    return float(mean_square / values.size)


def _with_seeds(over_problems: Estimate, groups: list[np.ndarray]) -> Estimate:
    """Seeds and problems are crossed random effects: their margins add as squares, less the residual that both hold.

    Each margin keeps its own quantile. Pooled degrees of freedom would trust two seeds that agree by chance.
    """
    variance, quantile = _over_seeds([values.mean(axis=1) for values in groups])
    counted_twice = Z * quantile * sum(map(_residual_variance, groups))  # once with each of the two quantiles
    added = math.sqrt(max(quantile**2 * variance - counted_twice, 0))
    mean, low, high = over_problems
    return Estimate(mean, mean - math.hypot(mean - low, added), mean + math.hypot(high - mean, added))

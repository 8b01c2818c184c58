"""The 95% intervals. benchmarks/intervals.py has the whole simulation, of which these tests run a part."""

import numpy as np
import pytest

from benchmarks.intervals import Case, simulate
from cleanrft import intervals


def test_one_episode_of_each_problem_gives_wilsons_interval():
    for right, count, limits in [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))]:  # Newcombe 1998
        shares = np.array([[1.0] * right + [0.0] * (count - right)])
        assert intervals.wilson_estimate(right / count, count)[1:] == pytest.approx(limits, abs=1e-4)
        for samples in (1, 16):  # repeats that all agree narrow nothing
            assert intervals.score_estimate(shares, samples)[1:] == pytest.approx(limits, abs=1e-4)
        assert intervals.score_estimate(shares.repeat(3, axis=0), 1)[1:] == pytest.approx(limits, abs=1e-4)


def test_students_quantiles_and_welchs_interval():
    quantiles = [intervals.student_quantile(degrees) for degrees in (1, 2, 4, 30, 10_000)]
    assert quantiles == pytest.approx([12.706, 4.303, 2.776, 2.042, 1.960], abs=1e-3)
    margin = 2.776 * (2 / 3) ** 0.5
    assert intervals.seed_estimate(3, [[1, 2, 3], [4, 5, 6]]) == pytest.approx((3, 3 - margin, 3 + margin), abs=1e-3)


def test_a_gain_on_every_problem_has_a_tight_interval_and_no_change_does_not():
    before = np.arange(30)[None] / 32
    mean, low, high = intervals.difference_estimate(before, before + 2 / 32, 32)
    assert mean == pytest.approx(2 / 32) and 0.05 < low < mean < high < 0.075
    _, low, high = intervals.difference_estimate(before, before, 32)
    assert low < -0.05 and high > 0.05  # one problem in twenty may differ, and be missing here


@pytest.mark.parametrize(
    "case",
    [
        Case(30, 32, 0.05, "all or nothing"),
        Case(30, 8, 0.05, "U-shaped"),
        Case(500, 32, 0.05, "alike"),
        Case(30, 32, 0.3, "bell", "dense"),
        Case(100, 8, 0.3, "U-shaped", "sparse"),
        Case(100, 1, 0.3, "alike", "none"),
        Case(300, 8, 0.5, "bell", seeds=2, seed_effect=0.08),
        Case(300, 8, 0.5, "bell", "dense", seeds=3, seed_effect=0.08),
    ],
    ids=str,
)
def test_the_intervals_cover_the_truth(case):
    coverage, _ = simulate(case, 800, np.random.default_rng(1))
    assert 0.92 <= coverage <= 0.99


def test_the_interval_of_skewed_rewards_covers_the_truth():
    assert intervals.score_estimate(np.array([[0.0, 2.0]]), None).high == pytest.approx(1 + 12.706, abs=1e-3)
    rng = np.random.default_rng(1)
    estimates = [intervals.score_estimate(rng.exponential(2, (1, 30)) - 5, None) for _ in range(800)]
    assert 0.92 <= np.mean([low <= -3 <= high for _, low, high in estimates]) <= 0.99

"""The posterior, the selection rules, and what a grader's failure leaves out."""

import math
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from support import vector_cases

import bots_selector as bots
from utils.episodes import Episode, Turn


def selector(rates, **flags):
    return bots.Selector(bots.Args(**flags), np.array(rates, dtype=float))


@pytest.mark.parametrize("case", vector_cases("bots"))
def test_the_selector_matches_the_vectors(case):
    p, inputs = case["params"], case["inputs"]
    flags = {"evidence": p["m"], "forgetting": p["lamb"], "target_rate": p["target_reward"], "thompson": p["do_sample"]}
    rates = list(zip(inputs["weak_pass_rate"], inputs["strong_pass_rate"], strict=True))
    ours = selector(rates, **flags, rho=p["rho"], tau=p["tau"], adaptive_rho=p["adaptive_rho"])
    for given, expected in zip(inputs["rounds"], case["outputs"]["rounds"], strict=True):
        groups = [[Episode(g, [], [], reward=r, correct=r == 1) for r in rs] for g, rs in enumerate(given["rewards"])]
        pass_rates = bots.pass_rates_of(groups)
        ours.update(given["task_indices"], list(pass_rates.values()))
        ratio = bots.selection_metrics(ours, given["task_indices"], pass_rates)["selector/effective_ratio"]
        assert ratio == pytest.approx(expected["effective_task_ratio"])
        for name in ("capability", "rho", "alpha", "beta"):
            assert getattr(ours, name) == pytest.approx(expected[name], rel=1e-6, abs=1e-7)

        draws = mock.Mock(gumbel=np.random.default_rng(0).gumbel)
        draws.beta.return_value = np.array(given.get("beta_draws"))
        with mock.patch.object(np.random, "default_rng", return_value=draws):
            if p["tau"]:
                firsts = Counter(ours.select(0, 3)[0] for _ in range(4000))
                shares = [firsts[task] / 4000 for task in range(len(rates))]
                assert shares == pytest.approx(expected["first_pick_probabilities"], abs=0.02)
            else:
                assert ours.select(0, 3) == expected["next_selected"]
        if p["do_sample"]:
            assert draws.beta.call_args.args == (ours.alpha, ours.beta)


def test_tied_anchors_leave_the_capability_alone():
    ours = selector([[0.5, 0.5], [0.2, 0.8]])
    ours.update([0], [1.0])
    assert ours.capability is None and ours.alpha[1] == pytest.approx(1 + 0.8 * 0.2)
    ours.update([1], [0.5])
    ours.update([0], [0.0])
    assert ours.capability == pytest.approx(0.5, abs=1e-5)


def test_without_pass_rates_only_sampled_tasks_move():
    ours = selector([[]] * 3)
    ours.update([1], [0.25])
    assert (ours.alpha.tolist(), ours.beta.tolist()) == ([1, 3, 1], [1, 7, 1])


def test_the_baselines():
    rates = [[0.1, 0.2], [0.9, 1.0], [0.4, 0.6]]
    assert selector(rates, selector="easy-to-hard").select(1, 3) == [2, 0, 1]
    assert sorted(selector(rates, selector="random").select(3, 3)) == [0, 1, 2]


def test_equal_scores_are_not_taken_in_file_order():
    ours = selector([[]] * 1000, thompson=False)
    assert len({task for cursor in range(5) for task in ours.select(cursor, 4)}) > 15


def test_a_grader_failure_leaves_the_baseline_the_loss_and_the_pass_rate():
    def group(number, rewards):
        return [Episode(number, [1, 2], [], [Turn(1, [-1.0], 0)], r, correct=r == 3) for r in rewards]

    args, groups = bots.Args(std_level="none"), [group(0, [1, 3, 2, math.nan]), group(1, [math.nan] * 2)]
    assert [advantage for _, advantage in bots.compute_advantages(args, groups)] == [-1, 1, 0]
    assert [row.values["weight"] for row in bots.build_rows(args, groups)] == [[1 / 3]] * 2
    assert bots.pass_rates_of(groups) == {0: 1 / 3}
    metrics = bots.episode_metrics(args, groups, 1)
    assert (metrics["reward/mean"], metrics["reward/failures"]) == (2, 3)
    assert groups[1][0].transcript("train")["reward"] is None


def test_a_task_that_comes_twice_in_a_batch_counts_twice():
    ours = selector([[]] * 3, forgetting=0, evidence=4)
    ours.update([2, 0, 2], [1.0, 0.25, 0.5])
    assert (ours.alpha.tolist(), ours.beta.tolist()) == ([2, 1, 7], [4, 1, 3])

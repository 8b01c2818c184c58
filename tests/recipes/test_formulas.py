"""The script's own advantages and losses against another implementation's numbers."""

import pytest
import torch
from support import vector_cases as cases

import grpo_multistep as grpo
from utils.episodes import Episode, Turn


def group(rewards, turns=None, truncated=()):
    return [
        Episode(
            0, [1] * 9, [], [Turn(1 + 2 * t, [-1.0, -1.0], 0) for t in range(count)], reward, truncated=i in truncated
        )
        for i, (reward, count) in enumerate(zip(rewards, turns or [1] * len(rewards), strict=True))
    ]


def advantages(groups, **flags):
    scored = {id(episode): value for episode, value in grpo.compute_advantages(grpo.Args(**flags), groups)}
    return [scored.get(id(episode)) for episodes in groups for episode in episodes]


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def aggregate(values, mask, mode):
    weights = grpo.token_weights(mask.sum(1).int().tolist(), mode, max_length=10)
    return (double(weights)[:, None] * mask * values).sum()


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, double(expected), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("case", cases("advantages", lambda case: not case["params"].get("std_normalize")))
def test_advantages(case):
    params, rewards = case["params"], case["inputs"]["rewards"]
    groups = list(map(group, rewards, case["inputs"].get("num_steps", [None] * len(rewards))))
    flags = {"std_level": params.get("std_cal_level", "none"), "min_group_std": params.get("std_threshold")}
    actual = advantages(groups, step_norm=params.get("enable_step_norm", False), **flags)
    rows = zip(case["outputs"]["advantages"], rewards, strict=True)
    assert actual == pytest.approx([value for row, given in rows for value in row or [None] * len(given)], abs=1e-5)


@pytest.mark.parametrize("case", cases("ppo_loss"))
def test_ppo_loss(case):
    params, inputs, expected = case["params"], case["inputs"], case["outputs"]
    args = grpo.Args(
        clip_low=params["clip_range_low"], clip_high=params["clip_range_high"], dual_clip=params["clip_ratio_c"]
    )
    logprobs, mask = double(inputs["logprobs"]).requires_grad_(), double(inputs["mask"])
    losses, clipped, capped = grpo.ppo_loss(
        args, logprobs, double(inputs["old_logprobs"]), double(inputs["advantages"])[:, None]
    )
    loss = aggregate(losses, mask, params["loss_agg_mode"])
    assert_matches(loss, expected["loss"])
    assert_matches(torch.autograd.grad(loss, logprobs)[0], expected["grad_logprobs"])
    assert_matches(aggregate(clipped, mask, "token-mean"), expected["clip_fraction"])
    assert_matches(aggregate(capped, mask, "token-mean"), expected["dual_clip_fraction"])


@pytest.mark.parametrize("case", cases("kl", lambda case: case["kind"] == "kl"))
def test_kl(case):
    params, inputs, expected = case["params"], case["inputs"], case["outputs"]
    logprobs = double(inputs["logprobs"]).requires_grad_()
    kl = grpo.kl_penalty(logprobs, double(inputs["ref_logprobs"]), params["estimator"])
    loss = params["kl_coef"] * aggregate(kl, double(inputs["mask"]), params["loss_agg_mode"])
    assert_matches(kl, expected["per_token_kl_unmasked"])
    assert_matches(loss, expected["loss"])
    assert_matches(torch.autograd.grad(loss, logprobs)[0], expected["grad_logprobs"])


@pytest.mark.parametrize("level", ["group", "batch", "none"])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [2.48] * 8, [0.1] * 3, [0.7]])
def test_flat_groups_get_exactly_zero(rewards, level):
    assert advantages([group(rewards)], std_level=level) == [0.0] * len(rewards)


def test_an_episode_counts_once_however_many_turns_it_has():
    assert advantages([group([1.0, 0.0], turns=[3, 1])], std_level="none") == [0.5, -0.5]


def test_truncated_episodes_leave_the_loss_and_its_denominator_but_not_the_baseline():
    args = grpo.Args(mask_truncated=True, std_level="none")
    rows = grpo.build_rows(args, [group([1.0, 0.0, 0.0, 0.0], truncated={2, 3})])
    assert [row.values["advantage"] for row in rows] == [[0.75] * 2, [-0.25] * 2]
    assert [row.values["weight"] for row in rows] == [[0.25] * 2] * 2


def test_an_all_masked_batch_is_one_weightless_row():
    (row,) = grpo.build_rows(grpo.Args(mask_truncated=True), [group([1.0, 0.0], truncated={0, 1})])
    assert row.values["weight"] == [0.0, 0.0]

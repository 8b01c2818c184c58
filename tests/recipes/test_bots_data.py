"""Reading maths problems and their pass rates, and grading answers."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted_engine import load_tasks

import bots_selector as bots
from tasks import maths
from tasks.math_grader import MathGrader
from utils.errors import RunError


def reward(reply, answer):
    env = maths.Environment({"question": "?", "answer": answer})
    env.step(reply)
    return env.reward()


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"\boxed{25}", "025", 1),
        (r"\boxed{1,000}", "1000", 1),
        (r"\boxed{\{1, \sqrt{2}\}} at last.", r"\{\sqrt2,1\}", 1),
        (r"\boxed{-3}", "3", 0),
        (r"\boxed{3}, no, \boxed{4}", "3", 0),
        (r"<think>\boxed{3}</think> I give up", "3", 0),
        (r"<think>\boxed{3}", "3", 0),
        (r"\boxed{3", "3", 0),
        (r"\boxed{}", "3", 0),
        ("3", "3", 0),
    ],
)
def test_the_last_box_outside_the_reasoning_is_graded(reply, answer, expected):
    assert reward(reply, answer) == expected


@given(st.lists(st.sampled_from([r"\boxed{", "{", "}", r"\{", "\\", "1", "\n"])).map("".join))
def test_a_box_is_found_whatever_precedes_it(noise):
    assert maths.last_boxed(noise) is None or rf"\boxed{{{maths.last_boxed(noise)}}}" in noise
    assert maths.last_boxed(noise + r"\boxed{a{b}\}} }") == r"a{b}\}"


@pytest.mark.slow
def test_a_power_tower_fails_and_the_next_answer_is_graded_from_any_thread(monkeypatch):
    monkeypatch.setattr(maths, "GRADER", MathGrader(seconds=3))
    rewards = list(ThreadPoolExecutor(1).map(reward, [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{2^3}"], ["8", "8"]))
    assert math.isnan(rewards[0]) and rewards[1] == 1


def test_an_answer_is_never_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for answer in (code, rf"\text{{{code}}}", f"1+{code}", "\ud800\0"):
        assert reward(rf"\boxed{{{answer}}}", "1") != 1
    assert not (tmp_path / "ran").exists()


def load(chat, path, **flags):
    """Each task's problem, and its pass rates."""
    args = bots.Args(dataset=str(path), eval_dataset=str(path), tasks_per_step=1, **flags)
    tasks, _ = bots.load_tasks(args, chat)
    return list(zip([task.environment().problem for task in tasks], bots.rates_of(args, tasks).tolist(), strict=True))


def test_guru_rows(chat, tmp_path):
    prompt = [{"role": "user", "content": r"1+1? Answer within \boxed{}."}]
    row = {"prompt": prompt, "reward_model": {"ground_truth": "2", "style": "rule"}, "W.5": 0.25, "s": 1.0}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "guru.parquet")
    ((problem, rates),) = load(chat, tmp_path / "guru.parquet", feature_keys=("W.5", "s"))
    assert (problem.prompt, problem.answer, rates) == (prompt, "2", [0.25, 1])


def test_empty_rates_are_counted_and_decimal_commas_read(chat, tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("Problem;Answer;w;s\na;#### 007;0,5;1\nb;2;;1\n")
    ((problem, rates),) = load(chat, path, feature_keys=("w", "s"))
    assert (problem.answer, rates, problem.prompt[0]["content"]) == ("007", [0.5, 1], "a\n" + maths.INSTRUCTION)
    assert "skipped 1: 'w' is empty (a.csv line 3)" in capsys.readouterr().out
    assert len(load(chat, path)) == 2 and "explicit evidence alone" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        ({"w": 25, "s": 75}, "line 1: 'w' is '25', and a pass rate is a number from 0 to 1"),
        ({"w": "low", "s": 1}, "'w' is 'low'"),
        ({"w": 0.9, "s": 0.1}, "look swapped"),
        ({"w": 0.1}, "no 's' column"),
    ],
)
def test_bad_rates_are_refused(chat, tmp_path, rates, message):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"question": "a", "answer": 1} | rates))
    with pytest.raises(RunError, match=message):
        load(chat, path, feature_keys=("w", "s"))


def test_the_built_in_sets_are_disjoint(chat):
    tasks, held_out = load_tasks(chat, "", bots)
    assert len(tasks) == 648 and len(held_out) == 60
    assert not {repr(task.row["prompt"]) for task in tasks} & {repr(task.row["prompt"]) for task in held_out}

"""verl's rows and its `compute_score`, through tasks/verl_score.py."""

import pyarrow
import pyarrow.parquet
import pytest
from adapter_support import play_rows, play_tasks, start

from utils.errors import RunError
from utils.metrics import task_metrics

SCORES = """
import numpy, signal

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # this works only in the main thread
    right = solution_str == ground_truth
    if data_source == "openai/gsm8k":
        return right + bonus
    others = {"acc": numpy.bool_(right), "index": extra_info["index"], "pred": solution_str}
    return {"score": 0.5 if right else -1, **others}

async def slow(data_source, solution_str, ground_truth, extra_info):
    return 7

no_score = lambda **row: {"reward": 1}
text = lambda **row: "1"
old = lambda solution_str, ground_truth: 1
only_gsm8k = lambda data_source, **row: {"openai/gsm8k": 1}[data_source]
"""


def row(source, truth, index=0):
    prompt = [{"role": "user", "content": f"Problem {index}"}]
    cells = {"reward_model": {"style": "rule", "ground_truth": truth}, "extra_info": {"index": index}}
    return {"data_source": source, "prompt": prompt, "ability": "math", **cells}


ROWS = [row("openai/gsm8k", "4"), row("math_dapo", "4", 10), row("math_dapo", "5", 20)]


@pytest.fixture(autouse=True)
def users_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scores.py").write_text(SCORES)


def test_a_dictionarys_other_keys_are_logged_and_add_to_no_reward(chat):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "train.parquet")
    options = {"score": "scores.py", "reward_kwargs": {"bonus": 2}}
    episodes = play_tasks(chat, *start(chat, "verl_score", options, flags="--dataset train.parquet"), ["4"])
    assert [(episode.reward, episode.correct) for episode in episodes] == [(3, True), (0.5, True), (-1, False)]
    assert task_metrics(episodes) == {
        "task/acc": 0.5,
        "task/index": 15,
        "task/score": pytest.approx(2.5 / 3),
        "task/math_dapo/accuracy": 0.5,
        "task/math_dapo/reward": -0.25,
        "task/openai/gsm8k/accuracy": 1,
        "task/openai/gsm8k/reward": 3,
    }
    assert episodes[1].info["extra"] == {"pred": "4"}


def test_each_source_gets_its_function_and_rows_without_one_are_counted(chat, capsys):
    options = {"score": {"openai/gsm8k": "scores.py", "math_dapo": "scores.py:slow"}}
    rows = [*ROWS, row("code", "x"), ROWS[0] | {"reward_model": "4"}, ROWS[0] | {"images": ["a.png"]}]
    assert [episode.reward for episode in play_rows(chat, "verl_score", options, rows, ["4"])] == [1, 7, 7]
    output = capsys.readouterr().out
    assert "no function for the data source 'code'" in output and output.count("skipped 1") == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_score", "a dictionary without 'score'"),
        ("text", "the reward is the text '1'"),
        ("old", "unexpected keyword argument 'data_source'"),
        ("only_gsm8k", "KeyError: 'math_dapo'"),
        ("numpy", "is not a function"),
    ],
)
def test_a_mistake_in_any_source_gets_a_message_at_the_start(chat, name, message):
    with pytest.raises(RunError, match=message):
        start(chat, "verl_score", {"score": f"scores.py:{name}"}, ROWS)


@pytest.mark.parametrize(
    ("options", "verdicts"),
    [({"correct": "score", "threshold": 0.5}, [True, True, False]), ({"correct": "acc"}, [None, True, False])],
)
def test_the_key_and_the_threshold_of_a_right_episode_can_be_set(chat, options, verdicts):
    episodes = play_rows(chat, "verl_score", {"score": "scores.py"} | options, ROWS, ["4"])
    assert [episode.correct for episode in episodes] == verdicts

"""An environment that draws its problem: the split is the same in every process, and a group shares the draw."""

import json
import sys

import pytest
from adapter_support import arguments, play_tasks, write_rows
from scripted_engine import write_task

import grpo_multistep as grpo
from tasks.contract import reading

TASK = """
    import os, random, secrets, threading
    from random import choice
    import numpy

    meeting = None

    class Environment:
        def __init__(self, row):
            if meeting:
                meeting.wait(60)
            self.question = row["question"]

        def prompt(self):
            return [{"role": "user", "content": f"{self.question} {DRAW}"}]

        def reward(self):
            return random.random()
"""
SEEDABLE = ["random.randrange(9)", "choice('abcdefg')", "numpy.random.randint(9)", "numpy.random.sample()"]
ROWS = {
    "distinct": [{"question": f"Q{n}"} for n in range(40)],
    "alike": [{"question": "Q"}] * 40,
    "two kinds": [{"question": "A"}, {"question": "B"}] * 20,
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(chat, tmp_path, draw, rows):
    args = arguments(write_task(tmp_path, TASK.replace("DRAW", draw)), {}, f"--dataset {write_rows(rows)}")
    training, sets = grpo.load_tasks(args, chat)
    return args, training, sets["default"]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("draw", [SEEDABLE[0], "secrets.randbelow(9)"])
def test_the_split_does_not_depend_on_the_draws(chat, tmp_path, monkeypatch, draw, rows):
    monkeypatch.setattr(reading, "seed_everything", lambda _: None)
    first, second = (load(chat, tmp_path, draw, ROWS[rows])[1:] for _ in range(2))
    assert repr(first) == repr(second) and list(map(len, first)) == [36, 4]


def test_an_environment_may_seed_its_own_draws(chat, tmp_path):
    draw = "(random.random(), numpy.random.seed(5), numpy.random.randint(1000))"
    _, training, _ = load(chat, tmp_path, draw, ROWS["distinct"])
    assert all(task.opening()[0][0]["content"].endswith("None, 867)") for task in training)


def test_repeats_of_a_row_stay_on_one_side(chat, tmp_path):
    _, training, held_out = load(chat, tmp_path, SEEDABLE[0], ROWS["distinct"] + ROWS["distinct"][:30])
    assert not {task.row["question"] for task in training} & {task.row["question"] for task in held_out}


@pytest.mark.parametrize("draw", SEEDABLE)
def test_a_group_shares_its_problem_while_its_environments_start_side_by_side(chat, tmp_path, draw):
    args, training, _ = load(chat, tmp_path, draw, ROWS["alike"])
    sys.modules["task"].meeting = sys.modules["task"].threading.Barrier(32)
    episodes = play_tasks(chat, args, training[:8], ["Done"], group_size=4)
    problems = {(episode.group, json.dumps(episode.messages)) for episode in episodes}
    assert len(problems) == 8 and len({text for _, text in problems}) > 2
    assert len({episode.reward for episode in episodes}) == 32  # what is drawn later is each episode's own


def test_ranks_that_read_different_data_stop_at_the_start(launch, tmp_path):
    source = (
        TASK.replace("DRAW", "1") + "    generate_rows = lambda: [{'question': n * os.getpid()} for n in range(40)]\n"
    )
    assert "the ranks have read different data" in launch(f"--task {write_task(tmp_path, source)}", ranks=2).fails()

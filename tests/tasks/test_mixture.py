"""tasks/mixture.py: parts that differ in all that the contract allows."""

from collections import Counter

import pytest
import support
from adapter_support import arguments, call, play_tasks, write_rows

import bots_selector
import email_agent
import grpo_multistep as grpo
import mix_chord
from utils.config import parse_args
from utils.errors import RunError
from utils.metrics import task_metrics

WITH_TOOL = """
def configure(prize=1):
    Environment.prize = prize

def generate_rows(count=40):
    return [{"n": n} for n in range(count)]

def ping() -> str:
    '''Answer.'''
    return "pong"

class Environment:
    tools = [ping]

    def __init__(self, row):
        self.n = row["n"]
        assert list(row) == ["n"]

    def prompt(self):
        return [{"role": "user", "content": f"Ping {self.n}"}]

    def split_key(self):
        return self.n // 2

    def reward(self, transcript):
        return self.prize * any(message["content"] == "pong" for message in transcript)

    async def metrics(self):
        return {"truncated": self.truncated}

    def demonstration(self):
        return [{"tool_calls": [{"name": "ping", "arguments": {}}]}, "Done"]
"""
HIDDEN = """
def generate_rows():
    return [{"secret": n} for n in range(20)]

class Environment:
    def __init__(self, row):
        self.metrics, self.correct = "an attribute", False

    def prompt(self):
        return [{"role": "user", "content": "Guess"}]

def grade_group(environments, transcripts):
    assert all(type(env) is Environment for env in environments)
    return [{"rank": 4 * place} for place in range(len(environments))]
"""
AGENT = """
def generate_rows():
    return [{"n": n} for n in range(10)]

class Environment:
    def __init__(self, row):
        pass

    async def run(self, client):
        self.reply = await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])

    def reward(self):
        return self.reply.choices[0].message.content == "Yes"
"""


@pytest.fixture(autouse=True)
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in {"with_tool": WITH_TOOL, "hidden": HIDDEN, "agent": AGENT}.items():
        (tmp_path / f"{name}.py").write_text(source)
    write_rows([{"problem": f"Sum {n}", "result": n} for n in range(30)] + [{"problem": "No result"}])


def load(chat, parts, flags=""):
    args = arguments("mixture", parts, flags)
    training, eval_sets = grpo.load_tasks(args, chat)
    return args, training, eval_sets["default"]


def by_part(tasks):
    return Counter(task.row["mixture_part"] for task in tasks)


def test_parts_are_drawn_by_weight_and_each_keeps_its_own_split(chat):
    sums = {"task": "boxed_maths", "dataset": "rows.jsonl", "question_column": "problem", "answer_column": "result"}
    parts = {"ping": {"task": "with_tool.py"}, "hidden": {"task": "hidden.py", "weight": 3}, "sums": sums}
    _, training, held_out = load(chat, parts, "--eval-size 9")
    size = by_part(training)["ping"]
    assert by_part(training) == {"ping": size, "hidden": 3 * size, "sums": size}
    assert by_part(held_out) == {"ping": 4, "hidden": 2, "sums": 3}  # they take turns, and one has only two
    distinct = {repr(task): task for task in training}
    assert by_part(distinct.values()) == {"ping": size, "hidden": 18, "sums": 26}
    assert not distinct.keys() & set(map(repr, held_out))
    keys = [{task.row["n"] // 2 for task in side if "n" in task.row} for side in (training, held_out)]
    assert not keys[0] & keys[1]


def test_a_row_that_one_part_holds_out_is_trained_by_no_other(chat):
    parts = {name: {"task": "with_tool.py", "task_args": {"count": count}} for name, count in [("a", 40), ("b", 90)]}
    _, training, held_out = load(chat, parts)
    assert not {task.row["n"] for task in training} & {task.row["n"] for task in held_out}


def test_each_part_plays_by_its_own_rules_and_is_logged_over_its_own_episodes(chat):
    parts = {name: {"task": "with_tool.py", "task_args": {"prize": prize}} for name, prize in [("a", 0.5), ("b", 2)]}
    args, _, held_out = load(chat, parts | {"hidden": {"task": "hidden.py"}})
    metrics = task_metrics(play_tasks(chat, args, held_out, [call("ping"), "Done"], group_size=2))
    assert {name.removeprefix("task/"): value for name, value in metrics.items() if name.startswith("task/")} == {
        **{"a/reward": 0.5, "a/accuracy": 0, "a/truncated": 0, "b/reward": 2, "b/accuracy": 1, "b/truncated": 0},
        **{"hidden/reward": 2, "hidden/accuracy": 0},
    }


def test_demonstrations_and_agents_work_through_it(chat):
    _, training, _ = load(chat, {"ping": {"task": "with_tool.py"}, "sums": {"task": "arithmetic"}})
    assert training[0].demonstrate().correct and training[-1].demonstrate().correct
    args, _, held_out = load(chat, {"one": {"task": "agent.py"}, "two": {"task": "agent.py", "weight": 2}})
    assert [episode.reward for episode in play_tasks(chat, args, held_out, ["Yes"])] == [1, 1]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "a mixture needs parts"),
        ({"a": "arithmetic"}, "--task-args a: Input should be a valid dictionary"),
        ({"a": {"task": "arithmetic", "weight": 0}}, "weight: Input should be greater than 0"),
        ({"a": {"task": "arithmetic", "count": 3}}, "count: Extra inputs are not permitted. A part has task, weight"),
        ({"a": {"task": "arithmetic", "task_args": {"size": 3}}}, "arithmetic.py: neither .* takes size"),
        ({"a": {"task": "boxed_maths"}}, "boxed_maths.py has no `generate_rows"),
        ({"a": {"task": "hidden.py"}, "b": {"task": "agent.py"}}, "must all be agents"),
        ({"a": {"task": "hidden.py"}, "b": {"task": "hidden.py", "weight": 1e9}}, "these weights need"),
    ],
)
def test_a_mistake_gets_a_message_at_the_start(chat, parts, message):
    with pytest.raises(RunError, match=message):
        load(chat, parts)


@pytest.mark.slow
def test_a_resume_finds_the_same_order_and_refuses_other_weights(tiny, tmp_path):
    def run(folder, flags, weight=2):
        parts = f"'noisy={{task: {support.NOISY_TASK}}}' 'hidden={{task: hidden.py, weight: {weight}}}'"
        flags = f"--task mixture --task-args {parts} --max-model-len 1024 {flags}"
        grpo.main(parse_args(grpo.Args, support.small_run(tiny, tmp_path / folder, flags)))
        return support.without_timings(support.read_jsonl(tmp_path / folder / "metrics.jsonl"))

    whole = run("whole", "--eval-interval 1")
    run("broken", "--eval-interval 1 --total-steps 1")
    with pytest.raises(RunError, match="data"):
        run("broken", "--eval-interval 1 --resume", weight=3)
    assert run("broken", "--eval-interval 1 --resume") == whole
    assert {"eval/task/noisy/accuracy", "eval/task/hidden/reward"} <= whole[-1].keys()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [bots_selector, mix_chord, email_agent], ids=lambda recipe: recipe.__name__)
def test_the_other_recipes_train_on_it(recipe, tiny, tmp_path):
    parts = "'ping={task: with_tool.py}' 'sums={task: arithmetic, task_args: {count: 30}}'"
    flags = f"--task mixture --task-args {parts} --max-model-len 1024 --total-steps 1"
    recipe.main(parse_args(recipe.Args, support.small_run(tiny, tmp_path / "run", flags)))
    step = support.read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    assert step["episodes/failed"] == 0 and {"eval/task/ping/reward", "eval/task/sums/accuracy"} <= step.keys()


def questions(name, numbers, **cells):
    return write_rows([{"question": f"Sum {n}", "answer": n} | cells for n in numbers], name)


def test_no_part_trains_on_a_prompt_that_another_holds_out(chat):
    first, second = questions("a.jsonl", range(30)), questions("b.jsonl", range(29, -1, -1), source="b")
    parts = {name: {"task": "boxed_maths", "dataset": file} for name, file in (("a", first), ("b", second))}
    _, training, held_out = load(chat, parts)
    assert not {task.row["question"] for task in training} & {task.row["question"] for task in held_out}


def test_a_parts_own_evaluation_rows_are_not_trained_when_the_run_has_others(chat):
    files = {"dataset": questions("a.jsonl", range(10)), "eval_dataset": questions("b.jsonl", range(10, 20))}
    given = questions("c.jsonl", [20], mixture_part="a")
    _, training, held_out = load(chat, {"a": {"task": "boxed_maths"} | files}, f"--eval-dataset {given}")
    assert sorted(task.row["answer"] for task in training) == list(range(10)) and len(held_out) == 1

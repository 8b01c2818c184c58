"""From a task file and its data to the tasks of a run: its options, the checks at the start, and the split."""

import json
import random
from unittest import mock

import pytest
from scripted_engine import load_tasks, write_task

from tasks.contract.reading import SECOND_LOOKS
from utils.errors import RunError

SUMS = """
def generate_rows(count=20):
    return [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(count)]


class Environment:
    def __init__(self, row):
        self.question, self.answer, self.reply = row["question"], str(row["answer"]), None

    def prompt(self):
        return [{"role": "user", "content": self.question}]

    def step(self, reply):
        self.reply = reply

    def reward(self):
        return self.reply == self.answer and self.answer.isdigit()
"""
CONFIGURED = """
PREFIX = ""


def configure(prefix=""):
    global PREFIX
    PREFIX += prefix
""" + SUMS.replace('"content": self.question', '"content": PREFIX + self.question')
ROWS = [{"question": f"What is {n} + 2?", "answer": n + 2} for n in range(20)]


@pytest.fixture
def load(chat, tmp_path):
    return lambda flags="", source=SUMS: load_tasks(chat, f"--task {write_task(tmp_path, source)} {flags}")


def write_rows(folder, rows):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prompt_of(task):
    return task.environment().prompt()[0]["content"]


def answers(tasks):
    return [int(task.environment().answer) for task in tasks]


# ---- Options ----


def test_configure_and_generate_rows_each_get_their_own_options_once(load):
    tasks, held_out = load("--task-args prefix=Say count=10", CONFIGURED)
    assert (len(tasks), len(held_out), prompt_of(tasks[0])) == (9, 1, "SayWhat is 0 + 1?")


def test_with_a_dataset_only_configure_takes_options(load, tmp_path):
    flags = f"--dataset {write_rows(tmp_path, ROWS)} --task-args prefix=Say"
    assert prompt_of(load(flags, CONFIGURED)[0][0]) == "SayWhat is 0 + 2?"
    with pytest.raises(RunError, match="--task-args count: only the file's own rows take that"):
        load(flags + " count=10", CONFIGURED)


def test_an_option_that_nothing_takes_is_refused(load):
    with pytest.raises(RunError, match=r"task\.py: neither `configure` nor `generate_rows` takes prefx"):
        load("--task-args prefx=Say", CONFIGURED)


def test_a_configure_that_raises_is_named(load):
    with pytest.raises(RunError, match=r"task\.py: configure failed: (?s:.*)TypeError"):
        load("--task-args prefix=1", CONFIGURED)


def test_new_members_count_only_as_functions(load, capsys):
    plain = answers(load()[1])
    source = SUMS + "    split_key = 'one for all'\n    demonstration = ['wrong']\n"
    source += "configure = {'a': 1}\nheld_out_rows = generate_rows()[:5]\n"
    assert answers(load(source=source)[1]) == plain
    assert "warning" not in capsys.readouterr().out


# ---- The checks at the start ----


def test_reference_answers_that_cannot_earn_the_reward_are_counted(load, tmp_path, capsys):
    source = SUMS + "    def demonstration(self): return [self.answer]\n"
    load(source=source)
    assert "warning" not in capsys.readouterr().out
    rows = [*ROWS[:3], {"question": "What is 2 + 2 + 2?", "answer": "six"}]
    load(f"--dataset {write_rows(tmp_path, rows)}", source)
    warning = "1 of 4 sampled reference answers (25%) would not earn the full reward, such as 'six'"
    assert warning in capsys.readouterr().out


def test_columns_that_the_task_does_not_read_are_named(load, tmp_path, capsys):
    flags = f"--dataset {write_rows(tmp_path, [row | {'Context': 'It rains.', 'blank': ''} for row in ROWS])}"
    load(flags)
    assert "unused columns: context\n" in capsys.readouterr().out
    load(flags, SUMS.replace("self.reply = row", "self.row = row").replace(", None\n", ", row\n"))
    assert "unused" not in capsys.readouterr().out  # a row that is kept may be read later


def test_a_row_with_an_image_is_skipped_unless_the_task_reads_it(load, tmp_path, capsys):
    flags = f"--dataset {write_rows(tmp_path, [ROWS[0] | {'image': 'a.png'}, *ROWS[1:]])}"
    load(flags)
    assert "skipped 1: it has 'image', and only text can be trained (rows.jsonl line 1)" in capsys.readouterr().out
    load(flags, SUMS.replace(", None\n", ", row.get('image')\n"))
    assert "20 usable rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    "question",
    ['row["question"]', 'row.get("system", "") + "{question}".format(**row)'],
    ids=["by_name", "all_at_once"],
)
@pytest.mark.parametrize("title", ["", "Sums, spring term\r\n\r\n"])
def test_a_table_may_have_a_title(load, tmp_path, question, title):
    (tmp_path / "a.csv").write_text(title + "Answer;Question\n" + "".join(f"{n};Say {n}\n" for n in range(5)))
    tasks, held_out = load(f"--dataset {tmp_path}/a.csv", SUMS.replace('row["question"]', question))
    assert sorted(map(prompt_of, tasks + held_out)) == [f"Say {n}" for n in range(5)]


def test_a_column_that_is_named_twice_is_refused_if_it_is_the_answer_and_else_reported(load, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("question,answer,note,note\na,1,x,y\nb,2,x,y\n")
    load(f"--dataset {tmp_path}/a.csv")
    assert "the column 'note' is named twice" in capsys.readouterr().out
    (tmp_path / "a.csv").write_text("question,answer,answer\na,1,2\nb,2,3\n")
    with pytest.raises(RunError, match="the column 'answer' is named twice"):
        load(f"--dataset {tmp_path}/a.csv")


def test_columns_are_renamed_for_any_task(load, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("My sums\nTask,Result,answer\nSay 1,1,no\nSay 2,2,no\n")
    tasks, held_out = load(f"--dataset {tmp_path}/a.csv --question-column Task --answer-column result")
    assert sorted(map(prompt_of, tasks + held_out)) == ["Say 1", "Say 2"]
    assert sorted(answers(tasks + held_out)) == [1, 2] and "unused" not in capsys.readouterr().out
    with pytest.raises(RunError, match="no 'solution' column, only task, result, answer"):
        load(f"--dataset {tmp_path}/a.csv --question-column Task --answer-column solution")


def test_renaming_for_an_evaluation_set_leaves_the_files_own_rows_alone(load, tmp_path):
    data = write_rows(tmp_path, [{"task": "Say 1", "answer": 1}])
    tasks, (evaluated,) = load(f"--eval-dataset {data} --question-column task")
    assert (len(tasks), prompt_of(tasks[0]), prompt_of(evaluated)) == (20, "What is 0 + 1?", "Say 1")


def test_prompts_that_clearly_fit_are_not_tokenised(load, chat):
    with mock.patch.object(chat, "encode", wraps=chat.encode) as encode:
        load()
    assert sum("+ 1?" in call.args[0] for call in encode.call_args_list) == 1 + SECOND_LOOKS


@pytest.mark.parametrize("limit", [60, 90, 150])
def test_exactly_the_prompts_that_are_too_long_are_skipped(chat, tmp_path, limit):
    rng = random.Random(limit)
    words = ["What", " is", " 1", "é", "語", "+", " the", "\n"]
    questions = {"".join(rng.choices(words, k=rng.randrange(1, 120))).strip() + "?" for _ in range(300)}
    rows = write_rows(tmp_path, [{"question": question, "answer": "1"} for question in sorted(questions)])
    kept = load_tasks(chat, f"--task {write_task(tmp_path, SUMS)} --dataset {rows} --max-model-len {limit}")
    fitting = {one for one in questions if len(chat.prompt([{"role": "user", "content": one}])) < limit}
    assert {task.row["question"] for side in kept for task in side} == fitting


# ---- The split ----


def test_tasks_with_one_split_key_stay_on_one_side(load):
    tasks, held_out = load(source=SUMS + "    def split_key(self): return {int(self.answer) % 5}\n")
    held_out_keys = {answer % 5 for answer in answers(held_out)}
    assert answers(tasks) == [answer for answer in range(1, 21) if answer % 5 not in held_out_keys]


@pytest.mark.parametrize("long_row", range(10))
def test_a_row_that_is_too_long_moves_no_other_of_its_split_key(load, tmp_path, long_row):
    rows = [row | {"question": "Why? " * 200} if number == long_row else row for number, row in enumerate(ROWS)]
    source = SUMS + "    def split_key(self): return int(self.answer) % 10\n"
    flags = f"--dataset {write_rows(tmp_path, rows)} --eval-share 0.3 --max-response-tokens 10"
    whole, cut = (load(f"{flags} --max-model-len {limit}", source) for limit in (2000, 100))
    assert sum(map(len, cut)) == 19
    assert set(answers(cut[1])) == set(answers(whole[1])) - {ROWS[long_row]["answer"]}


def test_held_out_rows_chooses_among_the_files_own_rows_alone(load, tmp_path):
    source = SUMS + "def held_out_rows(rows): return rows[-3:]\n"
    assert list(map(answers, load(source=source))) == [list(range(1, 18)), [18, 19, 20]]
    assert len(load(f"--dataset {write_rows(tmp_path, ROWS)}", source)[1]) == 2
    with pytest.raises(RunError, match="must return some of the rows that it is given"):
        load(source=source.replace("rows[-3:]", "generate_rows(3)"))


def test_a_sorted_evaluation_file_is_sampled_whatever_the_seed(load, tmp_path):
    flags = f"--eval-dataset {write_rows(tmp_path, ROWS)} --eval-size 5"
    sample = answers(load(flags)[1])
    assert len(set(sample)) == 5 and min(sample) < 12 <= max(sample)
    assert answers(load(flags + " --seed 7")[1]) == sample
    assert answers(load(flags + " --eval-choice first")[1]) == [2, 3, 4, 5, 6]

"""Text to SQL: what a query may do, and what earns the reward."""

import json
import sqlite3

import pytest
from fault_inputs import write_rows
from scripted_engine import load_tasks, play

ROW = {"db_id": "zoo", "question": "Which cats?", "query": "SELECT name FROM cats"}


@pytest.fixture
def databases(tmp_path):
    folder = tmp_path / "data?bases#1"
    (folder / "zoo").mkdir(parents=True)
    with sqlite3.connect(folder / "zoo/zoo.sqlite") as database:
        database.executescript("CREATE TABLE cats (name TEXT); INSERT INTO cats VALUES ('Tom'), ('Kit')")
    return folder


def ask(chat, databases, sql, answer="Tom and Kit."):
    call = f"<tool_call>{json.dumps({'name': 'query', 'arguments': {'sql': sql}})}</tool_call>"
    flags = f"--max-response-tokens 500 --task-args databases={databases} seconds=0.2"
    return play(chat, "sql", [call, answer], flags, ROW)[0]


@pytest.mark.parametrize(
    ("sql", "answer", "reward"),
    [
        ("SELECT name FROM cats ORDER BY name", "Tom and Kit.", 1.2),
        ("SELECT name FROM cats", "Tomcats and Kit.", 1.1),
        ("SELECT name FROM cats LIMIT 1", "Tom and Kit.", 0.1),
        ("SELECT age FROM cats", "Tom and Kit.", 0),
    ],
)
def test_the_reward_is_for_the_rows_of_the_last_query(chat, databases, sql, answer, reward):
    episode = ask(chat, databases, sql, answer)
    assert (episode.reward, episode.correct) == (pytest.approx(reward), reward > 1)


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("DELETE FROM cats", "not authorized"),
        ("DROP TABLE cats", "not authorized"),
        ("SELECT 1; DELETE FROM cats", "one statement"),
        ("ATTACH 'FOLDER/other.db' AS other", "not authorized"),
        ("VACUUM INTO 'FOLDER/other.db'", "authoriz"),
        ("WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT COUNT(*) FROM n", "more than 0.2 s"),
        ("WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT x FROM n", "more than"),
        ("SELECT zeroblob(1e9)", "too big"),
    ],
)
def test_a_query_that_writes_or_never_ends_is_an_error_observation(chat, databases, tmp_path, sql, error):
    before = (databases / "zoo/zoo.sqlite").read_bytes()
    episode = ask(chat, databases, sql.replace("FOLDER", str(tmp_path)))
    observation = episode.messages[3]["content"]
    assert episode.reward == 0 and "error: " in observation and error in observation
    assert (databases / "zoo/zoo.sqlite").read_bytes() == before and not (tmp_path / "other.db").exists()


def test_rows_of_spider_and_bird_are_read_and_a_missing_database_is_counted(chat, databases, tmp_path, capsys):
    bird = {"db_id": "zoo", "question": "How many?", "evidence": "Count cats.", "SQL": "SELECT COUNT(*) FROM cats"}
    rows = write_rows(tmp_path, ROW, bird, ROW | {"db_id": "farm"}, ROW | {"db_id": "../zoo"})
    tasks, _ = load_tasks(chat, f"--task sql --dataset {rows} --eval-dataset {rows} --task-args databases={databases}")
    assert [task.demonstrate().reward for task in tasks] == pytest.approx([1.2, 1.2])
    assert "skipped 2: its database is not in" in capsys.readouterr().out


def test_each_built_in_question_has_an_answer_that_a_sibling_seldom_shares(chat, capsys):
    tasks, _ = load_tasks(chat, "--task sql")
    database = tasks[0].environment().database
    answers = [database.execute(task.row["query"]).fetchone()[0] for task in tasks]
    assert all(answers) and len(set(answers)) > len(answers) / 3 and "would not earn" not in capsys.readouterr().out

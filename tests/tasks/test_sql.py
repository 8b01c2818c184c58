"""Text to SQL: what a query may do, and what earns the reward."""

import itertools
import json
import random
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from fault_inputs import write_rows
from scripted_engine import load_tasks, play

from tasks import sql_sandbox
from tasks.contract.loading import load_module
from tasks.sql_results import same_bag, same_set
from utils.errors import RunError

ROW = {"db_id": "zoo", "question": "Which cats?", "query": "SELECT name FROM cats"}
ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) "
DOGS = """
    CREATE TABLE dogs (name TEXT, age INTEGER);
    INSERT INTO dogs VALUES ('Rex', 3), ('Ada', 5), ('Bo', 3), ('distinct', 1);
"""


@pytest.fixture
def databases(tmp_path):
    folder = tmp_path / "data?bases#1"
    (folder / "zoo").mkdir(parents=True)
    with sqlite3.connect(folder / "zoo/zoo.sqlite") as database:
        database.executescript("CREATE TABLE cats (name TEXT); INSERT INTO cats VALUES ('Tom'), ('Kit')")
        database.executescript(DOGS)
    return folder


def ask(chat, databases, sql, answer="Tom and Kit.", row=ROW, around="{}"):
    call = f"<tool_call>{json.dumps({'name': 'query', 'arguments': {'sql': sql}})}</tool_call>"
    flags = f"--max-response-tokens 500 --task-args databases={databases} seconds=0.2"
    return play(chat, "sql", [around.format(call), answer], flags, row)[0]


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
    ("around", "reward"),
    [
        ("{}\n", 1.2),
        ("I will list the cats.\n{}", 1.2),
        ("<think>Tom, I guess.</think>{}", 1.2),
        ("{}. The result is Felix.", 0.7),
        ("I will list the cats.\n{}\nThey are Felix and Tom.\n", 0.7),
    ],
)
def test_words_after_a_call_cost_reward_and_words_before_it_do_not(chat, databases, around, reward):
    episode = ask(chat, databases, "SELECT name FROM cats ORDER BY name", around=around)
    assert (episode.reward, episode.correct) == (pytest.approx(reward), True)


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("DELETE FROM cats", "not authorized"),
        ("DROP TABLE cats", "not authorized"),
        ("SELECT 1; DELETE FROM cats", "one statement"),
        ("ATTACH 'FOLDER/other.db' AS other", "not authorized"),
        ("VACUUM INTO 'FOLDER/other.db'", "authoriz"),
        (ENDLESS + "SELECT COUNT(*) FROM n", "more than 0.2 s"),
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


# ---- The benchmarks' rules ----


def environments(databases, **options):
    """A function from a reference query to its environment. Spider's column is `query`, and BIRD's is `sql`."""
    task = load_module("sql")
    task.configure(databases=databases, **options)
    return lambda reference, column="query": task.Environment({"db_id": "zoo", "question": "?", column: reference})


def is_correct(env, *queries):
    for query in queries:
        try:
            env.query(query)
        except sqlite3.OperationalError:  # the model would read it, and go on
            continue
    env.reward([])
    env.close()
    return env.correct


@pytest.mark.parametrize(
    ("reference", "prediction", "spider", "bird"),
    [
        # The order of rows
        ("SELECT name FROM dogs", "SELECT name FROM dogs ORDER BY name", True, True),
        ("SELECT name FROM dogs ORDER BY name", "SELECT name FROM dogs ORDER BY name DESC", False, True),
        ("SELECT name FROM dogs order by 1", "SELECT name FROM dogs ORDER BY name", True, True),
        ("SELECT * FROM (SELECT name FROM dogs Order By name)", "SELECT name FROM dogs", False, True),
        # The order and number of columns
        ("SELECT name, age FROM dogs", "SELECT age, name FROM dogs ORDER BY age", True, False),
        ("SELECT name, age FROM dogs ORDER BY name", "SELECT age, name FROM dogs ORDER BY name", True, False),
        ("VALUES (1, 2), (3, 4)", "VALUES (1, 2), (4, 3)", False, False),
        ("VALUES (1, 2), (3, 4)", "VALUES (1, 4), (3, 2)", False, False),
        ("SELECT name FROM dogs", "SELECT name, name FROM dogs", False, False),
        ("SELECT name, age FROM dogs", "SELECT name FROM dogs", False, False),
        # Repeated rows
        ("SELECT age FROM dogs", "SELECT age FROM dogs GROUP BY age", False, True),
        ("VALUES (1), (1), (2)", "VALUES (1), (2), (2)", False, True),
        ("SELECT 1", ENDLESS + "SELECT 1 FROM n LIMIT 20000", False, True),
        # Empty results
        ("SELECT name FROM dogs WHERE 0", "SELECT name, age FROM dogs WHERE age > 9", True, True),
        ("SELECT name FROM dogs WHERE 0", "SELECT NULL", False, False),
        ("SELECT NULL", "SELECT name FROM dogs WHERE 0", False, False),
        ("SELECT name FROM dogs WHERE 0", "SELECT colour FROM dogs", False, False),
        # Values
        ("SELECT 1, NULL", "SELECT 1.0, NULL", True, True),
        ("SELECT 0.3", "SELECT 0.1 + 0.2", False, False),
        ("SELECT 1", "SELECT '1'", False, False),
        ("SELECT 'Rex'", "SELECT 'rex'", False, False),
        ("SELECT 'a'", "SELECT CAST(x'61ff' AS TEXT)", True, True),
        # DISTINCT
        ("SELECT COUNT(DISTINCT age) FROM dogs", "SELECT COUNT(age) FROM dogs", True, False),
        ("SELECT age FROM dogs", "SELECT distinct age FROM dogs", True, True),
        ("SELECT DISTINCT age FROM dogs", "SELECT age FROM dogs GROUP BY age", False, True),
        ("SELECT age FROM dogs WHERE name = 'distinct'", "SELECT 1 AS distinct_age", True, True),
        ("SELECT 1", "SELECT /* it's */ age FROM dogs WHERE name = 'distinct'", True, True),
        ("SELECT name, age FROM dogs", "SELECT name, DISTINCT age FROM dogs", True, False),
        # Repairs
        ("SELECT 2", "SELECT COUNT(*) FROM dogs WHERE age > = 3 AND age < = 5 AND age ! = 5", True, False),
        ("SELECT 2019", "SELECT Year( CURDATE() ) - 1", True, False),
        # Size
        (ENDLESS + "SELECT x FROM n LIMIT 20000", ENDLESS + "SELECT 20001 - x FROM n LIMIT 20000", True, True),
        (ENDLESS + "SELECT x FROM n LIMIT 20000", ENDLESS + "SELECT x FROM n", False, False),
        ("SELECT hex(zeroblob(200000))", "SELECT hex(zeroblob(200000))", True, True),
        ("SELECT length(hex(zeroblob(6000000)))", "SELECT 12000000", True, True),
    ],
)
def test_a_row_is_graded_by_the_rule_of_its_benchmark(databases, reference, prediction, spider, bird):
    build = environments(databases)
    assert is_correct(build(reference, "query"), prediction) == spider
    assert is_correct(build(reference, "sql"), prediction) == bird


def test_spider_repairs_its_reference_too(databases):
    env = environments(databases)("SELECT name FROM dogs WHERE age > = 5")
    assert env.demonstration()[-1] == "The result is Ada." and is_correct(env)


def test_the_prediction_is_the_last_query_that_ran(databases):
    build = environments(databases)
    assert is_correct(build("SELECT 1"), "SELECT 2", "SELECT 1", "SELECT DISTINCT colour FROM dogs")
    assert not is_correct(build("SELECT 1"), "SELECT 1", "SELECT 2")


def test_options_choose_the_rule(databases):
    swapped = "SELECT 2, 1"
    assert not is_correct(environments(databases, rule="bird")("SELECT 1, 2", "query"), swapped)
    assert is_correct(environments(databases, rule="spider")("SELECT 1, 2", "sql"), swapped)
    keeping = environments(databases, keep_distinct=True)
    assert not is_correct(keeping("SELECT DISTINCT age FROM dogs"), "SELECT age FROM dogs")
    with pytest.raises(RunError, match="rule=wikisql: the rules are spider and bird"):
        environments(databases, rule="wikisql")


def test_spider_asks_every_database_of_the_folder_and_bird_only_its_own(databases):
    for name, change in (("a", "DELETE FROM dogs WHERE age = 5"), ("b", "")):
        with sqlite3.connect(databases / f"zoo/{name}.sqlite") as database:
            database.executescript(DOGS + change)
    build, reference = environments(databases), "SELECT MAX(age) FROM dogs"
    assert is_correct(build(reference), "SELECT age FROM dogs ORDER BY age DESC LIMIT 1")
    assert not is_correct(build(reference), "SELECT 5")
    assert is_correct(build(reference, "sql"), "SELECT 5")
    with pytest.raises(ValueError, match="the reference query failed: no such table"):
        is_correct(build("SELECT name FROM cats"), "SELECT 5")


@pytest.mark.parametrize("column", ["query", "sql"])
@pytest.mark.parametrize("reference", ["SELECT colour FROM dogs", ENDLESS + "SELECT COUNT(*) FROM n"])
def test_a_reference_that_fails_fails_the_episode(chat, databases, column, reference):
    row = {"db_id": "zoo", "question": "?", column: reference}
    episode = ask(chat, databases, "SELECT nothing", row=row)
    assert episode.failed and "the reference query failed" in episode.info["error"]


def test_the_model_sees_the_result_of_its_query_as_it_wrote_it(databases):
    env = environments(databases)("SELECT COUNT(DISTINCT age) FROM dogs")
    assert env.query(env.right_query) == "3"
    env.step("There are 3.")
    assert sum(env.reward([]).values()) == pytest.approx(1.2)


def test_a_result_without_end_is_cut_and_earns_nothing(chat, databases):
    episode = ask(chat, databases, ENDLESS + "SELECT x FROM n")
    assert episode.reward == 0 and "10\nand over 10000 more rows" in episode.messages[3]["content"]


def test_the_built_in_shop_keeps_distinct():
    task = load_module("sql")
    row = task.generate_rows()[1]
    assert is_correct(task.Environment(row), row["query"].replace("COUNT(*)", "COUNT(seller)"))
    assert not is_correct(task.Environment(row), row["query"].replace("COUNT(*)", "COUNT(DISTINCT seller)"))


# ---- The search over orders of columns ----


def shuffled(rows, rng):
    order = rng.sample(range(len(rows[0])), len(rows[0]))
    return [tuple(row[index] for index in order) for row in rng.sample(rows, len(rows))]


def test_the_search_agrees_with_trying_every_order():
    rng, verdicts = random.Random(0), Counter()
    for _ in range(500):
        reference = [tuple(rng.choices([0, 1], k=4)) for _ in range(rng.randint(1, 4))]
        predicted = shuffled([tuple(rng.sample(reference[0], 4)), *reference[1:]], rng)
        orders = [list(zip(*columns, strict=True)) for columns in itertools.permutations(zip(*predicted, strict=True))]
        expected = any(Counter(rows) == Counter(reference) for rows in orders)
        assert same_bag(predicted, reference, ordered=False) == expected
        assert same_bag(predicted, reference, ordered=True) == (reference in orders)
        verdicts[expected] += 1
    assert min(verdicts[True], verdicts[False]) > 100


def test_the_search_ends_on_thirty_columns_that_all_look_alike():
    def rings(size):
        """Each row marks two neighbours in a ring of columns."""
        pairs = [(start + n, start + (n + 1) % size) for start in range(0, 30, size) for n in range(size)]
        return [tuple(int(column in pair) for column in range(30)) for pair in pairs]

    rng = random.Random(0)
    assert same_bag(shuffled(rings(30), rng), rings(30), ordered=False)
    assert not same_bag(shuffled(rings(15), rng), rings(30), ordered=False)


def test_a_prediction_is_read_no_further_than_it_can_be_right():
    assert not same_bag(itertools.repeat((1,)), [(1,)], ordered=False)
    assert not same_set(zip(itertools.count()), [(0,), (1,)])


# ---- Time ----


@pytest.mark.parametrize(
    ("column", "options", "limit"), [("query", {}, 60), ("sql", {}, 30), ("sql", {"seconds": 7}, 7)]
)
def test_the_time_limit_is_the_benchmarks(databases, monkeypatch, column, options, limit):
    monkeypatch.setattr(time, "thread_time", itertools.count().__next__)  # each look at the clock takes a second
    with pytest.raises(TimeoutError, match=f"more than {limit} s"):
        environments(databases, **options)("SELECT 1", column).query(ENDLESS + "SELECT COUNT(*) FROM n")


def test_waiting_does_not_count_as_a_querys_time(databases):
    """Each of 64 queries waits for longer than its limit, as on busy cores, and then computes."""
    build = environments(databases, seconds=0.5)
    work = f"SELECT COUNT(*) FROM ({ENDLESS} SELECT x FROM n LIMIT {sql_sandbox.INSTRUCTIONS_PER_CHECK // 10})"

    def episode(_):
        env = build(work)
        env.database.create_function("wait", 0, lambda: time.sleep(0.6))
        return is_correct(env, work.replace("SELECT 1 UNION", "SELECT coalesce(wait(), 1) UNION"))

    with ThreadPoolExecutor(64) as pool:
        assert all(pool.map(episode, range(64)))


# ---- The split ----


def test_paraphrases_share_a_split_key(databases):
    build = environments(databases)
    key = build("SELECT COUNT(*) FROM dogs WHERE name = 'Rex; Jr'").split_key()
    assert build("select count( * )\n from DOGS where name='Rex; Jr' ;", "sql").split_key() == key
    for name in ("'rex; jr'", "'Rex;  Jr'", "'Rex Jr'"):
        assert build(f"SELECT COUNT(*) FROM dogs WHERE name = {name}").split_key() != key
    assert build('SELECT "Rex"').split_key() != build('SELECT "rex"').split_key()
    assert key[0] == "zoo"


def test_paraphrases_stay_on_one_side_of_the_split(chat, databases, tmp_path):
    wordings = ["Which dogs are over {}?", "Name the dogs older than {}."]
    rows = []
    for age, wording in itertools.product(range(15), wordings):
        rows.append(ROW | {"question": wording.format(age), "query": f"SELECT name FROM dogs WHERE age > {age}"})
    flags = f"--task sql --dataset {write_rows(tmp_path, *rows)} --task-args databases={databases}"
    trained, held_out = ({task.row["query"] for task in tasks} for tasks in load_tasks(chat, flags))
    assert trained and held_out and not trained & held_out

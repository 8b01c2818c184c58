"""The database and the questions that `sql.py` uses when it is given none."""

import contextlib
import functools
import itertools
import random
import sqlite3

NAME = "shop"
SCHEMA = "CREATE TABLE sales (item TEXT, city TEXT, seller TEXT, quantity INTEGER, price INTEGER, year INTEGER)"
VALUES = {
    "item": ["fan", "lamp", "chair", "desk", "kettle", "clock", "mirror", "rug"],
    "city": ["Oslo", "Lima", "Rome", "Cairo", "Paris", "Tokyo"],
    "seller": ["Ana", "Ben", "Eva", "Leo", "Mia", "Omar"],
    "year": ["2021", "2022", "2023", "2024"],
}
# What is asked, and its query. A question says "in Oslo" and "by Ana", and names no column in doing so.
MEASURES = {
    "How many units were sold {}?": "SELECT SUM(quantity) FROM sales WHERE {}",
    "How many sales were made {}?": "SELECT COUNT(*) FROM sales WHERE {}",
    "What was the revenue {}?": "SELECT SUM(quantity * price) FROM sales WHERE {}",
    "What was the highest price paid {}?": "SELECT MAX(price) FROM sales WHERE {}",
    "What was the most units in one sale {}?": "SELECT MAX(quantity) FROM sales WHERE {}",
}
WORDINGS = {"item": "for the {}", "city": "in {}", "seller": "by {}", "year": "in {}"}


def connect() -> sqlite3.Connection:
    """To a copy of its own."""
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.deserialize(_image())
    return database


@functools.cache
def _image() -> bytes:
    rng = random.Random(0)
    sales = []
    for _ in range(600):
        item, city, seller, year = (rng.choice(values) for values in VALUES.values())
        sales.append((item, city, seller, rng.randint(1, 90), rng.randint(5, 900), year))
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute(SCHEMA)
        database.executemany("INSERT INTO sales VALUES (?, ?, ?, ?, ?, ?)", sales)
        database.commit()
        return database.serialize()


def generate_rows() -> list[dict[str, str]]:
    """Each measure, under each pair of conditions."""
    rows = []
    for columns in itertools.combinations(VALUES, 2):
        for values in itertools.product(*(VALUES[column] for column in columns)):
            chosen = dict(zip(columns, values, strict=True))
            wording = " ".join(WORDINGS[column].format(value) for column, value in chosen.items())
            condition = " AND ".join(f"{column} = '{value}'" for column, value in chosen.items())
            for question, query in MEASURES.items():
                rows.append({"db_id": NAME, "question": question.format(wording), "query": query.format(condition)})
    return rows

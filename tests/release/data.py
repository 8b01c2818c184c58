"""The files that the recorded runs name: small data sets in the users' own formats, and a task file."""

import json
import random
import shutil
from pathlib import Path

CITIES = ["Oslo", "Lima", "Rome", "Cairo"]


def word_problem(rng):
    """With a solution as GSM8K writes it."""
    start, found, lost = rng.randint(300, 999), rng.randint(20, 99), rng.randint(20, 99)
    most = start + found
    left = most - lost
    return {
        "question": f"Pia has {start} figs. Pia finds {found} more. Pia loses {lost}. How many figs does Pia have?",
        "answer": f"She had <<{start}+{found}={most}>>{most}, then <<{most}-{lost}={left}>>{left}.\n#### {left}",
    }


def rated_sum(rng):
    left, right = rng.randint(10, 999), rng.randint(10, 999)
    return {
        "exercise": f"What is {left} + {right}?",
        "result": str(left + right),
        "small": rng.randint(0, 4) / 10,
        "large": rng.randint(5, 10) / 10,
    }


def weather_exchange(rng):
    """A request and its call, in ToolACE's own syntax."""
    city, days = rng.choice(CITIES), rng.randint(2, 300)
    return [
        {"from": "user", "value": f"Please tell me the weather in {city} in {days} days."},
        {"from": "assistant", "value": f'[get_weather(city="{city}", days={days})]'},
    ]


def toolace_row(rng):
    """In half of the rows, the request follows an earlier call and its result."""
    tools = [{"name": "get_weather", "parameters": {"city": "string", "days": "integer"}}]
    turns = weather_exchange(rng)
    if rng.random() < 0.5:
        turns.append({"from": "tool", "value": json.dumps([{"name": "get_weather", "results": {"sky": "clear"}}])})
        turns.append({"from": "assistant", "value": "It will be clear."})
        turns += weather_exchange(rng)
    return {"system": f"You can call these:\n{json.dumps(tools)}. Put the calls in brackets.", "conversations": turns}


def spider_row(rng):
    """Each query is asked in several ways."""
    number = rng.randrange(20)
    question = f"What does word{number} mean? Asked {rng.randrange(1000)} times."
    return {"db_id": "shop", "question": question, "query": f"SELECT {number}"}


MIXTURE = """
task: mixture
task_args:
  words: {task: glossary.py, task_args: {size: 90}, weight: 2}
  queries: {task: sql, dataset: spider.jsonl}
"""
FILES = {  # name: what makes a row, and how many it has
    "words.jsonl": (word_problem, 20),
    "words_test.jsonl": (word_problem, 12),  # more than --eval-size, so it matters which are chosen
    "spider.jsonl": (spider_row, 60),
    "sums.jsonl": (rated_sum, 30),
    "toolace.jsonl": (toolace_row, 40),
}


def write_files(folder):
    for name, (make_row, count) in FILES.items():
        rng = random.Random(name)
        lines = [json.dumps(make_row(rng)) + "\n" for _ in range(count)]
        (folder / name).write_text("".join(lines))
    (folder / "mixture.yaml").write_text(MIXTURE)
    shutil.copy(Path(__file__).with_name("glossary.py"), folder)

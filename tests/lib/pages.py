"""Run folders for `cleanrft report --html`, and fixtures that open its page in headless Chromium."""

import json
import os
import re

import pytest

from benchmarks.lib.browser import HOW_TO_GET, find_chromium, headless
from benchmarks.lib.record import write_jsonl
from cleanrft import report

EXAMPLE = [{"role": "user", "content": "An example?"}, {"role": "assistant", "content": "An exemplary reply."}]


def episode(step, group, *played, split="eval", correct=False, question=None, **more):
    """`played` are the replies and what follows each: text, or whole messages."""
    question = question or f"Question {group}?"
    messages = [*EXAMPLE, {"role": "user", "content": question}]
    for place, message in enumerate(played or [f"Reply of step {step}."]):
        role = "tool" if place % 2 else "assistant"
        messages.append({"role": role, "content": message} if isinstance(message, str) else message)
    record = {"step": step, "split": split, "group": group, "row": {"question": question}}
    record |= {"set": "default"} if split == "eval" else {}
    record |= {"reward": float(correct), "correct": correct, "truncated": False, "tools": []}
    return record | {"messages": messages, "prompt_messages": 3} | more


def as_sample(record):
    return {name: value for name, value in record.items() if name not in ("set", "row", "tools", "prompt_messages")}


@pytest.fixture
def stored(tmp_path):
    def write(name, episodes=(), metrics=None, **flags):
        """Without `metrics`, every evaluation has its score."""
        folder = tmp_path / name
        if metrics is None:
            evaluated = {0} | {record["step"] for record in episodes if record["split"] == "eval"}
            metrics = [{"step": step, "eval/accuracy": 0.25} for step in sorted(evaluated)]
        write_jsonl(folder / "metrics.jsonl", metrics)
        (folder / "config.yaml").write_text(json.dumps({"output_dir": name, "seed": 0} | flags))
        (folder / "run.json").write_text('{"format_version": 3, "starts": []}')
        for split, step in {(record["split"], record["step"]) for record in episodes}:
            own = [record for record in episodes if (record["split"], record["step"]) == (split, step)]
            write_jsonl(folder / split / f"step_{step}.jsonl", own)
        return folder

    return write


@pytest.fixture
def trained(stored):
    before = [episode(0, 0), episode(0, 1, correct=True), episode(0, 2), episode(0, 3), episode(0, 0, set="hard")]
    after = [
        episode(10, 0, "It is a (Needle).", correct=True),
        episode(10, 1),
        episode(10, 2, truncated=True),
        episode(10, 3, reward=None, error="KeyError: 'boom'"),
        episode(10, 0, set="hard", question="A hard one?"),
    ]
    parts = {"answer": 1, "format": 0.25}
    training = [
        episode(2, 7, "good", split="train", correct=True, reward=1.25, rewards=parts),
        episode(2, 7, "a (needle)", split="train"),
        *[episode(2, 8, split="train")] * 2,
        episode(3, 9, "another (needle)", split="train"),
    ]
    metrics = [{"step": step, "reward/mean": step / 10, "time/step": 1} for step in range(11)]
    for step in (0, 10):
        metrics[step]["eval/n"] = 5
    return stored("run", before + after + training, metrics)


def records_of(run, *words):
    path = run.parent / "page.html"
    report.main([*map(str, [run, *words]), "--html", str(path)])
    return json.loads(re.search(r'id="records">(.*?)</script>', path.read_text("utf-8"), re.S)[1])


@pytest.fixture
def browser():
    """For one test only: while it is open, its event loop keeps a recipe from running in this process."""
    if not find_chromium():
        if os.environ.get("CI"):
            pytest.fail(f"CI must test the page, but {HOW_TO_GET}")
        pytest.skip(HOW_TO_GET)
    with headless() as browser:
        yield browser


@pytest.fixture
def view(browser, tmp_path):
    """Open the page of some runs. No page may raise an error, or request anything but itself."""
    path, context = tmp_path / "page.html", browser.new_context(has_touch=True)
    requests, errors = [], []
    context.on("request", lambda request: requests.append(request.url))
    context.on("weberror", lambda error: errors.append(error.error.stack))
    context.on("console", lambda message: errors.append(message.text))  # such as of a blocked request

    def open_page(*words):
        report.main([*map(str, words), "--html", str(path)])
        page = context.new_page()
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert errors == [] and set(requests) == {path.as_uri()}


def texts(page, selector):
    """Of the elements that a reader can see."""
    return page.locator(selector).filter(visible=True).all_text_contents()

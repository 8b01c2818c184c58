"""Choosing episodes for the page of `cleanrft report --html`: by flags, by a search, and by the URL."""

import pytest
from pages import browser, episode, records_of, stored, texts, trained, view  # noqa: F401

from cleanrft.page import writer
from utils.errors import RunError

# ruff: noqa: F811
BROKEN = [3, 11, 17]


@pytest.fixture
def large(stored, monkeypatch):
    """A page holds a few of its problems. A habit begins with one episode of each split, and then is in all."""
    monkeypatch.setattr(writer, "MAX_EPISODES", 40)
    episodes = []
    for step in range(12):
        for group in range(20):
            reply = "Wait, no." if step > 9 or (step, group) == (9, 7) else "Yes."
            episodes.append(episode(step, group, reply, correct=step < 11 or group not in BROKEN))
            episodes.append(episode(step, group, set="other"))
            reply = "Wait, no." if step > 2 or (step, group) == (2, 5) else "Yes."
            episodes.append(episode(step, group, reply, split="train"))
    return stored("run", episodes)


def test_a_sample_says_what_is_inexact_and_names_the_flags(view, large):
    page = view(large)
    assert all(flag in page.inner_text("#notes") for flag in ("--steps", "--set", "--search", "--no-sample"))
    page.fill("#search", "wait")
    assert page.inner_text("#count").endswith("of the sample")
    assert texts(page, "#first-use button")[0].startswith("First use in the sample: step")


def test_steps_and_a_set_are_chosen_before_the_sample(view, large):
    for flags in (["--steps", "0", "11", "--set", "held-out"], ["--no-sample"]):
        page = view(large, *flags)
        page.select_option("#outcome", "right less often")
        assert texts(page, ".question") == [f"Question {group}?" for group in BROKEN]
        assert "sample" not in page.inner_text("main")


def test_a_phrases_first_use_is_never_sampled_away(view, large):
    page = view(large, "--search", "WAIT,")
    assert "random sample" in page.inner_text("#notes")
    assert texts(page, "#first-use button") == ["First use: step 2 of train", "First use: step 9 of held-out"]
    assert texts(page, "#reader .text") == ["Question 5?", "Wait, no."]
    page.get_by_text("step 9 of held-out").click()
    page.select_option("#step", "9")
    assert texts(page, "#reader .text") == ["Question 7?", "Yes.", "Wait, no."]


def test_flags_choose_ranges_and_sets_and_name_what_the_runs_lack(trained):
    def places(*flags):
        return {(record["set"], record["step"]) for record in records_of(trained, *flags)}

    assert places("--steps", "1-3") == {("train", 2), ("train", 3)}
    assert places("--set", "hard", "train", "--steps", "0", "3") == {("held-out: hard", 0), ("train", 3)}
    assert places("--search", "no such text") == set()
    with pytest.raises(RunError, match=r"--steps 8: .* nearest step that has one is 10"):
        places("--steps", "0", "8")
    with pytest.raises(RunError, match=r"--set easy: .*'hard'"):
        places("--set", "easy")


def test_a_search_of_all_steps_names_and_opens_the_first_use(view, stored):
    episodes = [episode(step, 0, "Hmm." if step > 1 else "No.") for step in range(4)]
    page = view(stored("run", [*episodes, episode(1, 1, "Long.\n" * 200 + "Hmm.")]))
    page.fill("#search", "hmm")
    assert texts(page, "#first-use") == ["First use: step 1 of held-out"]
    page.select_option("#step", "all")
    assert texts(page, "h2") == ["step 1 mean reward 0"]
    match, reader = (page.locator(selector).bounding_box() for selector in ("mark", "#reader"))
    assert reader["y"] < match["y"] < reader["y"] + reader["height"]
    page.fill("#search", "no.")
    assert texts(page, "h2") == ["step 0 mean reward 0"]


def test_the_search_and_its_flag_read_what_the_page_shows(view, stored):
    def context(system, reply):
        said = {"system": system, "user": "Begin.", "assistant": reply}
        return [[{"role": role, "content": text} for role, text in said.items()]]

    call = {"function": {"name": "look", "arguments": {"for": "Été"}}}
    episodes = [
        episode(0, 0, earlier_contexts=context("Be brief.", "Été")),
        episode(0, 1, {"role": "assistant", "content": None, "tool_calls": [call]}),
        episode(0, 2, {"role": "assistant", "content": "", "reasoning_content": "Été"}),
        episode(0, 3, reward=None, error="KeyError", traceback="line 3, in Été"),
        episode(0, 4, earlier_contexts=context("Été", "No."), row={"answer": "Été"}),
    ]
    rewritten = episode(0, 5, earlier_contexts=context("Be brief.", "No."), prompt_messages=4)
    rewritten["messages"].insert(2, {"role": "tool", "content": "Été"})
    run = stored("run", [*episodes, rewritten])
    assert {record["group"] for record in records_of(run, "--search", "éTÉ")} == {0, 1, 2, 3, 5}
    page = view(run)
    page.fill("#search", "éTÉ")
    assert texts(page, "#count") == ["5 of 6 episodes, in 5 groups"]
    for button in page.locator("#list button").all():
        button.click()
        assert texts(page, "mark") == ["Été"]


def test_back_forward_and_reload_agree_with_the_url(view, trained, stored):
    def state():
        controls = page.evaluate("[...document.querySelectorAll('select, input')].map((control) => control.value)")
        return page.url, controls, texts(page, "#list button"), texts(page, "[aria-current=true], #reader")

    page = view(trained, stored("copy", [episode(0, 0)]))
    actions = [
        lambda: page.select_option("#run", "run"),
        lambda: page.select_option("#other", "run, step 0"),
        lambda: page.select_option("#outcome", "wrong"),
        lambda: page.locator("#list button").last.click(),
        lambda: page.select_option("#set", "train"),
        lambda: page.select_option("#step", "all"),
        lambda: page.locator("#search").press_sequentially(" (needle"),
        lambda: page.keyboard.type("\nj"),
    ]
    states = [state()]
    for action in actions:
        action()
        states.append(state())
    assert len({url for url, *_ in states}) == len(states)
    for earlier in reversed(states[:-1]):
        page.go_back()
        assert state() == earlier
    for later in states[1:]:
        page.go_forward()
        assert state() == later
        page.reload()
        assert state() == later
    page.goto("about:blank")
    page.go_back()
    assert state() == states[-1]
    page.goto(states[0][0] + "#run=gone&step=-1&outcome=constructor&problem=%")
    assert state()[1:] == states[0][1:]

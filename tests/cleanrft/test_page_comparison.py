"""The page of `cleanrft report --html` sets the same problem side by side, the earlier on the left."""

import pytest
from pages import as_sample, browser, episode, stored, texts, trained, view  # noqa: F401

from benchmarks.lib.record import write_jsonl

# ruff: noqa: F811


def changes(page):
    """The problems that are right more often, and those that are right less often."""
    found = []
    for outcome in ("right more often", "right less often"):
        page.select_option("#outcome", outcome)
        found.append(texts(page, ".question"))
    page.select_option("#outcome", "any")
    return found


def test_the_earlier_is_on_the_left_however_the_reader_got_there(view, trained):
    page = view(trained)
    for step in ("10", "0"):
        assert page.input_value("#step") == step
        assert changes(page) == [["Question 0?"], ["Question 1?"]]
        page.locator("#list button").first.click()
        assert texts(page, "h2") == ["step 0 mean reward 0", "step 10 mean reward 1"]
        assert texts(page, "#reader .text") == ["Question 0?", "Reply of step 0.", "It is a (Needle)."]
        assert texts(page, ".scores")[0] == "✗ → ✓0 → 1"
        page.locator(".chart").click(position={"x": 1, "y": 20})


def test_runs_are_paired_by_row_and_ordered_as_on_the_command_line(view, stored):
    base = [episode(9, number, f"{row} of base", question=row) for number, row in enumerate("xy")]
    tuned = [episode(0, number, f"{row} of tuned", question=row, correct=True) for number, row in enumerate("yz")]
    page = view(stored("base", base, model="b"), stored("tuned", tuned, model="t", of_this_recipe=1))
    assert texts(page, "#differing tr") == ["Flags that differbasetuned", "modelbt"]
    assert texts(page, "#reader .text") == ["y", "y of base", "y of tuned"]
    page.keyboard.press("j")
    assert texts(page, "#reader .text") == ["z", "z of tuned"] and "not have this problem" in page.inner_text("#reader")
    page.select_option("#run", "base")
    assert changes(page) == [["y"], []] and texts(page, "#reader .text") == ["y", "y of base", "y of tuned"]


def test_a_run_and_its_copy_do_not_differ_where_a_row_repeats(view, stored):
    episodes = [
        episode(0, group, question="Twice?", set=name, correct=(group == 0) == (name == "a"))
        for name in "ab"
        for group in (0, 1)
    ]
    page = view(stored("run", episodes), stored("copy", episodes))
    for name, scores in {"a": ["✓ → ✓1 → 1", "✗ → ✗0 → 0"], "b": ["✗ → ✗0 → 0", "✓ → ✓1 → 1"]}.items():
        page.select_option("#set", f"held-out: {name}")
        assert texts(page, ".scores") == scores and changes(page) == [[], []]


@pytest.mark.parametrize("old_steps", [(), (0,), (0, 5)])
def test_a_resume_with_other_rows_pairs_only_the_same_questions(view, stored, old_steps):
    """The `old_steps` are only in samples.jsonl, without rows."""
    episodes = [episode(0, number, question=row, correct=True) for number, row in enumerate("xy")]
    episodes += [episode(5, number, question=row) for number, row in enumerate("zx")]
    metrics = [{"step": step, "eval/accuracy": 0.5} for step in (0, 5)]
    run = stored("run", [record for record in episodes if record["step"] not in old_steps], metrics)
    write_jsonl(run / "samples.jsonl", map(as_sample, episodes))
    page = view(run)
    assert texts(page, "#reader .text") == ["z", "Reply of step 5."]
    assert "not have this problem" in page.inner_text("#reader")
    assert "leaves out 1 problem that step 0 lacks" in page.inner_text("#notes")
    assert changes(page) == [[], ["x"]]


def test_old_samples_of_two_sets_keep_their_groups_apart(view, stored):
    samples = []
    for step in (0, 5):
        for name in "ab":
            for group in (0, 1):
                record = episode(step, group, question=f"{name}{group}", correct=(name == "a") == (step == 5))
                record["messages"].insert(0, {"role": "system", "content": f"You solve {name}."})
                samples.append(as_sample(record))
    run = stored("run")
    write_jsonl(run / "samples.jsonl", samples)
    assert changes(view(run)) == [["a0", "a1"], ["b0", "b1"]]


def test_an_undecided_episode_is_in_no_accuracy(view, stored):
    undecided = {"reward": 0.5, "correct": None}
    before = [episode(0, group, correct=True) for group in (0, 0, 1, 2)]
    after = [episode(5, 0, correct=True), episode(5, 0) | undecided, episode(5, 1) | undecided]
    page = view(stored("run", [*before, *after, episode(5, 2, reward=None)]))
    assert changes(page) == [[], ["Question 2?"]]
    page.select_option("#outcome", "undecided")
    assert texts(page, ".scores") == ["✓✓ → ✓?1 → 0.75", "✓ → ?1 → 0.5"]
    page.select_option("#outcome", "wrong")
    assert texts(page, ".question") == []


def test_a_half_written_evaluation_is_marked_and_not_opened(view, stored, capsys):
    metrics = [{"step": 0, "eval/accuracy": 0}, {"step": 5, "eval/accuracy": None}, {"step": 10, "loss": 1}]
    page = view(stored("run", [episode(step, 0) for step in (0, 5, 10)], metrics))
    assert page.locator("#step option").all_text_contents() == ["0", "5", "10 (half written)", "all"]
    assert page.input_value("#step") == "5"
    for said in (page.inner_text("#notes"), capsys.readouterr().out):
        assert "at step 10 is half written" in said
    page.keyboard.press("h")
    assert page.input_value("#other") == "step 5"
    page.select_option("#step", "10")
    assert texts(page, "h2")[1].startswith("step 10 (half written)")

"""`cleanrft report --html`: what the page holds, and what a reader can do with it."""

import http.server
import json
import math
import threading
from collections import Counter

import pytest
from pages import EXAMPLE, as_sample, browser, episode, records_of, stored, texts, trained, view  # noqa: F401
from support import read_jsonl

from benchmarks import page_speed
from benchmarks.lib.record import write_jsonl
from cleanrft import report
from cleanrft.page import writer
from utils import redaction
from utils.errors import RunError

# ruff: noqa: F811


# ---- What the page holds ----


def test_only_an_earlier_page_is_overwritten(trained, tmp_path):
    assert records_of(trained) == records_of(trained)
    own = tmp_path / "own.html"
    own.write_text("<!doctype html><p>On cleanrft report")
    for path in (own, trained / "metrics.jsonl"):
        content = path.read_bytes()
        with pytest.raises(RunError, match="exists and is no report"):
            report.main([str(trained), "--html", str(path)])
        assert path.read_bytes() == content


def test_what_the_short_files_repeat_is_held_once(stored):
    twins = [episode(1, 0, split="train", sequences=[{"tokens": [5, 6]}])] * 2
    run = stored("run", [episode(0, 0), *twins])
    unkept = [episode(2, 4, reply, split="train") for reply in ("a", "b")]
    write_jsonl(run / "samples.jsonl", map(as_sample, [episode(0, 0), *twins, *unkept]))
    write_jsonl(run / "extremes.jsonl", map(as_sample, [*twins, unkept[0], episode(2, 5, split="train")]))
    records = records_of(run)
    assert not any("sequences" in record for record in records)
    files = Counter(record["file"] for record in records)
    assert files == {"eval/step_0.jsonl": 1, "train/step_1.jsonl": 2, "samples.jsonl": 2, "extremes.jsonl": 1}


def test_a_half_written_line_is_passed_over_and_a_damaged_one_named(stored):
    run = stored("run", [episode(0, 0)], metrics=[])
    with (run / "eval/step_0.jsonl").open("ab") as file:
        file.write('{"step": 0, "messages": "é'.encode()[:-1])
        file.flush()
        assert len(records_of(run)) == 1
        file.write(b"\n")
    with pytest.raises(RunError, match=r"step_0\.jsonl line 2 is damaged"):
        records_of(run)


@pytest.mark.parametrize(("limit", "value"), [("MAX_EPISODES", 100), ("MAX_MEGABYTES", 0.08), ("MAX_EPISODES", 1)])
def test_a_sample_keeps_whole_groups_and_the_same_problems(stored, monkeypatch, capsys, limit, value):
    monkeypatch.setattr(writer, limit, value)
    held_out = [episode(step, group) for step in (0, 5, 10) for group in range(40)] * 2
    training = [episode(step, 10 * step + group, split="train") for step in range(1, 11) for group in range(10)] * 4
    renumbered = [record | {"group": 39 - record["group"]} for record in held_out]
    records = records_of(stored("a", held_out + training), stored("b", renumbered))
    kept = {split: [record for record in records if record["split"] == split] for split in ("eval", "train")}
    assert set(Counter(str(record["row"]) for record in kept["eval"]).values()) == {2 * 3 * 2}
    assert set(Counter(record["group"] for record in kept["train"]).values()) == {4}
    said = capsys.readouterr().out
    assert f"{len(kept['eval'])} of the 480 held-out" in said and f"{len(kept['train'])} of the 400 training" in said
    if value == 1:
        assert len(records) == 12 + 4
    else:
        for own in kept.values():
            size = len(own) if limit == "MAX_EPISODES" else sum(len(json.dumps(record)) for record in own) / 1e6
            assert 0.8 * value < size <= value
        assert len({record["step"] for record in kept["train"]}) > 5


def test_a_long_curve_keeps_its_spikes_and_ends():
    curve = [{"step": step, "loss": {4321: 99, 7777: -99, 9999: None}.get(step, step % 7)} for step in range(20_001)]
    points = writer.points(curve, "loss")
    assert len(points) < writer.MAX_POINTS + 3
    assert {(0, 0), (4321, 99), (7777, -99), (9999, None), (20_000, 1)} < set(points)


def test_no_secret_reaches_the_page(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})
    monkeypatch.setenv("JUDGE_KEY", "from-the-environment")
    task_args = ["api_key=${oc.env:JUDGE_KEY}", "password=stored-in-the-clear"]
    records_of(stored("run", [episode(0, 0, question="Is it stored-in-the-clear?")], task_args=task_args))
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "hidden:JUDGE_KEY" in page and "from-the-environment" not in page and "stored-in-the-clear" not in page


# ---- In the browser ----


def test_a_reader_filters_and_searches(view, trained):
    page = view(trained)
    assert texts(page, "#count") == ["4 episodes, in 4 groups"] and texts(page, "#notes") == []
    for outcome, groups in {"right": [0], "wrong": [1, 2], "truncated": [2], "failed": [3]}.items():
        page.select_option("#outcome", outcome)
        assert texts(page, ".question") == [f"Question {group}?" for group in groups]
    assert texts(page, ".error .text") == ["KeyError: 'boom'"]
    page.select_option("#outcome", "any")
    page.fill("#search", "a (needle")
    assert texts(page, "#count") == ["1 of 4 episodes, in 1 group"] and texts(page, "mark") == ["a (Needle"]
    page.fill("#search", "exemplary")
    assert texts(page, ".question") == [] and texts(page, ".episode") == []

    page.select_option("#set", "train")
    page.fill("#search", "needle")
    assert texts(page, ".question") == ["Question 9?"]
    page.select_option("#step", "all")
    assert texts(page, ".question") == ["Question 7?", "Question 9?"]


def test_a_groups_episodes_stand_together_with_their_rewards(view, trained):
    page = view(trained)
    page.select_option("#set", "train")
    page.select_option("#step", "2")
    assert texts(page, ".scores") == ["✓✗0.625", "✗✗0"]
    assert texts(page, ".episode > summary") == ["✓ rightreward 1.25answer 1 · format 0.25", "✗ wrongreward 0"]
    page.select_option("#outcome", "rewards differ")
    assert texts(page, ".question") == ["Question 7?"] and texts(page, ".episode .text") == ["good", "a (needle)"]
    page.select_option("#outcome", "right")
    assert len(texts(page, ".episode")) == 2 and texts(page, ".episode .text") == ["good"]


def test_keys_and_curves_move_between_groups_and_steps(view, trained):
    page = view(trained)
    for key in "jjjjkh":
        page.keyboard.press(key)
    assert page.input_value("#step") == "0" and texts(page, ".prompt .text") == ["Question 2?"]
    page.keyboard.type("l/needle\nj")
    assert page.input_value("#search") == "needle" and texts(page, "#count") == ["1 of 4 episodes, in 1 group"]
    page.fill("#search", "")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    assert texts(page, "button:focus .question") == ["Question 1?"]

    assert texts(page, "figcaption b") == ["reward/mean"]
    page.locator("svg").click(position={"x": 1, "y": 20})
    assert page.input_value("#step") == "0" and texts(page, "figcaption div") == ["0at step 0"]
    page.click("#more summary")
    page.wait_for_selector("#other-curves b")
    assert texts(page, "#other-curves b") == ["eval/n", "time/step"]


def test_thoughts_calls_and_results_are_told_apart(view, stored):
    def said(role, content, **more):
        return {"role": role, "content": content, **more}

    turns = [
        "<think>A draft: <tool_call>d</tool_call></think>\nLet me see.\n<tool_call>a</think></tool_call>",
        "one",
        "Opened by the prompt.</think>[TOOL_CALLS]b",
        said("user", "<tool_response>\ntwo\n</tool_response>"),
        said("assistant", None, tool_calls=[{"type": "function", "function": {"name": "c"}}]),
        "three",
        "",
        said("user", "Go on."),
        "<think>Cut off",
    ]
    page = view(stored("run", [episode(0, 0, *turns)]))
    assert list(zip(texts(page, ".episode .role"), texts(page, ".episode .text"), strict=True)) == [
        ("thought", "<think>A draft: <tool_call>d</tool_call></think>"),
        ("reply", "Let me see."),
        ("call", "<tool_call>a</think></tool_call>"),
        ("result", "one"),
        ("thought", "Opened by the prompt.</think>"),
        ("call", "[TOOL_CALLS]b"),
        ("result", "two"),
        ("call", '{\n  "name": "c"\n}'),
        ("result", "three"),
        ("reply", ""),
        ("environment", "Go on."),
        ("thought", "<think>Cut off"),
    ]


@pytest.fixture
def listener():
    """A server of this test, and the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_markup_stays_text_and_nothing_is_requested(view, browser, stored, listener, tmp_path):
    url, asked = listener
    text = f'</script><!--<script><img src="{url}/a" onerror="window.ran=1"><script>window.ran=1</script>\u2028&amp;'
    more = {"set": text, "error": text, "rewards": {text: math.nan}, "tools": [{"name": text}], text: "\ud800"}
    more["row"] = {"answer": 10**20 + 1, "weight": math.inf}
    record = episode(0, 0, text, text, question=text, earlier_contexts=[[{"role": text, "content": text}]], **more)
    page = view(stored("<img src=x>", [record], [{"step": 0, text: 1}], model=text), "--metrics", text)
    page.fill("#search", "<img")
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    assert texts(page, "#reader .text").count(text) == 5 and texts(page, "#curves b") == [text]
    assert texts(page, "h1") == ["<img src=x>"] and text in texts(page, "#flags td")
    assert str(10**20 + 1) in page.inner_text(".prompt")
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 3]

    # Even markup that did get into the page could neither run nor load anything.
    with browser.new_page() as spoilt:
        spoilt.goto(page.url)
        with spoilt.expect_console_message(lambda message: "inline event handler" in message.text):
            spoilt.evaluate("(text) => document.body.insertAdjacentHTML('beforeend', text.split('<script>')[1])", text)
        assert spoilt.evaluate("window.ran") is None and asked == []
        spoilt.goto(f"{url}/reachable")
    assert asked[0] == "/reachable"


def test_a_large_page_says_that_it_is_a_sample_and_draws_a_part_at_a_time(view, tmp_path, monkeypatch):
    monkeypatch.setattr(page_speed, "GROUP_SIZE", 1)
    monkeypatch.setattr(writer, "MAX_EPISODES", 900)
    page_speed.write_run(tmp_path / "run", 2000)
    page = view(tmp_path / "run")
    assert "900 of the 1,000 held-out episodes" in page.inner_text("#notes")
    assert page.locator("#list button").count() == 200 and page.locator(".episode").count() == 2
    page.locator("#list button").last.click()
    page.keyboard.press("j")
    assert page.locator("#list button").nth(200).get_attribute("aria-current") == "true"


@pytest.mark.parametrize("width", [360, 1400])
def test_nothing_is_wider_than_the_window(view, stored, width):
    runs = [stored(name * 90, [episode(0, 0, "x" * 500, question="y" * 500)], model=name * 300) for name in "ab"]
    page = view(*runs)
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("[document.documentElement, $('reader')].every((box) => box.scrollWidth <= box.clientWidth)")


def test_runs_with_few_episodes_or_none(view, stored):
    old = stored("old")
    samples = [episode(step, group) for step in (0, 5) for group in (0, 1)] + [episode(5, 3, split="generator")]
    write_jsonl(old / "samples.jsonl", map(as_sample, samples))
    page = view(old)
    assert texts(page, "#reader .text") == ["Question 0?", "Reply of step 0.", "Reply of step 5."]
    assert "kept only a few" in page.inner_text("#notes")
    assert page.locator("#set option").all_text_contents() == ["held-out", "generator"]

    sft = stored("sft", metrics=[{"step": 1, "loss": 2.5}])
    page = view(sft)
    page.click("svg")
    assert texts(page, "figcaption b") == ["loss"] and "no episodes" in page.inner_text("body")


def test_sft_text_is_labelled_by_position_and_old_marks_with_a_warning(view, stored):
    parts = [{"text": "Say «oui» ", "trained": False}, {"text": "» Oui «", "trained": True}]
    samples = [{"text": "Say » «Oui»"}, {"text": "Say «Oui»"}, {"parts": parts}]
    run = stored("sft")
    write_jsonl(run / "samples.jsonl", [{"step": step, "split": "train"} | own for step, own in enumerate(samples)])
    page = view(run)
    assert texts(page, ".part") == ["maskedSay «oui» ", "trained» Oui «"] and texts(page, "#notes") == []
    page.keyboard.press("h")
    assert texts(page, ".part") == ["maskedSay ", "trainedOui"] and "labels may be wrong" in page.inner_text("#notes")
    page.keyboard.press("h")
    assert texts(page, ".part") == ["sequenceSay » «Oui»"]


def test_an_episode_says_why_it_failed_or_was_cut_off(view, stored):
    error = "TimeoutError: " + "the sandbox is slow\n" * 50
    endings = [
        {"reward": None, "error": error, "traceback": error[-500:]},
        {"reward": None},
        {"reward": math.nan},
        {"truncated": True, "limit": "--max-turns"},
        {"truncated": True},
    ]
    page = view(stored("run", [episode(0, 0, **ending) for ending in endings]))
    assert texts(page, ".episode > summary .reason") == [
        error[:80] + "…",
        "the reward was NaN or None",
        "the reward was NaN or None",
        "cut off by --max-turns",
        "cut off by a limit that the run did not record",
    ]
    assert texts(page, ".error .text")[0] == error and texts(page, ".traceback .text") == [error[-500:]]


def test_an_agents_problem_is_titled_by_its_first_prompt(view, stored):
    def agent(group, *opening, **more):
        first = [
            *opening,
            {"role": "user", "content": f"Fix bug {group}."},
            {"role": "assistant", "content": "I look."},
        ]
        return episode(0, group, "Done.", question="Sum it up.", earlier_contexts=[first], **more)

    with_example = agent(1, *EXAMPLE, sequences=[{"replies": [[5, 9]]}, {"replies": [[3, 4]]}])
    page = view(stored("run", [agent(0, {"role": "system", "content": "Be brief."}), with_example]))
    assert texts(page, ".question") == ["Fix bug 0.", "Fix bug 1."]
    page.get_by_text("Earlier context 1").click()
    assert texts(page, "#reader .text") == ["Fix bug 0.", "I look.", "Sum it up.", "Done."]


@pytest.fixture
def real_run(train, tmp_path):
    train("--total-steps 1 --keep-episodes")
    return tmp_path / "run"


def test_the_page_of_a_real_run_has_each_episode_once(real_run, view):
    page = view(real_run)
    held_out, training = (read_jsonl(real_run / name / "step_1.jsonl") for name in ("eval", "train"))
    assert page.inner_text("#count").startswith(f"{len(held_out)} episodes") and len(texts(page, "h2")) == 2
    assert texts(page, ".prompt .text") == [held_out[0]["messages"][held_out[0]["prompt_messages"] - 1]["content"]]
    page.select_option("#set", "train")
    assert page.inner_text("#count").startswith(f"{len(training)} episodes") and texts(page, "#notes") == []

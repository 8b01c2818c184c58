import json

import pytest
from support import read_jsonl

from cleanrft import report
from utils.errors import RunError


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Write a run folder of format 1, with these held-out scores."""
    monkeypatch.chdir(tmp_path)

    def write(name, scores, **flags):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(json.dumps({"output_dir": name, "seed": 0, "tau": 1} | flags))
        (tmp_path / name / "run.json").write_text('{"format_version": 1}')
        steps = [{"step": step, "eval/accuracy": score, "eval/n": 100} for step, score in enumerate(scores)]
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
        return name

    return write


def test_seeds_are_grouped_and_a_run_that_is_still_going_sets_the_step(stored, tmp_path, capsys):
    runs = [stored("a", [0.1, 0.4, 0.9]), stored("b", [0.1, 0.6], seed=1), stored("c", [0.1, 0.2], tau="$\x1b[2J{")]
    with (tmp_path / "b/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "eval/acc')
    report.main([*runs, "./a", stored("new", [])])
    note, _, first, second, *_ = capsys.readouterr().out.splitlines()
    assert note.startswith("new has logged no step")
    assert first.split()[:3] == ["tau=1", "0,1", "2,1"] and "50.0% ± 14.1% (accuracy, step 1)" in first
    assert first.endswith("seeds only") and second.startswith(r"tau=$\x1b[2J{")
    assert "13.3% to 28.9%" in second and second.endswith("problems only")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_get_a_message_and_overwrite_nothing(stored, tmp_path):
    run = stored("a", [0.1])
    (tmp_path / "empty").mkdir()
    (tmp_path / "report.png").write_bytes(b"a user's own")
    for words, message in [
        ([run, "empty"], "empty is no run folder, and holds none"),
        ([run, "typo"], "typo is no folder"),
        ([run, "--picture", "fig.jpg"], "must end in one of .png, .pdf, .svg"),
        ([run, "--picture", "fig.png", "--table", "table.xlsx"], "must end in one of .md, .csv, .tex"),
        ([run, "--picture", "fig.png", "--width", "0"], "--width is in inches"),
        ([run, "--picture", "fig.png", "--baseline", "b"], "b is neither a folder with these runs nor one of"),
        ([run], "report.png exists and is no report"),
        ([run, "--metrics", "rewrad"], "no run has logged rewrad"),
        ([run, "--episodes", "7"], "no graded episode of step 7"),
    ]:
        with pytest.raises(RunError, match=message):
            report.main(words)
    assert (tmp_path / "report.png").read_bytes() == b"a user's own"


@pytest.mark.slow
def test_real_runs_and_the_best_and_worst_of_all_of_a_steps_episodes(train, tmp_path, monkeypatch, capsys):
    import grpo_multistep as grpo

    rewards, real_metrics = [], grpo.episode_metrics

    def spy(args, groups, step):
        groups[-1][-1].reward = 7
        rewards.extend(episode.reward for group in groups for episode in group)
        return real_metrics(args, groups, step)

    monkeypatch.setattr(grpo, "episode_metrics", spy)
    monkeypatch.chdir(tmp_path)
    train("--total-steps 1", "a")
    lowest = min(rewards)
    train("--total-steps 1 --clip-high 0.3", "b")
    capsys.readouterr()
    report.main(["a", "b"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:3]] == ["clip_high=0.2", "clip_high=0.3"]
    report.main(["a", "--episodes", "1"])
    said = capsys.readouterr().out
    assert "best episode, with a reward of 7\n" in said and f"worst episode, with a reward of {lowest:g}\n" in said
    assert read_jsonl(tmp_path / "a/extremes.jsonl")[0]["messages"][0]["content"] in said


def test_a_secret_shows_nowhere_and_the_environment_changes_nothing(stored, monkeypatch, capsys):
    stored("a", [0.1], task_args=["api_key=${oc.env:GRADER_KEY}"])
    stored("b", [0.1], task_args=["api_key=sk-0123456789abcdef"], seed=1)  # as the first releases stored it
    stored("c", [0.2], task_args=[])
    monkeypatch.setattr(report, "plot", lambda *_: None)
    report.main(["."])
    without = capsys.readouterr().out
    monkeypatch.setenv("GRADER_KEY", "sk-0123456789abcdef")
    report.main(["."])
    assert capsys.readouterr().out == without and "0123456789" not in without
    assert without.splitlines()[1].split()[:2] == ["task_args=[api_key=<hidden>]", "0,1"]


@pytest.mark.parametrize(("start", "line_end"), [("", "\r"), ("\ufeff", "\r\n")])
def test_a_log_that_an_editor_has_saved_reads_the_same(stored, tmp_path, start, line_end):
    path = tmp_path / stored("a", [0.1, 0.4]) / "metrics.jsonl"
    clean = read_jsonl(path)
    path.write_bytes((start + path.read_text().replace("\n", line_end)).encode())
    assert list(report.read_records(path)) == clean


def test_half_a_surrogate_pair_is_no_damage(tmp_path):
    record = {"step": 0, "text": "\ud83d"}
    (tmp_path / "samples.jsonl").write_text(json.dumps(record) + "\n")
    assert list(report.read_records(tmp_path / "samples.jsonl")) == [record]

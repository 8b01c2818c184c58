"""The evaluation that the recipes share, the episodes that a run keeps, and its best checkpoint."""

import importlib
import itertools
import json
import shutil
import statistics

import pytest
import support
from scripted_engine import write_task
from support import read_jsonl, without_timings

import sft_fsdp as sft
from runtime.engine import sampler
from utils import logger, metrics, redaction
from utils.config import parse_args
from utils.episodes import Episode
from utils.errors import RunError
from utils.run import Run

KEYS = {"step", "split", "group", "row", "reward", "correct", "truncated", "tools", "messages", "prompt_messages"}


@pytest.mark.parametrize("samples", [1, 4, 6])
def test_pass_at_k_matches_a_count_by_enumeration(samples):
    groups = [[Episode(0, reward=0, correct=n < right) for n in range(samples)] for right in [0, *range(samples + 1)]]
    scores = metrics.set_metrics({"a": groups})
    ks = {1: [1], 4: [1, 2, 4], 6: [1, 2, 4, 6]}[samples]
    assert [name for name in scores if "pass@" in name] == [f"eval/a/pass@{k}" for k in ks]
    for k in ks:
        draws = [draw for group in groups for draw in itertools.combinations(group, k)]
        assert scores[f"eval/a/pass@{k}"] == pytest.approx(
            statistics.fmean(any(episode.correct for episode in draw) for draw in draws)
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo_multistep", "bots_selector", "mix_chord", "email_agent"])
def test_each_recipe_scores_named_sets_and_keeps_every_episode(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setattr(sampler, "MAX_ROWS", 6)  # so that a set takes several batches
    big, small = support.write_tasks(tmp_path / "big.jsonl", 5), support.write_tasks(tmp_path / "small.jsonl", 2)
    flags = f"--task {support.NOISY_TASK} --task-args count=20 --max-model-len 1024 --total-steps 1 --keep-episodes"
    flags += f" --eval-sets a={big} b={small} --eval-samples 3" + " --expert-ratio 0 --mu-peak 0 --mu-valley 0" * (
        name == "mix_chord"
    )
    recipe = importlib.import_module(name)
    recipe.main(parse_args(recipe.Args, support.small_run(tiny, tmp_path / "run", flags)))

    last, records = read_jsonl(tmp_path / "run/metrics.jsonl")[1], read_jsonl(tmp_path / "run/eval/step_1.jsonl")
    expected = [
        (one, n, read_jsonl(file)[n]) for one, file, size in (("a", big, 5), ("b", small, 2)) for n in range(size)
    ]
    assert [(record["set"], record["group"], record["row"]) for record in records] == [
        problem for problem in expected for _ in range(3)
    ]
    assert all(record["row"]["question"] == record["messages"][0]["content"] for record in records)
    averages = [statistics.fmean(record["correct"] for record in records if record["set"] == one) for one in "ab"]
    assert [last["eval/a/avg@3"], last["eval/b/avg@3"]] == pytest.approx(averages) and last["eval/n"] == 7
    assert last["eval/accuracy"] == pytest.approx(statistics.fmean(averages))
    assert last["eval/a/avg@3"] < last["eval/a/pass@2"]

    trained = read_jsonl(tmp_path / "run/train/step_1.jsonl")
    assert len(trained) == 12 and all(record.keys() >= KEYS and "set" not in record for record in trained)
    assert all(record["row"]["question"] == record["messages"][0]["content"] for record in trained)
    assert statistics.fmean(record["reward"] for record in trained) == last["reward/mean"]
    assert (tmp_path / "run/checkpoints/best").resolve().name == "step_1"


@pytest.mark.parametrize(
    ("flags", "temperature"),
    [("", 0), ("--eval-samples 2", 0.7), ("--eval-temperature 0.3", 0.3), ("--eval-samples 2 --eval-temperature 0", 0)],
)
def test_one_sample_is_greedy_unless_a_temperature_is_given(train, tmp_path, monkeypatch, flags, temperature):
    seen, draw = set(), sampler.draw
    monkeypatch.setattr(sampler, "draw", lambda *given: seen.update(given[1]) or draw(*given))
    train(f"--total-steps 0 --eval-size 1 --task-args count=20 {flags}")
    assert seen == {temperature} and not (tmp_path / "run/train").exists()


DOWN_WHEN_ASKED_WHY = """
from utils.episodes import Outage

class Environment(Environment):
    def reward(self):
        if self.question == "Why?":
            raise Outage("the judge is gone")
        return super().reward()
"""


def test_an_evaluation_whose_grader_is_down_has_no_score_and_is_not_best(train, tmp_path, capsys):
    source = support.NOISY_TASK.read_text() + DOWN_WHEN_ASKED_WHY
    (tmp_path / "held_out.jsonl").write_text('{"question": "Why?"}')
    flags = f"--task {write_task(tmp_path, source)} --eval-dataset {tmp_path}/held_out.jsonl --total-steps 1"
    with pytest.raises(RunError, match="the judge is gone"):
        train(flags, "at_the_start")
    assert not (tmp_path / "at_the_start/checkpoints").exists()
    train(f"{flags} --eval-interval 0")
    with pytest.raises(RunError, match="the judge is gone"):
        train(f"{flags} --resume --total-steps 2")
    assert [name for step in read_jsonl(tmp_path / "run/metrics.jsonl") for name in step if "eval/" in name] == []
    assert "the evaluation has no score" in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step_1", "step_2"]


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/step_*.jsonl")}


def checkpoints(folder):
    """The best one's name, and those of all."""
    return (folder / "checkpoints/best").resolve().name, sorted(path.name for path in folder.glob("checkpoints/step_*"))


@pytest.fixture
def scored(monkeypatch):
    """Give each step's evaluation this accuracy."""

    compete = Run.compete_for_best

    def set_scores(*scores):
        monkeypatch.setattr(Run, "compete_for_best", lambda run, score: compete(run, [scores[run.step]]))

    return set_scores


@pytest.mark.slow
def test_a_best_step_is_saved_kept_and_resumed_from_exactly(train, scored, tmp_path):
    scored(0.9, 0.2, 0.5, 0.5, 0.1)
    flags = "--total-steps 4 --eval-interval 1 --eval-size 2 --sync-interval 3 --keep-checkpoints 1 --keep-episodes"
    unbroken = train(flags, "unbroken")
    assert checkpoints(tmp_path / "unbroken") == ("step_2", ["step_2", "step_4"])

    shutil.copytree(tmp_path / "unbroken", tmp_path / "run", ignore=shutil.ignore_patterns("step_4", "final"))
    (tmp_path / "run/train/step_9.jsonl").write_text('{"step": 9, "spl')
    assert without_timings(train(flags + " --resume")) == without_timings(unbroken)
    assert files(tmp_path / "run") == files(tmp_path / "unbroken") and len(files(tmp_path / "run")) == 9
    assert checkpoints(tmp_path / "run") == checkpoints(tmp_path / "unbroken")

    train(flags + " --save-interval 0 --total-steps 2", "unsaved")
    assert not (tmp_path / "unsaved/checkpoints").exists()


@pytest.mark.slow
def test_a_best_that_is_gone_or_was_measured_otherwise_is_replaced(train, scored, tmp_path):
    scored(0, 0.9, 0.5, 0.4, 0.3)
    flags = "--eval-interval 1 --eval-size 1 --task-args count=20 --keep-checkpoints 1 --resume"
    train(flags + " --total-steps 1")
    train(flags + " --total-steps 2 --eval-samples 2")
    assert checkpoints(tmp_path / "run") == ("step_2", ["step_2"])
    train(flags + " --total-steps 3 --eval-samples 2")
    shutil.rmtree(tmp_path / "run/checkpoints/step_2")
    train(flags + " --total-steps 3 --eval-samples 2")
    assert not (tmp_path / "run/checkpoints/best").is_symlink()
    train(flags + " --total-steps 4 --eval-samples 2")
    assert checkpoints(tmp_path / "run") == ("step_4", ["step_4"])


def test_a_stored_sft_run_keeps_its_best(tiny, tmp_path, monkeypatch):
    losses = iter([9, 5, 6])
    monkeypatch.setattr(sft, "evaluate", lambda *_: {"eval/loss": next(losses)})
    data = support.write_tasks(tmp_path / "rows.jsonl", 10)
    flags = f"--model {tiny} --dataset {data} --output-dir {tmp_path} --keep-checkpoints 1 --resume --total-steps"
    sft.main(parse_args(sft.Args, [*flags.split(), "1"]))
    path = tmp_path / "checkpoints/step_1/state.json"
    stored = json.loads(path.read_text())
    stored["state"]["best_loss"] = -stored["state"].pop("best_score")[0]
    path.write_text(json.dumps(stored))
    sft.main(parse_args(sft.Args, [*flags.split(), "2"]))
    assert checkpoints(tmp_path) == ("step_1", ["step_1", "step_2"])


def test_an_episode_with_a_secret_keeps_neither_its_text_nor_its_tokens(train, tmp_path, monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})
    source = """
        def generate_rows(api_key):
            return [{"text": text, "set": {1}, "nan": float("nan")} for text in ("a", api_key, "b")]

        def held_out_rows(rows):
            return rows[:2]

        class Environment:
            def __init__(self, row):
                self.text = row["text"]

            def prompt(self):
                return [{"role": "user", "content": self.text}]

            def reward(self):
                return {"part": 1}
    """
    train(f"--task {write_task(tmp_path, source)} --task-args api_key=open-sesame --total-steps 0")
    text = (tmp_path / "run/eval/step_0.jsonl").read_text()
    assert "open-sesame" not in text and "NaN" not in text
    found = {("<hidden>" in line, "sequences" in json.loads(line)) for line in text.splitlines()}
    assert found == {(True, False), (False, True)} and json.loads(text.splitlines()[0])["rewards"] == {"part": 1}


def test_a_best_on_other_rows_is_replaced(train, scored, tmp_path):
    scored(0, 0.9, 0.5)
    flags = f"--eval-dataset {support.write_tasks(tmp_path / 'test.jsonl', 1)} --task-args count=20 --resume"
    train(flags + " --total-steps 1")
    support.write_tasks(tmp_path / "test.jsonl", 2)
    train(flags + " --total-steps 2")
    assert checkpoints(tmp_path / "run")[0] == "step_2"


GRADERS = """
    def configure(strict=False):
        Environment.strict = strict

    def generate_rows():
        return [{"n": n} for n in range(20)]

    class Environment:
        def __init__(self, row):
            self.n = row["n"]

        def prompt(self):
            return [{"role": "user", "content": str(self.n)}]

        def reward(self):
            return 0.25 if self.strict else 1
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "edit", "best"),
    [("--task-args strict=true", "1", "step_2"), ("", "0.5", "step_2"), ("--clip-high 0.3", "1", "step_1")],
)
def test_a_best_under_another_grader_is_replaced(train, tmp_path, flags, edit, best):
    train(f"--task {write_task(tmp_path, GRADERS)} --total-steps 1")
    task = write_task(tmp_path, GRADERS.replace("else 1", f"else {edit}"))
    train(f"--task {task} --total-steps 1 --resume {flags}")  # this start saves no checkpoint
    train(f"--task {task} --total-steps 2 --resume {flags}")
    assert checkpoints(tmp_path / "run")[0] == best


def test_a_task_that_cannot_tell_right_from_wrong_shows_its_reward_and_has_a_best(train, tmp_path, capsys):
    task = write_task(tmp_path, GRADERS + '        correct = float("nan")\n')
    last = train(f"--task {task} --task-args strict=true --total-steps 1")[-1]
    assert (last["eval/accuracy"], last["eval/undecided"], last["episodes/undecided"]) == (None, 2, 12)
    assert "eval/reward 0.25" in capsys.readouterr().out and checkpoints(tmp_path / "run")[0] == "step_1"


def test_top_p_narrows_the_evaluation_alone_and_reply_lengths_are_logged(train, tmp_path):
    last = train("--total-steps 1 --eval-samples 3 --eval-top-p 0.001 --keep-episodes")[-1]
    held_out, training = (read_jsonl(tmp_path / "run" / name / "step_1.jsonl") for name in ("eval", "train"))
    assert len({str(record["messages"]) for record in held_out}) == 5
    assert len({str(record["messages"]) for record in training}) > 9 and last["sampler/logprob_gap"] < 1e-4
    replies = [reply for record in held_out for sequence in record["sequences"] for reply in sequence["replies"]]
    assert last["eval/default/reply_tokens"] == sum(stop - start for start, stop in replies) / 15
    assert {record.get("limit") for record in training} > {None}


def test_a_start_records_its_flags_its_data_and_the_shared_code(train, tmp_path, monkeypatch):
    train("--total-steps 1")
    for package in ("utils", "runtime", "tasks"):
        shutil.copytree(support.ROOT / package, tmp_path / "copy" / package)
    for name in ("utils/metrics.py", "tasks/calculator.py"):
        (tmp_path / "copy" / name).write_text("# edited")
    monkeypatch.setattr(logger, "ROOT", tmp_path / "copy")
    train("--total-steps 2 --resume --clip-high 0.3")
    first, second = logger.read_description(tmp_path / "run")["starts"]
    edited = {name for name, digest in first["shared_code"].items() if second["shared_code"][name] != digest}
    assert edited == {"utils/", "tasks/calculator.py"} and first["data"] == second["data"]
    assert (first["flags"]["clip_high"], second["flags"]["clip_high"]) == (0.2, 0.3)

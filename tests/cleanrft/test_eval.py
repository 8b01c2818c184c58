"""`cleanrft eval`."""

import gc
import os
import re
import shlex
import statistics
import sys

import pytest
import support
import torch
import transformers
from scripted_engine import write_task
from support import read_jsonl

import grpo_multistep as grpo
import sft_fsdp as sft
from cleanrft import __main__ as command
from cleanrft import eval as evaluation
from cleanrft import report
from utils import lifetime
from utils.config import parse_args
from utils.errors import RunError


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """A finished run with LoRA, which was evaluated on two sets."""
    folder = tmp_path_factory.mktemp("evaluated")
    sets = [f"{name}={support.write_tasks(folder / f'{name}.jsonl', size)}" for name, size in (("a", 5), ("b", 2))]
    flags = f"--task {support.NOISY_TASK} --max-model-len 1024 --lora-rank 4 --total-steps 1 --seed 3 --eval-samples 4"
    grpo.main(parse_args(grpo.Args, [*support.small_run(tiny, folder, flags), "--eval-sets", *sets]))
    return folder


def of_the_export(run, folder):
    return f"--config {run}/config.yaml --model {run}/final --output-dir {folder}".split()


def evaluate(words):
    evaluation.evaluate(parse_args(evaluation.Args, words))


def outcome(folder, step):
    logged = {name: value for name, value in read_jsonl(folder / "metrics.jsonl")[step].items() if "eval/" in name}
    return logged, [record["messages"] for record in read_jsonl(folder / f"eval/step_{step}.jsonl")]


@pytest.mark.slow
def test_an_export_gets_the_score_that_its_run_logged_from_one_model(run, tmp_path, monkeypatch, capsys):
    def models():
        gc.collect()
        return {id(one) for one in gc.get_objects() if type(one) is transformers.LlamaForCausalLM}

    loaded, play_sets = [], evaluation.play_sets
    monkeypatch.setattr(evaluation, "play_sets", lambda *given: (loaded.append(models()), play_sets(*given)))
    monkeypatch.setattr(torch.optim.Optimizer, "__init__", None)
    earlier = models()
    evaluate(of_the_export(run, tmp_path))
    assert outcome(tmp_path, 0) == outcome(run, 1) != outcome(run, 0) and len(loaded[0] - earlier) == 1
    said, logged = capsys.readouterr(), outcome(run, 1)[0]
    assert re.search(
        rf"\na +5 +{logged['eval/a/avg@4']:.1%} +[\d.]+% to [\d.]+% +{logged['eval/a/pass@2']:.1%}", said.out
    )
    assert "7/7" in said.err and "learning_rate" not in (tmp_path / "config.yaml").read_text()


def test_two_ranks_give_the_same_score(run, tmp_path):
    words = ["-m", "cleanrft", "eval", *of_the_export(run, tmp_path)]
    support.Launch(words, tmp_path / "log", "cpu_2_ranks").succeeds()
    assert outcome(tmp_path, 0) == outcome(run, 1)


@pytest.mark.vllm
def test_vllm_samples_an_adapters_merged_weights(run, tmp_path):
    greedy = ["--eval-samples", "1"]
    evaluate([*of_the_export(run, tmp_path / "plain"), *greedy])
    words = ["-m", "cleanrft", "eval", *of_the_export(run, tmp_path / "vllm"), *greedy, "--rollout", "colocate"]
    support.Launch(words, tmp_path / "log").succeeds()
    assert outcome(tmp_path / "vllm", 0) == outcome(tmp_path / "plain", 0)


def test_no_training_set_is_needed_and_mistakes_get_a_message(tiny, tmp_path):
    source = support.NOISY_TASK.read_text().replace("def generate_rows", "def unused")
    words = f"--model {tiny} --task {write_task(tmp_path, source)} --rollout transformers --max-response-tokens 4"
    words = [*words.split(), "--max-turns", "1", "--output-dir", str(tmp_path / "run")]
    given = [*words, "--eval-dataset", str(support.write_tasks(tmp_path / "rows.jsonl", 3))]
    evaluate(given)
    assert len(read_jsonl(tmp_path / "run/eval/step_0.jsonl")) == 3
    for wrong, message in [
        (given, "already holds a run"),
        ([*given, "--learning-rate", "1", "--resume"], "takes no --learning-rate, --resume"),
        (words, "give --eval-dataset or --eval-sets"),
    ]:
        with pytest.raises(RunError, match=message):
            evaluate(wrong)


@pytest.mark.slow
def test_the_pages_commands_run_on_a_tiny_model(tiny, tmp_path, monkeypatch, capsys):
    page = (support.ROOT / "docs/evaluation.md").read_text().partition("## Rejection sampling")[2]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "as it was")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(lifetime, "run_program", lambda main: main())
    for line in re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines():
        _, tool, *words = shlex.split(line)
        model = [] if "--model" in words else ["--model", tiny]
        if tool == "run":
            sft.main(parse_args(sft.Args, [*words[1:], *model]))
            continue
        if tool == "eval":  # a random model gets no sum right
            words += [*model, "--task", str(support.NOISY_TASK), "--eval-size", "8"]
        monkeypatch.setattr(sys, "argv", ["cleanrft", tool, *words])
        command.main()
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ("as it was" if tool == "eval" else "")

    said, samples = capsys.readouterr().out, read_jsonl(tmp_path / "runs/samples/eval/step_0.jsonl")
    wrong = sum(not record["correct"] for record in samples)
    assert f"skipped {wrong}: the episode is not right" in said and "8 shared of 8 and 8" in said
    args = evaluation.Args(task=str(support.NOISY_TASK), model=tiny, eval_size=0)
    _, whole_sets = grpo.load_tasks(args, evaluation.load_chat(args))
    assert not {record["row"]["question"] for record in samples} & {
        task.row["question"] for task in whole_sets["default"]
    }


def test_the_report_pairs_by_row_and_says_what_is_not_shared(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = (run / "a.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "a.jsonl").write_text("".join(rows[:0:-1]))
    evaluate([*of_the_export(run, "other"), "--eval-sets", "a=a.jsonl"])
    report.main([str(run), "other"])

    def share(path):
        records = [one for one in read_jsonl(path) if one["set"] == "a" and "0 + 1" not in one["row"]["question"]]
        return statistics.fmean(record["correct"] for record in records)

    difference = share(tmp_path / "other/eval/step_0.jsonl") - share(run / "eval/step_1.jsonl")
    said = capsys.readouterr().out
    assert difference and re.search(rf" a +4 shared of 5 and 4 .* {re.escape(f'{100 * difference:+.1f}')} points", said)
    assert re.search(r" b +0 shared of 2 and 0 +- ", said)


def test_rows_that_the_models_run_trained_on_are_not_scored_as_held_out(train, tmp_path, capsys):
    train("--total-steps 1 --eval-size 5")
    words = f"--config {tmp_path}/run/config.yaml --model {tmp_path}/run/final --eval-size 20 --output-dir"
    evaluate(f"{words} {tmp_path}/again".split())
    assert outcome(tmp_path / "again", 0)[1][:5] == outcome(tmp_path / "run", 1)[1]
    assert "evaluating on 20 of 20" in capsys.readouterr().out
    evaluate(f"{words} {tmp_path}/wider --eval-share 0.2 --eval-size 0".split())
    assert outcome(tmp_path / "wider", 0) == outcome(tmp_path / "again", 0)
    assert "trained on 20 of the 40 held-out rows" in capsys.readouterr().out
    with pytest.raises(RunError, match="again already holds a run: choose"):
        evaluate(f"{words} {tmp_path}/again".split())


def test_a_configs_folder_is_not_taken(run, monkeypatch):
    monkeypatch.setattr(lifetime, "run_program", lambda program: program())
    monkeypatch.setattr(evaluation, "evaluate", lambda args: folders.append(args.output_dir))
    folders = []
    evaluation.main(["--config", f"{run}/config.yaml"])
    evaluation.main(["--config", f"{run}/config.yaml", "--output-dir", "mine"])
    assert folders == ["runs/eval", "mine"]


def test_there_is_no_score_where_every_episode_fails(tiny, tmp_path):
    source = support.NOISY_TASK.read_text() + "\n    def metrics(self):\n        return {'kind': 'text'}\n"
    flags = f"--model {tiny} --task {write_task(tmp_path, source)} --rollout transformers --max-response-tokens 2"
    with pytest.raises(RunError, match=r"every episode failed: .*not \{'kind': 'text'\}"):
        evaluate(f"{flags} --eval-size 2 --output-dir {tmp_path}/run".split())

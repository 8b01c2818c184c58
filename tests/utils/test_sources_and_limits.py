"""Files and folders that could be read in two ways, and input past a limit."""

import gzip
import json
import os

import datasets
import huggingface_hub
import numpy as np
import pytest
from datasets.packaged_modules.json.json import Json
from fault_inputs import FAULTS, ROWS, write_rows

import bots_selector as bots
import grpo_multistep as grpo
import sft_fsdp as sft
from utils.config import as_yaml, parse_args, settings
from utils.errors import RunError
from utils.seeds import derive_seed
from utils.sources import Source

pytest_plugins = ["fault_inputs"]


def test_ambiguous_files_name_the_flag_that_settles_them(inspect_rows, chat, tmp_path):
    with pytest.raises(RunError, match=r"line 2: .*--tsv-quotes"):
        inspect_rows("swallow.tsv")
    assert len(inspect_rows("swallow.tsv", "--tsv-quotes text")[1]) == 3
    with pytest.raises(RunError, match=r"1\.500 may .*--decimal-mark"):
        inspect_rows("thousands.csv", recipe=grpo)
    table = str(ROWS / "thousands.csv")
    (task,), _ = grpo.load_tasks(grpo.Args(dataset=table, eval_dataset=table, decimal_mark="comma"), chat)
    assert task.environment().problem.answer == 1500
    args = parse_args(grpo.Args, ["--config", str(ROWS / "preset_ver.yaml")])
    assert (args.dataset_revision, args.run_name) == ("1.10", "12:30")
    (tmp_path / "a.xlsx").write_bytes(b"PK\3\4")
    with pytest.raises(RunError, match="save it as CSV"):
        inspect_rows(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("folder", "left_out"),
    [
        ("split_words", "testing.jsonl"),
        ("split_nested", "train_test_split/test.jsonl"),
        ("split_extra", "more_rows.jsonl"),
        ("split_tv", "validation.jsonl"),
        ("subsets", "socratic/train.jsonl"),
    ],
)
def test_only_a_folders_training_files_are_read(inspect_rows, folder, left_out):
    output, _ = inspect_rows(FAULTS / "folders" / folder, "--dataset-subset main")
    assert "1 usable rows" in output and f"left out: {left_out}" in output and "TEST" not in output


def test_the_evaluation_set_can_be_of_another_subset(chat):
    source = str(FAULTS / "folders/subsets")
    args = sft.Args(
        dataset=source, dataset_subset="main", eval_dataset=source, eval_subset="socratic", eval_split="train"
    )
    examples, _, (row,), _ = sft.load_data(args, chat)
    assert row.tokens != examples[0]["tokens"]


@pytest.mark.slow
def test_input_past_a_limit_is_refused(inspect_rows, tmp_path):
    with pytest.raises(RunError, match="nested over 100 deep"):
        inspect_rows("deep.jsonl")
    member = gzip.compress(b"x" * 2**24)
    for name, count, message in (
        ("a.csv.gz", 1, "a line is over 8,000,000 characters"),
        ("a.jsonl.gz", 64, "unpacks to over 200 times"),
    ):
        (tmp_path / name).write_bytes(member * count)
        with pytest.raises(RunError, match=message):
            inspect_rows(tmp_path / name)
    rows = write_rows(tmp_path, {"question": "word " * 1_500_000, "answer": 1}, {"question": "a", "answer": 1})
    assert "skipped 1: a text is over 2,000,000 characters" in inspect_rows(rows, recipe=grpo)[0]


def test_any_flag_reads_back_from_the_stored_config(tmp_path):
    args = bots.Args(eval_sets=("a=${x}", "b=\\${x}"), run_name="\\\\${x} \\${y}", dataset_revision="1.10")
    (tmp_path / "config.yaml").write_text(as_yaml(settings(args)))
    again = parse_args(bots.Args, ["--config", str(tmp_path / "config.yaml")])
    assert (again.eval_sets, again.run_name, again.dataset_revision) == (args.eval_sets, args.run_name, "1.10")


@pytest.fixture
def cache_commit(tmp_path, monkeypatch):
    """Leave a commit of me/sums in the caches, as a download does. The Hub is out of reach."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def cache(number, answer):
        rows = [{"question": f"Say {answer}, {n} times", "answer": answer} for n in range(12)]
        source = tmp_path / f"{number}.jsonl"
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        commit = str(number) * 40
        files = {"train": [str(source)]}
        builder = Json(dataset_name="sums", data_files=files)
        builder.download_and_prepare()
        folder = tmp_path / "datasets/me___sums/default/0.0.0" / commit
        os.renames(builder.cache_dir, folder)
        os.utime(folder, (number, number))
        refs = tmp_path / "hub/datasets--me--sums/refs"
        refs.mkdir(parents=True, exist_ok=True)
        (refs / f"v{number}").write_text(commit)

    return cache


def test_with_the_hub_out_of_reach_a_revision_is_that_one_or_an_error(cache_commit):
    cache_commit(1, "old")
    cache_commit(2, "new")
    for revision in ("v2", "2" * 40):
        assert {row["answer"] for _, row in Source("me/sums", revision=revision).rows()} == {"new"}
    for revision in ("v1", "1" * 40, "v3"):
        with pytest.raises(RunError, match=f"is not of revision {revision}"):
            list(Source("me/sums", revision=revision).rows())


def test_the_content_of_a_hub_set_decides_a_resume_and_old_checkpoints_still_do(cache_commit, tiny, tmp_path):
    def tune(steps):
        flags = f"--model {tiny} --dataset me/sums --eval-share 0 --output-dir {tmp_path}/run --resume"
        sft.main(parse_args(sft.Args, f"{flags} --total-steps {steps}".split()))

    cache_commit(1, "old")
    tune(1)
    path = tmp_path / "run/checkpoints/step_1/state.json"
    stored = json.loads(path.read_text())
    as_released = derive_seed(Source("me/sums").load_dataset()._fingerprint, np.arange(12).tobytes())
    stored["settings"]["fingerprint"] = as_released
    path.write_text(json.dumps(stored | {"format_version": 2}))
    tune(2)
    cache_commit(2, "old")  # as after a commit to the README
    tune(3)
    cache_commit(3, "new")
    with pytest.raises(RunError, match="the training data differs"):
        tune(4)

"""A data set is tokenised once, whoever asks for it, and each of them is shown its report."""

import json
import multiprocessing
import time

import datasets
import pytest

from runtime.chat import token_cache
from utils.errors import RunError
from utils.sources import Source

ROWS = [
    {"prompt": "Hi", "completion": "007"},
    {"messages": [{"role": "critic", "content": "x"}]},
    {"prompt": "q", "completion": "x " * 99},
    {"prompt": "q " * 99, "completion": "x"},
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return tmp_path / "rows.jsonl"


def load(chat, path):
    examples, _ = token_cache.load_examples(chat, Source(str(path)), 50, None, None)
    return examples[:]


def test_the_cache_reports_again_and_follows_the_files_content(chat, path, capfd, monkeypatch):
    first = load(chat, path)
    report, errors = capfd.readouterr()
    assert report.splitlines() == [
        f"{path}: 2 usable rows",
        "  skipped 1: unknown role 'critic' (rows.jsonl line 2)",
        "  skipped 1: no reply begins within --max-model-len 50 (rows.jsonl line 4)",
        "  cut 1 at --max-model-len 50",
    ]
    assert errors == ""
    assert len(first["tokens"][1]) == 50 and first["tokens"][1][-1] != 2  # a cut reply gets no stop token
    with monkeypatch.context() as patch:
        patch.setattr(chat, "render", None)
        assert load(chat, path) == first
    assert capfd.readouterr() == (report, "")
    path.write_text(path.read_text().replace("007", "008"))
    assert load(chat, path) != first


@pytest.mark.filterwarnings("ignore:.*fork")
def test_of_two_ranks_one_tokenises_and_both_get_the_examples(chat, path, monkeypatch):
    processes = multiprocessing.get_context("fork")
    start, results = processes.Barrier(2), processes.Queue()
    real, tokenised_rows = token_cache.row_examples, []

    def slowly(*arguments):
        tokenised_rows.append(arguments)
        time.sleep(0.3)  # so that the other rank arrives meanwhile
        return real(*arguments)

    def rank():
        start.wait()
        examples = load(chat, path)
        results.put((len(tokenised_rows), examples))

    monkeypatch.setattr(token_cache, "row_examples", slowly)
    for _ in range(2):
        processes.Process(target=rank, daemon=True).start()
    counts, examples = zip(*(results.get(timeout=60) for _ in range(2)), strict=True)
    assert sorted(counts) == [0, len(ROWS)] and examples[0] == examples[1] == load(chat, path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(ROWS[0]) + "\n{broken\n", r"rows\.jsonl line 2"),
        (json.dumps(ROWS[1]), r"has no usable rows\n  skipped 1: unknown role"),
    ],
)
def test_a_bad_file_is_one_message_each_time_and_nothing_of_it_is_kept(chat, path, cache, capfd, text, message):
    path.write_text(text)
    for _ in range(2):
        with pytest.raises(RunError, match=message):
            load(chat, path)
    assert capfd.readouterr() == ("", "")
    assert [file for file in cache.rglob("*") if file.is_file() and file.suffix != ".lock"] == []


def test_a_cache_that_cannot_be_written_names_the_way_out(chat, path, cache):
    cache.write_text("a file, where the folder should be")
    with pytest.raises(RunError, match=r"cannot be written \(HF_DATASETS_CACHE moves it\)"):
        load(chat, path)

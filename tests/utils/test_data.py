import csv
import gzip
import io
import json
from unittest import mock

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from utils import files, formats, migration
from utils.data import DataRow, text_cell, usable_rows
from utils.errors import RunError
from utils.flags import DataFlags
from utils.sources import Source

ROWS = [{"question": 'Zoë said "5; 6, €7"\nthen?', "answer": "007"}, {"question": "Two", "answer": "2.5"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows, delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def read(path, **options):
    rows = Source(str(path), **options).rows(["question", "answer"])
    return list(usable_rows(rows, lambda row: {name: text_cell(row, name) for name in ROWS[0]}, str(path)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.json", "\r\n" + JSONL.replace("}\n", "}\r\n\r\n")),
        ("a.JSON", json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("a.jsonl.gz", JSONL.replace("answer", "Answer").replace('"2.5"', "2.5")),
        ("a.csv", table(ROWS)),
        ("a.csv", "Tasks, spring term\r\n\r\n" + table(ROWS, ";", ("Question ", "ANSWER")) + ";\r\n"),
        ("a.csv", table([row | {"a": 1, "b": 2} for row in ROWS], ",", ("question", "answer", "note", "note"))),
        ("a.tsv.gz", table(ROWS, "\t")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    content = text.encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"question": "cut\n' + JSONL, "line 4: broken JSON"),
        ("a.jsonl", JSONL + "{'question': 1}", "line 3: broken JSON"),
        ("a.json", json.dumps(ROWS, indent=1)[:-1], "ends before its closing"),
        ("a.jsonl", "[" * 100_000, "line 1: a row is nested over 100 deep"),
        ("a.jsonl", "", "no usable rows"),
        ("a.jsonl", '{"problem": "x"}\n7', r"skipped 1: no 'question' column, only problem \(a.jsonl line 1\)"),
        ("a.jsonl", JSONL.encode() + JSONL.encode("cp1252"), "line 3: not UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.csv", table(ROWS) + "one, two,3\n", "line 5: more cells than columns"),
        ("a.csv", table(ROWS) + '"open,3\nnext,4\n', "line 5: broken CSV"),
        ("a.csv", "x,y\n1,2\n", "no header"),
        ("a.csv", "question,answer,Answer\n1,2,3\n", "line 1: the column 'answer' is named twice"),
        ("a.csv", b"PK\3\4", "workbook"),
        ("a.parquet", JSONL, "broken Parquet"),
    ],
)
def test_broken_files_are_refused_with_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(RunError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(("plain_rows", "rows"), [(0, 2), (0, 500), (2000, 20)], ids=["short", "long", "late"])
@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("gbk", "小明有{}个苹果。他吃了两个。还剩多少个"),
        ("big5", "小明有{}個蘋果。他吃了兩個。還剩多少個"),
        ("cp932", "太郎はりんごを{}個持っています。残りはいくつですか"),
        ("cp949", "철수는 사과 {}개를 가지고 있습니다. 몇 개가 남았습니까?"),
        ("cp1251", "Мария купила {} яблок. Сколько осталось?"),
        ("cp1253", "Η Μαρία έχει {} μήλα. Πόσα έμειναν;"),
        ("cp1250", "Jaś ma {} jabłek i zjadł część. Ile mu zostało?"),
        ("cp1250", "Kolik je {} krát pět? Spočítej součet."),
        # By chardet's first guess, each of these would be in another code page.
        ("cp1252", "£{0} + £{0}"),
        ("cp1252", "Quanto è {} + 8?"),
        ("cp1252", "Ajoute {} à 19."),
        ("cp1252", "De {0} à {0}"),
        ("cp1252", "Què és {} i 9?"),
        ("cp1252", "{0} µg + {0} µg"),
        ("cp1252", "{} ÷ 4"),
    ],
)
def test_a_file_in_a_code_page_of_windows_gives_its_text(tmp_path, capsys, encoding, question, plain_rows, rows):
    questions = ["What is one and one?"] * plain_rows + [question.format(number) for number in range(rows)]
    written = [{"question": text, "answer": "2"} for text in questions]
    (tmp_path / "a.csv").write_bytes(table(written).encode(encoding))
    assert read(tmp_path / "a.csv") == written and "is not UTF-8, so it is read as" in capsys.readouterr().out


def test_a_mix_of_utf8_and_any_code_page_is_refused(tmp_path):
    line = '{"question": "Мария купила пять яблок. Сколько осталось?", "answer": "2"}\n'
    (tmp_path / "a.jsonl").write_bytes(line.encode() + line.encode("cp1251") * 50)
    with pytest.raises(RunError, match="line 2: not UTF-8"):
        read(tmp_path / "a.jsonl")


def test_a_file_whose_head_is_ascii_is_read_as_utf8(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "HEAD_BYTES", 100)
    text = json.dumps(ROWS[1]) + "\n" * 100 + JSONL
    (tmp_path / "a.jsonl").write_bytes(text.encode())
    assert read(tmp_path / "a.jsonl") == [ROWS[1], *ROWS]
    (tmp_path / "a.jsonl").write_bytes(text.encode("cp1252"))
    with pytest.raises(RunError, match="line 101: not UTF-8"):
        read(tmp_path / "a.jsonl")


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=8).map(lambda text: f"a{text}z")


@given(st.lists(st.fixed_dictionaries({"question": cells, "answer": cells}), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_a_round_trip_across_read_chunks(tmp_path_factory, rows, delimiter):
    folder = tmp_path_factory.getbasetemp()
    rows = [{name: row[name] for name in ROWS[0]} for row in rows]
    texts = {"t.csv": table(rows, delimiter), "t.json": json.dumps(rows, indent=1)}
    texts["t.jsonl"] = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
        with mock.patch.object(formats, "MAX_ROW_CHARS", 300):
            assert read(folder / name) == rows


@pytest.mark.parametrize("length", [1100, 50_000])
def test_a_row_over_the_limit_is_refused(tmp_path, monkeypatch, length):
    monkeypatch.setattr(formats, "MAX_ROW_CHARS", 1000)
    (tmp_path / "a.jsonl").write_text(JSONL + json.dumps({"question": "x" * length}), encoding="utf-8")
    with pytest.raises(RunError, match="line 3: a row is over 1,000 characters"):
        read(tmp_path / "a.jsonl")


def test_folders_keep_their_splits_apart(tmp_path):
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:1]))
    splits.save_to_disk(tmp_path / "saved")
    for name, rows in splits.items():
        rows.to_parquet(tmp_path / "files" / "data" / f"{name}-00000.parquet")
    for folder in ("saved", "files"):
        assert (read(tmp_path / folder), read(tmp_path / folder, split="test")) == (ROWS, ROWS[:1])
        with pytest.raises(RunError, match="'dev'"):
            read(tmp_path / folder, split="dev")


def test_hub_ids_go_to_datasets(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", mock.create_autospec(datasets.load_dataset, return_value=ROWS))
    monkeypatch.setattr(Source, "_require_revision", lambda *_: None)  # it has a test with a mock of the Hub
    assert read("someone/tasks", split="test", subset="main", revision="abc") == ROWS
    datasets.load_dataset.assert_called_once_with("someone/tasks", "main", split="test", revision="abc")


def test_a_row_finds_a_column_in_any_case_however_it_is_asked():
    row = DataRow({"hint": "Count."})
    assert "Hint" in row and "Tip" not in row and not row.read
    assert row.pop("Hint") == "Count." and row.pop("Hint", None) is None


def test_two_columns_that_differ_only_in_case_are_refused_if_either_may_be_read(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"Answer": 1, "answer": 1}\n{"answer": 1, "Answer": "One and none."}\n')
    source = Source(str(tmp_path / "rows.jsonl"))
    assert len(list(source.rows(["question"]))) == 2
    for columns in (["answer"], []):
        with pytest.raises(RunError, match="line 2: the column 'answer' is named twice"):
            list(source.rows(columns))
    earlier_run = DataFlags(split_rule=migration.completed_flags({})["split_rule"])
    assert [row["answer"] for _, row in earlier_run.training_source(source.name).rows()] == [1, "One and none."]

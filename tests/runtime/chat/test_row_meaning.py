"""What a row's columns and keys mean for what is trained."""

import math

import datasets
import pytest
from fault_inputs import ROWS, write_rows
from support import read_jsonl

import bots_selector as bots
import sft_fsdp as sft
from runtime.chat.template import Chat
from tasks import maths, tool_calls
from utils.chat import alternating
from utils.data import DataRow
from utils.episodes import Episode
from utils.errors import RunError
from utils.sources import Source

pytest_plugins = ["fault_inputs"]


@pytest.mark.parametrize(
    ("file", "trained", "shown"),
    [
        ("do_not_train_flags.jsonl", ["It is 42."] * 3, ""),
        ("kto_labels.jsonl", ["42."], "skipped 1: its 'label' marks the reply as bad"),
        ("alpaca_history.jsonl", ["Venus."], "Mercury."),
        ("context.jsonl", ["1850", "1850", "6"], "unused columns: context"),
        ("indent.jsonl", ["    y = x\n    return y"], ""),
        ("message_lists.csv", ["7", "8"], "user\nWhat is 3 + 4?<"),
        ("developer_role.jsonl", ["Larch."], "system\nBe brief."),
        ("value_parts.jsonl", ["Larch."], ""),
        ("prose.txt", ["Larches drop their needles in autumn.", "Rowans keep their berries."], ""),
        ("reasoning_field.jsonl", ["<think>\nSeven times thirteen is 91.\n</think>\n\nNo."] * 3, ""),
    ],
)
def test_what_is_trained(inspect_rows, file, trained, shown):
    output, spans = inspect_rows(file)
    assert spans == [text + "<|im_end|>" for text in trained] and shown in output


def test_a_clean_file_gets_no_remark_and_an_unknown_key_is_named_once(inspect_rows, tmp_path):
    assert "usable rows\nEvaluating" in inspect_rows("two_turns.jsonl")[0]
    reply = {"role": "assistant", "content": "b", "rating": 3}
    output, _ = inspect_rows(write_rows(tmp_path, *[{"messages": [{"role": "user", "content": "a"}, reply]}] * 9))
    assert output.count("unused message key") == 1 and "in 9: unused message key 'rating'" in output


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (read_jsonl(ROWS / "image_column.jsonl")[0], "it has 'images'"),
        ({"prompt": "a", "completion": "b", "weight": 0.5}, "'weight' other than 0 or 1"),
        ({"prompt": "a", "completion": "b", "train": "False"}, "marked as not to be trained"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "a preference pair"),
    ],
)
def test_rows_that_mean_something_else_are_skipped(inspect_rows, tmp_path, row, reason):
    with pytest.raises(RunError, match=f"skipped 1: .*{reason}"):
        inspect_rows(write_rows(tmp_path, row))


def test_tools_calls_and_results_keep_their_own_fields(inspect_rows, tmp_path):
    assert '"description": "Next high tide."' in inspect_rows("legacy_functions.jsonl")[0]
    assert '"arguments": {"port": "Oban"}' in inspect_rows("double_encoded_arguments.jsonl")[1][0]
    assert '{"time": "12:25", "text": "low"}' in inspect_rows("tool_result_list.jsonl")[0]
    assert "null" not in inspect_rows("tool_structs.parquet")[0]
    output, _ = inspect_rows("tool_calls.parquet")
    assert "null" not in output and "Arrow merges types" in output
    datasets.load_dataset("json", data_files=str(ROWS / "tool_calls.jsonl"))["train"].to_parquet(tmp_path / "a.parquet")
    assert inspect_rows(tmp_path / "a.parquet")[1] == inspect_rows("tool_calls.jsonl")[1]
    _, (_, row) = Source(str(ROWS / "chord_answers.parquet")).rows()
    env = tool_calls.Environment(DataRow(row))
    env.step('<tool_call>{"name": "timer", "arguments": {"minutes": 5}}</tool_call>')
    assert env.reward() == 1


def test_reasoning_and_calls_may_be_typed_parts(inspect_rows, under_template, tmp_path):
    call = '{"name": "tide", "arguments": {"day": 3}}'
    parts = {"reasoning": "Ask the almanac.", "text": "One moment.", "tool_call": call}
    reply = {"role": "assistant", "content": [{"type": kind, "value": value} for kind, value in parts.items()]}
    rows = write_rows(tmp_path, {"messages": [{"role": "user", "content": "When?"}, reply]})
    _, spans = inspect_rows(rows, model=under_template("qwen3"))
    assert spans == [f"<think>\nAsk the almanac.\n</think>\n\nOne moment.\n<tool_call>\n{call}\n</tool_call><|im_end|>"]


def test_a_cell_that_pandas_wrote_as_nan_is_empty(inspect_rows, tmp_path):
    row = {"instruction": "Add.", "input": math.nan, "history": math.nan, "tools": math.nan, "output": "2"}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "rows.parquet")
    for source in (write_rows(tmp_path, row), tmp_path / "rows.parquet"):
        assert "user\nAdd.<|im_end|>" in inspect_rows(source)[0]


def test_the_counters_in_a_runs_samples_are_no_tool(inspect_rows, tmp_path):
    episode = Episode(group=0, messages=alternating(["Add.", "2"]), info={"tools": {"calls": 0, "errors": 0}})
    output, spans = inspect_rows(write_rows(tmp_path, episode.transcript("train")))
    assert spans == ["2<|im_end|>"] and "<tools>" not in output and "in 1: an entry of 'tools' names no tool" in output


def test_bots_names_an_unused_column_and_reads_a_list_as_an_answer(inspect_rows):
    assert "unused columns: options" in inspect_rows("options_column.jsonl", "--tasks-per-step 1", recipe=bots)[0]
    assert "2 usable rows" in inspect_rows("list_answer.jsonl", "--tasks-per-step 1", recipe=bots)[0]
    assert maths.Environment(read_jsonl(ROWS / "list_answer.jsonl")[0]).problem.answer == "7"


def test_special_tokens_in_the_data_are_counted_or_kept(inspect_rows, under_template):
    model = under_template(None, "<|plan|>")
    assert "in 1: special tokens are spelt out" in inspect_rows("added_token.jsonl", model=model)[0]
    chat, args = Chat(model), sft.Args(dataset=str(ROWS / "preformatted_text.jsonl"), eval_share=0)
    chat.keeps_special_tokens = True
    assert sft.load_data(args, chat)[0][0]["tokens"].count(2) == 2
    assert "spelt out" in inspect_rows("preformatted_text.jsonl", model=model)[0]
    assert "spelt out" not in inspect_rows("preformatted_text.jsonl", "--keep-special-tokens", model=model)[0]


def test_inspect_tells_trained_text_by_its_position_whatever_marks_it_holds(inspect_rows, tmp_path):
    asked, reply = "Dit-on «oui» ?\ntrained | no", "On dit » et «."
    _, spans = inspect_rows(write_rows(tmp_path, {"prompt": asked, "completion": reply}))
    assert spans == [f"{reply}<|im_end|>"]

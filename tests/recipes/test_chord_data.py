"""The tool-call reward, and the rows that CHORD reads."""

import json

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

import mix_chord as chord
from tasks import toolace
from tasks.contract import read_tasks
from tasks.contract.loading import load_module
from tasks.tool_calls import call_block, load_calls, read_case
from utils.data import DataRow, UnusableRow

CALLS = [{"name": "Get Tide (v2)", "arguments": {"place": "Tromsø", "page-size": 2, "opts": {"exact": True}}}]
TOOLS = [{"name": "Get Tide"}, {"name": "Get Tide (v2)"}]
TASK_FILE = load_module("tool_calls")


def reward(reply, calls, think):
    TASK_FILE.configure(require_think=think)
    env = TASK_FILE.Environment(DataRow({"conversations": [{"role": "user", "content": "?"}], "answer": calls}))
    env.step(reply)
    return env.reward()


@pytest.mark.parametrize("case", support.vector_cases("toolcall_reward"))
def test_reward(case):
    answer = load_calls(case["inputs"]["answer"])
    assert [reward(reply, answer, True) for reply in case["inputs"]["responses"]] == case["outputs"]["rewards"]


@pytest.mark.parametrize(
    ("reply", "with_think", "without"),
    [
        ("CALL", 0, 1),
        ("</think>x<think>CALL", 0, 0),
        ("<think>CALL</think>", 0, 0),
        ("<think>CALL", 0, 0),
        ("<think></think><tool_call>7</tool_call>", 0, 0),
        ("<think></think><tool_call>[true]</tool_call>", 0, 0),
        ("<think></think><tool_call>" + "[" * 50_000 + "</tool_call>", 0, 0),
        ("<think></think>CALL" + "<tool_call>" * 50_000, 1, 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_format(reply, with_think, without):
    reply = reply.replace("CALL", call_block(CALLS))
    assert [reward(reply, CALLS, think) for think in (True, False)] == [with_think, without]


def test_no_depth_of_nesting_raises():
    for depth in range(1, 1100):
        assert reward(call_block(CALLS).replace("2,", "[" * depth + "]" * depth + ","), CALLS, False) == 0


keys = st.sampled_from(["name", "arguments", "x"])
leaves = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=8)
tags = st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>"])


@given(st.lists(tags | values.map(json.dumps) | st.text(max_size=5), max_size=8).map("".join), st.booleans())
def test_no_text_makes_the_reward_raise(text, think):
    for reply in (text, f"<think></think><tool_call>{text}</tool_call>"):
        assert reward(reply, CALLS, think) == 0


@given(st.lists(st.dictionaries(st.sampled_from(["a", "page-size", "from", "ids[]"]), values), max_size=3), st.data())
def test_toolace_calls_survive_a_round_trip_and_cut_ones_are_refused(argument_lists, data):
    calls = [{"name": TOOLS[i % 2]["name"], "arguments": arguments} for i, arguments in enumerate(argument_lists)]
    written = [", ".join(f"{key}={json.dumps(value)}" for key, value in call["arguments"].items()) for call in calls]
    text = "[" + ", ".join(f"{call['name']}({inner})" for call, inner in zip(calls, written, strict=True)) + "]"
    assert json.dumps(toolace.parse_calls(text, TOOLS)) == json.dumps(calls)
    with pytest.raises(UnusableRow):
        toolace.parse_calls(text[: data.draw(st.integers(1, len(text) - 1))], TOOLS)


def trained_text(chat, row):
    return chat.decode([row.tokens[position] for position in row.trained])


def test_the_two_trinity_splits(chat, tmp_path, capsys):
    history = [
        {"from": "human", "value": "Tide?"},
        {"from": "function_call", "value": json.dumps(CALLS)},
        {"from": "observation", "value": "high"},
    ]
    task = {"raw_system": "Be brief.", "tools": json.dumps(TOOLS), "conversations": history}
    reply = "<think>Again.</think>" + call_block(CALLS)
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    tasks, experts = tmp_path / "rl.json", tmp_path / "sft.json"
    tasks.write_text(json.dumps([task | {"answer": json.dumps(json.dumps(CALLS))}, task | {"answer": "7"}]))
    experts.write_text(
        json.dumps([{"messages": json.dumps([*turns, {"role": "assistant", "content": c}])} for c in (reply, "No.")])
    )
    args = chord.Args(dataset=str(tasks), eval_dataset=str(tasks), expert_dataset=str(experts), require_think=True)
    (usable,), (expert,), _ = chord.load_tasks(args, chat)
    read = usable.environment().problem
    assert read.calls == CALLS and trained_text(chat, expert) == reply + "<|im_end|>"
    assert [message["role"] for message in read.prompt] == ["system", "user", "assistant", "tool"]
    assert read.prompt[0]["content"].startswith('Be brief.\n<tools>\n{"type": "function", "function": {"name": "Get')
    assert read.prompt[2]["content"] == call_block(CALLS)
    output = capsys.readouterr().out
    assert "skipped 1: 'answer' is not" in output and "skipped 1: the last message is not in the format" in output


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("source", [None, "toolace.json"])
@pytest.mark.slow
def test_splits_are_disjoint_and_expert_rows_earn_full_reward(chat, source, think):
    args = chord.Args(dataset=source and str(support.real_data(source)), require_think=think, max_model_len=99_999)
    args.task_args = () if source else ("count=200",)
    tasks, experts, eval_sets = chord.load_tasks(args, chat)
    held_out = eval_sets["default"]

    def prompt_of(task):
        return tuple(task.play_written(lambda _: []).tokens)

    answers = {prompt_of(task): task.environment().problem.calls for task in read_tasks(args, tasks[0].file)}
    sides = [set(map(prompt_of, side)) for side in (tasks, held_out)]
    sides.append({tuple(row.tokens[: row.trained[0]]) for row in experts})
    assert all(sides) and len(set.union(*sides)) == sum(map(len, sides))
    for row in experts:
        assert reward(trained_text(chat, row), answers[tuple(row.tokens[: row.trained[0]])], think) == 1


def test_nine_in_ten_real_rows_with_a_call_are_usable():
    rows = json.loads(support.real_data("toolace.json").read_text())
    replies = [[turn["value"] for turn in row["conversations"] if turn["from"] == "assistant"] for row in rows]
    with_call = [row for row, texts in zip(rows, replies, strict=True) if any(text[0] in "[{(<" for text in texts)]
    usable = 0
    for row in with_call:
        try:
            usable += bool(read_case(DataRow(row)).calls)
        except UnusableRow:
            continue
    print(f"{usable} of {len(with_call)}")
    assert usable >= 0.9 * len(with_call) > 500

"""No recipe trains on what it evaluates on."""

import json

import pytest
import support
from fault_inputs import write_rows

import email_agent as agent
import grpo_multistep as grpo
import mix_chord as chord
import sft_fsdp as sft


@pytest.mark.parametrize("opening", [[], [{"from": "user", "value": "Hello."}]], ids=["one message", "two in a row"])
def test_held_out_requests_do_not_come_back_as_expert_rows(chat, tmp_path, capsys, opening):
    calls = [{"name": "f", "arguments": {}}]
    rows = [{"conversations": [*opening, {"from": "user", "value": f"Do {n}."}], "answer": calls} for n in range(20)]
    source = str(write_rows(tmp_path, *rows))
    _, experts, eval_sets = chord.load_tasks(chord.Args(dataset=source, expert_dataset=source), chat)
    assert (len(experts), len(eval_sets["default"])) == (18, 2)
    assert "skipped 2: its request is held out" in capsys.readouterr().out


def test_held_out_rows_and_their_repeats_leave_the_training_set(chat, tmp_path):
    tasks, some = support.write_tasks(tmp_path / "all.jsonl", 9), support.write_tasks(tmp_path / "some.jsonl", 2)
    assert len(grpo.load_tasks(grpo.Args(dataset=str(tasks), eval_dataset=str(some)), chat)[0]) == 7
    assert len(sft.load_data(sft.Args(dataset=str(tasks), eval_dataset=str(some)), chat)[1]) == 7
    tasks.write_text(tasks.read_text() * 2)
    assert len(sft.load_data(sft.Args(dataset=str(tasks), eval_size=1), chat)[1]) == 16


def test_no_mail_has_questions_on_both_sides(chat, tmp_path):
    mails = [{"message_id": f"m{n}", "to": ["me@example.com"], "body": f"Mail {n}"} for n in range(20)]
    (tmp_path / "mail.json").write_text(json.dumps(mails))
    question = {"answer": "a", "inbox_address": "me@example.com"}
    rows = [question | {"question": f"Question {n}?", "message_ids": [f"m{n % 20}"]} for n in range(60)]
    args = agent.Args(mailbox=str(tmp_path / "mail.json"), mail_cache=str(tmp_path))
    args.dataset = str(write_rows(tmp_path, *rows))
    _, file = agent.load_mail(args, chat)
    tasks, eval_sets = agent.load_tasks(args, file)
    trained, held_out = ({task.row["message_ids"][0] for task in side} for side in (tasks, eval_sets["default"]))
    assert held_out and trained == {mail["message_id"] for mail in mails} - held_out


def test_a_last_row_that_is_too_long_moves_no_other_across_the_split(chat, tmp_path):
    rows = [{"prompt": f"Q{n}", "completion": "A"} for n in range(30)] + [{"prompt": "Q " * 99, "completion": "A"}]
    source = str(write_rows(tmp_path, *rows))
    whole, cut = (sft.load_data(sft.Args(dataset=source, max_model_len=limit), chat) for limit in (500, 60))
    assert (len(whole[0]), len(cut[0])) == (31, 30)
    assert set(whole[1]) - {30} == set(cut[1])

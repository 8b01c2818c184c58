"""The rubric, the tools and the prompt."""

import json
from pathlib import Path

import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st

import email_agent as agent
from runtime.chat.template import Chat
from tasks.mail.mailbox import open_mailbox
from utils.episodes import Completion

TASK = agent.Task("Where?", "The Blue Room", "gold", "me@example.com", "2024-01-01")


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    mails = [
        ("gold", TASK.inbox, "room"),
        ("long", TASK.inbox, "word " * 900),
        ("other", "x@example.com", "room secret"),
    ]
    rows = [{"message_id": name, "to": [to], "date": "2024-01-01", "body": body} for name, to, body in mails]
    return open_mailbox("mail", str(tmp_path_factory.mktemp("mail")), rows)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


SEARCH, READ = call("search", keywords=["room"]), call("read", message_id="gold")


@pytest.mark.parametrize(
    ("replies", "outcome", "reward"),
    [
        ([SEARCH, READ, call("answer", answer="blue room.", sources=["gold"])], "correct", 1 + 0.3 + 0.1 + 0.07),
        ([call("answer", answer="Blue Room", sources=["gold", "x"])], "correct", 1 + 0.3 + 0.05 + 0.09),
        ([call("answer", answer="Blue Room", sources=[])], "correct", 1.09),
        ([SEARCH, READ, call("answer", answer="I don't know", sources=["gold"])], "abstained", 0.4),
        ([SEARCH, call("answer", answer="red room", sources=[])], "wrong", -0.8),
        ([call("read", message_id="other"), call("answer", answer="", sources=[])], "wrong", -1),
        ([call("answer", answer="red room or blue room", sources=[])], "wrong", -0.9),
        ([call("answer", answer="room", sources=[])], "wrong", -0.9),
        ([SEARCH, READ], "unanswered", 0.3),
        (["<think>" + READ + "</think>"], "unanswered", -1.9),
        (["<tool_call>null</tool_call>", call("jump")], "unanswered", -1.9),
        ([call("jump")], "unanswered", -1.8),
        ([call("search", keywords="room")], "unanswered", -1.7),
        ([call("search", keywords=[" "])], "unanswered", -1.7),
        ([call("answer", answer="x" * 1001, sources=[])], "unanswered", -1.7),
        ([call("jump"), call("answer", answer="Blue Room", sources=[])], "correct", 1.08 - 1.9),
    ],
)
def test_the_rubric(box, replies, outcome, reward):
    env = agent.Environment(TASK, box, max_turns=10)
    for reply in replies:
        env.step(reply)
    assert (env.outcome(None), env.reward(outcome)) == (outcome, pytest.approx(reward))


def test_the_match_keeps_signs_and_decimals_apart():
    assert agent.normalised("$1,200") == agent.normalised("1200")
    assert len({tuple(agent.normalised(text)) for text in ("1.5", "15", "-15", "1 5", "A", "")}) == 6


WORDS = st.sampled_from(["search", "read", "answer", "room", "other", "x@example.com", "\ud800"]) | st.text(max_size=5)
KEYS = st.sampled_from(["keywords", "message_id", "answer", "sources", "inbox"])
VALUES = st.recursive(WORDS | st.none() | st.floats(), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner))
CALLS = st.fixed_dictionaries({"name": WORDS | VALUES, "arguments": st.dictionaries(KEYS, VALUES) | VALUES})


@given(st.text() | (CALLS | VALUES).map(lambda value: f"<tool_call>{json.dumps(value)}</tool_call>"))
def test_no_reply_raises_or_leaks_another_inbox(box, reply):
    env = agent.Environment(TASK, box, max_turns=10)
    observation = env.step(reply) or ""
    assert "secret" not in observation and len(observation) < 300 and -2 <= env.reward(env.outcome(None)) <= 1.5


@pytest.mark.parametrize("template", [None, "qwen2_5", "qwen3"])
def test_tools_and_cut_results_read_as_the_template_would_render_them(tiny, box, template):
    chat, args = Chat(tiny), agent.Args(max_model_len=2000, max_observation_tokens=5000)
    if template:
        chat.tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    env = agent.Environment(TASK, box, max_turns=10)
    episode, reply = agent.opening(chat, 0, env), call("read", message_id="long")
    episode.add_turn(Completion([*chat.encode(reply), 2], [], True), reply, 0)
    agent.observe(args, chat, episode, env.step(reply))
    text = chat.decode(episode.tokens)
    assert text == chat.render(episode.messages, prompt=True, tools=agent.SCHEMAS)
    assert text.count('"name": "search"') == 1 and "[cut]\n</tool_response>" in text
    assert 1900 < len(episode.tokens) <= 2000 - args.max_response_tokens


def test_questions_whose_mail_is_out_of_reach_are_counted(chat, tmp_path, capsys):
    (tmp_path / "a.eml").write_text("From: me@example.com\nMessage-ID: <1@x>\nDate: 2 Jan 2024 10:00 +0000\n\nhi")
    rows = ["['<1@x>'],2024-01-02 00:00:00", "1@x,", "1@x,2024-01-01", "1@x,02/01/2024", "[],"]
    table = "question,answer,inbox_address,message_ids,query_date\n" + "".join(
        f"q,a,Me@example.com,{r}\n" for r in rows
    )
    (data := tmp_path / "q.csv").write_text(table)
    args = agent.Args(
        mailbox=str(tmp_path / "a.eml"), mail_cache=str(tmp_path), dataset=str(data), eval_dataset=str(data)
    )
    assert [(task.gold, task.day) for task in agent.load_tasks(args, chat)[1]] == [
        ("<1@x>", "2024-01-02"),
        ("<1@x>", None),
    ]
    assert capsys.readouterr().out.count("skipped 1") == 6

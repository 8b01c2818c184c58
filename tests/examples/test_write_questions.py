import contextlib
import http.server
import json
import threading

import pytest
from support import read_jsonl

import email_agent
from examples import write_questions
from utils.errors import RunError

INBOX = "me@example.com"
REPLIES = {  # by a mail's subject; all others get a good question
    "Invented": '{"question": "What did Invented cost?", "answer": "9 euros"}',
    "Given away": '{"question": "Is room 7 given away?", "answer": "room 7"}',
    "Unreachable": '{"question": "Where was it?", "answer": "room 7"}',
    "Prose": "I cannot help with that.",
}


@contextlib.contextmanager
def server(redirect=None):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            *_, last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            mail = {"subject": "Hi"} if last["content"] == "Hi" else json.loads(last["content"])
            asked.append(mail)
            good = json.dumps({"question": f"Where is {mail['subject'].split()[-1]}?", "answer": "Room 7"})
            reply = REPLIES.get(mail["subject"], f"<think>{{}}</think>```json\n{good}\n```")
            self.send_response(307 if redirect else 200)
            self.send_header("Location", f"{redirect}/v1/chat/completions")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}", asked
        listener.shutdown()


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subjects = [f"{prefix}party{number}" for number in range(12) for prefix in ("", "RE: Fwd: ")] + [*REPLIES, "Theirs"]
    mails = []
    for number, subject in enumerate(subjects):
        people = {"from": "you@example.com", "to": ["other@example.com" if subject == "Theirs" else INBOX]}
        mails.append(people | {"message_id": f"m{number}", "subject": subject, "body": f"In room 7. Note {number}"})
    (tmp_path / "mail.json").write_text(json.dumps(mails))
    return lambda url: write_questions.main(write_questions.Args("mail.json", INBOX, url, "writer", test_share=0.3))


def test_only_good_questions_are_kept_and_no_thread_is_on_both_sides(write, tiny, tmp_path, capsys):
    with server() as (url, asked):
        write(url)
        with pytest.raises(RunError, match="not an empty folder"):
            write(url)
    assert len(asked) == 1 + 28 and capsys.readouterr().out.count("1 left out: ") == 4
    train, test = (read_jsonl(tmp_path / "runs/questions" / f"{name}.jsonl") for name in ("train", "test"))
    assert len(train + test) == 24 and test and not {row["question"] for row in train} & {r["question"] for r in test}
    assert {row["model_written_by"] for row in train + test} == {"writer"}

    args = email_agent.Args(model=tiny, mailbox="mail.json", dataset="runs/questions", eval_dataset="runs/questions")
    args.max_model_len = 2000
    _, task_file = email_agent.load_mail(args, email_agent.load_chat(args))
    tasks, eval_sets = email_agent.load_tasks(args, task_file)
    assert (len(tasks), len(eval_sets["default"])) == (len(train), len(test))


def test_mail_follows_no_proxy_and_no_redirect(write, monkeypatch):
    with server() as (elsewhere, leaked), server(redirect=elsewhere) as (url, asked):
        for name in ("http_proxy", "HTTP_PROXY", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, elsewhere)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(RunError, match="answered 307"):
            write(url)
    assert len(asked) == 1 and not leaked

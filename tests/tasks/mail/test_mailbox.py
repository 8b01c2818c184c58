"""Importing mail however it was saved, and queries that stay inside their inbox and day."""

import base64
import gzip
import json
import mailbox as stdlib_mailbox
import sqlite3
from pathlib import Path
from unittest import mock

import pytest
from fault_inputs import FAULTS
from hypothesis import given
from hypothesis import strategies as st

from tasks.mail import files as mail_files
from tasks.mail.mailbox import open_mailbox
from utils.data import UnusableRow
from utils.errors import RunError
from utils.seeds import derive_seed

ME = "me@example.com"
DATED = b'From: "Lee, a@b" <Ann@example.com>\nTo: You <ME@example.com>\nDate: Mon, 1 Jan 2024 23:30:00 -0200\n'
MESSAGES = [
    DATED + b"Message-ID: <plain>\nSubject: =?iso-8859-1?q?Caf?= =?iso-8859-1?q?=E9?=\n\nna\xefve\nFrom here on\n",
    DATED + b"Message-ID: <plain>\nSubject: a second copy\n\n\n",
    DATED
    + b"Message-ID: <html>\nSubject: \xc3\xa9t\xc3\xa9\nContent-Type: multipart/mixed; boundary=b\n\n--b\n"
    + b"Content-Type: text/html; charset=koi8-r\nContent-Transfer-Encoding: base64\n\n"
    + base64.b64encode("<style>p{}</style><p>Привет &amp; <b>h</b>i</p><p>bye".encode("koi8-r"))
    + b"\n--b\nContent-Type: application/pdf; name=plan.pdf\n\nsecretbytes\n--b--\n",
    b"From: ann@example.com\nTo: list@example.com\nDelivered-To: me@example.com\nSubject: undated\n"
    b"Content-Type: text/plain; charset=no-such-set\n\nlisted\n",
]


def save(form, path):
    if form == "folder":
        path.mkdir()
        for number, raw in enumerate(MESSAGES):
            (path / f"{number}.eml").write_bytes(b"\xef\xbb\xbf" + raw.replace(b"\n", b"\r\n"))
        (path / "z.txt").write_text("not mail")
        return
    box = stdlib_mailbox.Maildir(path) if form == "maildir" else stdlib_mailbox.mbox(path)
    for number, raw in enumerate(MESSAGES):
        (box.add_folder("Sent") if form == "maildir" and number == 0 else box).add(raw)
    box.close()
    if form == "mbox.gz":
        path.write_bytes(gzip.compress(path.read_bytes().replace(b"\n", b"\r\n")))


@pytest.mark.parametrize("form", ["mbox", "mbox.gz", "maildir", "folder"])
def test_every_form_gives_the_same_mail(form, tmp_path, capsys):
    save(form, tmp_path / form)
    box = open_mailbox(str(tmp_path / form), str(tmp_path / "cache"))
    output = capsys.readouterr().out
    assert "3 messages" in output and "skipped 1: a duplicate" in output
    header = {"message_id": "<plain>", "from": "ann@example.com", "to": [ME], "date": "2024-01-02 01:30:00"}
    assert box.read(ME, "2024-01-02", "<plain>") == header | {"subject": "Café", "body": "naïve\nFrom here on"}
    rich = box.read("ann@example.com", None, "<html>")
    assert (rich["subject"], rich["body"]) == ("été", "Привет & hi\nbye\n\n[attachment: plan.pdf]")
    assert box.search(ME, None, ["cafe"]) == [{"message_id": "<plain>", "snippet": "<b>Café</b>"}]
    assert box.read(ME, "2024-01-01", "<plain>") is None and box.search(ME, None, ["secretbytes"]) == []
    assert len(box.search(ME, None, ["listed"])) == 1 and box.search(ME, "2024-06-01", ["listed"]) == []


def test_a_database_is_built_once_whole_and_versioned(tmp_path, monkeypatch):
    save("mbox", source := tmp_path / "mbox")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mail_files, "parse_message", mock.Mock(side_effect=KeyboardInterrupt))
        open_mailbox(str(source), str(tmp_path))
    assert not list(tmp_path.glob("*.db"))
    digest = open_mailbox(str(source), str(tmp_path)).digest
    (path,) = tmp_path.glob("*.db")
    built = path.stat()
    assert open_mailbox(str(source), str(tmp_path)).digest == open_mailbox(str(path), "").digest == digest
    assert path.stat().st_mtime_ns == built.st_mtime_ns and built.st_mode & 0o077 == 0
    sqlite3.connect(path).execute("PRAGMA user_version = 3")
    with pytest.raises(RunError, match="mail format 3"):
        open_mailbox(str(path), "")
    with pytest.raises(RunError, match="no such file"):
        open_mailbox(str(tmp_path / "gone"), str(tmp_path))


@pytest.mark.parametrize(
    ("header", "field", "expected"),
    [
        (b"Subject: Caf\xe9", "subject", "Café"),
        (b"Subject: =?iso-8859-1?q?=93a=94?=", "subject", "“a”"),
        (b"Subject: =?gb2312?b?6UY=?=", "subject", "镕"),
        (b"Message-ID: <a b@c>", "message_id", "<ab@c>"),
        (b"To: a@b <Ann@example.com>", "to", ["ann@example.com"]),
        (b'To: "', "to", []),
    ],
)
def test_careless_headers_that_the_standard_parser_reads_differently(header, field, expected):
    assert mail_files.read_mail({"raw": header + b"\n\nhi"}, set())[field] == expected


def test_enron_rows_are_filtered(tmp_path):
    row = {
        "message_id": "a",
        "subject": "s",
        "from": ME,
        "to": ["x@example.com"],
        "date": "2001-05-01T10:00Z",
        "body": "b",
    }
    rows = [row, row | {"message_id": "b"}, row | {"message_id": "c", "body": "b" * 5001}]
    (tmp_path / "mail.jsonl").write_text("\n".join(map(json.dumps, rows)))
    box = open_mailbox(str(tmp_path / "mail.jsonl"), str(tmp_path))
    assert box.report.startswith("1 messages") and box.read("x@example.com", "2001-05-01", "a")["from"] == ME


def one_mail_twice(tmp_path, second):
    row = {"message_id": "a", "subject": "s", "from": ME, "to": ["x@example.com"], "date": "2001-05-01", "body": "b"}
    (tmp_path / "mail.jsonl").write_text("\n".join(map(json.dumps, [row, row | second, row | second])))
    return str(tmp_path / "mail.jsonl")


@pytest.mark.parametrize("second", [{"message_id": "b"}, {"message_id": "a"}, {"message_id": "a", "body": "other"}])
def test_one_mail_in_two_inboxes_of_a_table_is_in_each(tmp_path, second):
    box = open_mailbox(one_mail_twice(tmp_path, second | {"to": ["y@example.com"]}), str(tmp_path))
    assert box.report.startswith("2 messages") and "skipped 1: a duplicate" in box.report
    for inbox, copy in (("x@example.com", {"message_id": "a"}), ("y@example.com", second)):
        assert [hit["message_id"] for hit in box.search(inbox, None, ["s"])] == [copy["message_id"]]
        mail = box.read(inbox, None, copy["message_id"])
        assert (mail["to"], mail["body"]) == ([inbox], copy.get("body", "b"))  # nothing of the other's copy
    assert box.message_ids(ME) == sorted({"a", second["message_id"]})


def test_a_lists_mail_is_in_the_inbox_of_each_reader(tmp_path):
    (tmp_path / "mail").mkdir()
    for reader in "xy":
        headers = f"Message-ID: <1>\nFrom: {ME}\nTo: list@example.com\nDelivered-To: {reader}@example.com"
        (tmp_path / "mail" / f"{reader}.eml").write_text(f"{headers}\n\nNews")
    box = open_mailbox(str(tmp_path / "mail"), str(tmp_path))
    assert [box.message_ids(f"{name}@example.com") for name in ("x", "y", "list", "me")] == [["<1>"]] * 4


def test_format_1_takes_the_last_of_two_columns_that_differ_in_case(tmp_path):
    row = {"message_id": "a", "from": ME, "to": ME, "Subject": "first", "subject": "last", "body": "b"}
    source = tmp_path / "mail.jsonl"
    source.write_text(json.dumps(row))
    box = open_mailbox(str(source), str(tmp_path), version=1)
    assert box.database.execute("SELECT subject FROM emails").fetchall() == [("last",)]
    with pytest.raises(RunError, match="named twice"):
        open_mailbox(str(source), str(tmp_path))


def test_format_1_keeps_the_name_and_the_digest_that_its_runs_know(tmp_path):
    source = one_mail_twice(tmp_path, {"message_id": "b", "to": ["y@example.com"]})
    box = open_mailbox(source, str(tmp_path), version=1)
    assert box.digest == "bfb1de0f857fa73fb56c5a7c82703e6c8dbd03703e3cd3e009bf6865361c7531"  # by aa9b9a9
    status = Path(source).stat()
    key = derive_seed(1, (2, [(source, status.st_size, status.st_mtime_ns)]))
    assert open_mailbox(str(tmp_path / f"mail_{key:016x}.db"), "").digest == box.digest
    assert open_mailbox(source, str(tmp_path)).digest != box.digest


PIECES = [
    b"\n",
    b"=?",
    b"?=",
    b"utf-8?b?",
    b"\xff",
    b"\0",
    b"<![",
    b'"',
    b";",
    b"*0*=",
    b"'",
    b"--b\n",
    b"9" * 30,
    b" ",
]
PIECES += [b"Content-Type: ", b"text/html", b"multipart/mixed; boundary=b", b"charset", b"Date: 1 Jan ", b"Subject: "]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join))
def test_no_message_makes_the_reader_raise(noise):
    try:
        assert mail_files.read_mail({"raw": DATED + noise}, set())["from"] == "ann@example.com"
    except UnusableRow as reason:
        assert "MIME" in str(reason)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    mails = [("mine", ME, "2024-01-01"), ("later", ME, "2024-01-02"), ("other", "x" + ME, "2024-01-01")]
    body = "a AND b near c-d e@f.g"
    rows = [{"message_id": i, "to": [to], "date": day, "subject": i, "body": body} for i, to, day in mails]
    return open_mailbox("three", str(tmp_path_factory.mktemp("mail")), rows)


SYNTAX = st.sampled_from(
    ['"', ")", "(", " OR ", "NOT ", "*", "^", ":", "inboxes", "other", "a", "\0", "\ud800", "'", "}"]
)


@given(st.lists(st.text() | st.lists(SYNTAX).map("".join), max_size=3))
def test_no_keyword_raises_or_leaks(three, keywords):
    assert {hit["message_id"] for hit in three.search(ME, "2024-01-01", keywords)} <= {"mine"}
    assert all(three.read(ME, "2024-01-01", name) is None for name in [*keywords, "other", "later"] if name != "mine")


def test_keywords_are_literal_and_results_newest_first(three):
    for keywords in (["AND"], ["c-d", "e@f.g"], ['"a']):
        assert [hit["message_id"] for hit in three.search(ME, "2024-01-02", keywords)] == ["later", "mine"]
    assert (
        three.search(ME, None, ["a OR z"])
        == three.search(ME, None, ["ne*"])
        == three.search(ME, None, ["a", "z"])
        == []
    )


def test_mail_as_a_mail_client_reads_it(tmp_path):
    spaced, attached = (
        mail_files.read_mail({"raw": (FAULTS / "mail" / name).read_bytes()}, set())
        for name in ("spaced_addresses.eml", "utf8_filename.eml")
    )
    assert (spaced["from"], spaced["to"]) == ("pat@example.com", ["ana@example.com", "ben@example.com"])
    assert "[attachment: café.pdf]" in attached["body"]
    mailbox = open_mailbox(str(FAULTS / "mail/cjk_mails.jsonl"), str(tmp_path))
    for keywords, found in [(["预算", "北京"], ["m0"]), (["東京"], ["m1"]), (["北京", "budget"], []), (["'京\""], [])]:
        assert [hit["message_id"] for hit in mailbox.search("me@x.com", None, keywords)] == found
    assert mailbox.search("other@x.com", None, ["北京"]) == mailbox.search("me@x.com", "2023-01-01", ["北京"]) == []

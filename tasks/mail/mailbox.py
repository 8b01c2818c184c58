"""A read-only SQLite database of mail with a full-text index, in which every query is bound to an inbox and a day."""

import contextlib
import functools
import hashlib
import json
import re
import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock

from tasks.mail.files import FORMAT_VERSION, mail_rows, read_mail, source_files
from tasks.mail.message import Mail
from utils.data import numbered, usable_rows
from utils.errors import RunError, require
from utils.formats import Located
from utils.job import progress, say
from utils.seeds import derive_seed

READER_VERSION = 2  # when the same files read differently, their database is built again
# `inboxes` has one word for each sender or recipient. Being indexed, it lets a search skip other people's mail at once.
# Copies of one mail may share a `message_id`, and then share no inbox.
SCHEMA = """
CREATE TABLE emails(id INTEGER PRIMARY KEY, message_id TEXT, date TEXT, inboxes TEXT, from_address TEXT,
                    recipients TEXT, subject TEXT, body TEXT);
CREATE INDEX ids ON emails(message_id);
CREATE VIRTUAL TABLE words USING fts5(subject, body, inboxes, content=emails, content_rowid=id);
CREATE TABLE about(report TEXT, digest TEXT);
"""
# Mail with no date may be later than any day, so only a query with no day sees it.
VISIBLE = "instr(emails.inboxes, :inbox) AND (:day IS NULL OR date <= :day || ' 23:59:59')"
SEARCH = f"""
SELECT id, message_id FROM words CROSS JOIN emails ON id = words.rowid
WHERE words MATCH 'inboxes: ' || :inbox || ' AND ' || :phrases AND {VISIBLE}
ORDER BY date DESC, id DESC LIMIT :limit
"""
# The index finds words between spaces. Scripts that are written without any are looked for in the inbox's texts.
UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
SEARCH_TEXTS = f"""
SELECT message_id, emails.subject || ' ' || emails.body AS text FROM words CROSS JOIN emails ON id = words.rowid
WHERE words MATCH 'inboxes: ' || :inbox || :phrases AND {VISIBLE}
AND NOT EXISTS (SELECT 1 FROM json_each(:unspaced) WHERE NOT instr(lower(text), lower(value)))
ORDER BY date DESC, id DESC LIMIT :limit
"""
SNIPPET = "SELECT snippet(words, -1, '<b>', '</b>', '...', 15) FROM words WHERE words MATCH :phrases AND rowid = :id"
READ = f"SELECT from_address, recipients, date, subject, body FROM emails WHERE message_id = :id AND {VISIBLE}"
ALL_IDS = f"SELECT message_id FROM emails WHERE {VISIBLE} ORDER BY id"
INSERT = "INSERT INTO emails VALUES (NULL, :message_id, :date, :inboxes, :from_address, :recipients, :subject, :body)"


def _storable(text: str) -> str:
    """SQLite ends a text at a NUL, and refuses surrogates."""
    return re.sub("[\0\ud800-\udfff]", " ", text)


def _inbox_word(address: str) -> str:
    return hashlib.sha256(ascii(address.lower()).encode()).hexdigest()[:20]


def _literal_phrase(keyword: str) -> str:
    """In quotes, nothing in a keyword counts as the index's query syntax."""
    escaped = _storable(keyword).replace('"', '""')
    return f'"{escaped}"'


def _text_columns(mail: Mail) -> dict[str, str]:
    """Checkpoints know a database by a digest of these values, in this order."""
    recipients = {kind: mail[kind] for kind in ("to", "cc", "bcc") if mail[kind]}
    inbox_words = sorted(_inbox_word(address) for address in mail["inboxes"])
    return {
        "message_id": mail["message_id"],
        "inboxes": " ".join(inbox_words),
        "from_address": mail["from"],
        "recipients": json.dumps(recipients),
        "subject": mail["subject"],
        "body": mail["body"],
    }


def build(path: Path, rows: Iterable[Located], source: str, version: int) -> None:
    """The database appears whole or not at all, and only its owner can read it."""
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    partial.touch(0o600)
    digest = hashlib.sha256()
    undated = 0
    seen: set[bytes] = set()
    report: list[str] = []
    with contextlib.closing(sqlite3.connect(partial)) as database:
        database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA user_version = {version}; {SCHEMA}")
        read = functools.partial(read_mail, seen=seen, version=version)
        for mail in usable_rows(progress(rows, "mails"), read, source, show=report.append):
            texts = _text_columns(mail)
            stored = {name: _storable(text) for name, text in texts.items()}
            database.execute(INSERT, stored | {"date": mail["date"]})
            digested = (tuple(texts.values()), mail["date"])
            digest.update(ascii(digested).encode())
            if mail["date"] is None:
                undated += 1
        say("Indexing the mail")
        database.execute("INSERT INTO words(words) VALUES ('rebuild')")
        summary = report[0].removeprefix(f"{source}: ").replace("usable rows", "messages", 1)
        if undated:
            summary += f"\n  {undated} have no date, and are hidden from questions that have one"
        database.execute("INSERT INTO about VALUES (?, ?)", (_storable(summary), digest.hexdigest()))
        database.commit()
    partial.replace(path)


def open_mailbox(
    source: str, cache: str, rows: list[Mail] | None = None, tsv_quotes: str = "auto", version: int = FORMAT_VERSION
) -> "Mailbox":
    """The database of `source`, or of `rows` under that name. It is built once, and again if the files change."""
    path = Path(source).expanduser()
    is_database = rows is None and path.suffix == ".db"
    if not is_database:
        path = _cached_database(source, cache, rows, tsv_quotes, version)
    mailbox = Mailbox(path)
    say(f"{source}: {mailbox.report}\nThe mail database is {path}")
    return mailbox


def _cached_database(source: str, cache: str, rows: list[Mail] | None, tsv_quotes: str, version: int) -> Path:
    source_path = Path(source).expanduser()
    looks_like_hub_id = re.fullmatch(r"\w[\w-]*/[\w.-]+", source)
    require(rows or source_path.exists() or looks_like_hub_id, f"{source}: no such file or folder")
    file_stamps = []
    for file in source_files(source_path):
        status = file.stat()
        file_stamps.append((str(file.resolve()), status.st_size, status.st_mtime_ns))
    key = derive_seed(version, rows or (READER_VERSION, file_stamps or source))  # a Hub id has only its name
    path = Path(cache).expanduser() / f"mail_{key:016x}.db"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):  # one rank builds, and the others find it done
            if path.exists():
                return path
            if rows:
                build(path, numbered(rows, "mail"), source, version)
            else:
                build(path, mail_rows(source, tsv_quotes, version), source, version)
    except (OSError, sqlite3.Error) as error:
        raise RunError(f"the mail database {path} cannot be written (--mail-cache): {error}") from error
    return path


class Mailbox:
    def __init__(self, path: Path) -> None:
        self.lock = threading.Lock()
        try:
            self.database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, check_same_thread=False)
            version = self.database.execute("PRAGMA user_version").fetchone()[0]
            problem = f"{path} has mail format {version}; this release reads 1 to {FORMAT_VERSION}"
            require(1 <= version <= FORMAT_VERSION, problem)
            self.report, self.digest = self.database.execute("SELECT report, digest FROM about").fetchone()
        except sqlite3.Error as error:
            raise RunError(f"{path} is not a whole mail database: {error}") from error

    def _query(self, sql: str, **values: Any) -> list[Any]:
        with self.lock:
            return self.database.execute(sql, values).fetchall()

    def message_ids(self, inbox: str) -> list[str]:
        return [message_id for (message_id,) in self._query(ALL_IDS, inbox=_inbox_word(inbox), day=None)]

    def search(self, inbox: str, day: str | None, keywords: list[str], limit: int = 10) -> list[dict[str, str]]:
        """The newest mails that hold every keyword, each as a literal phrase, in the subject or the body."""
        if any(UNSPACED.search(keyword) for keyword in keywords):
            return self._search_texts(inbox, day, keywords, limit)
        all_keywords = " AND ".join(_literal_phrase(keyword) for keyword in keywords or [""])
        phrases = "{subject body}: (" + all_keywords + ")"
        hits = []
        for row_id, message_id in self._query(SEARCH, inbox=_inbox_word(inbox), day=day, phrases=phrases, limit=limit):
            snippet = self._query(SNIPPET, phrases=phrases, id=row_id)[0][0]
            hits.append({"message_id": message_id, "snippet": snippet})
        return hits

    def _search_texts(self, inbox: str, day: str | None, keywords: list[str], limit: int) -> list[dict[str, str]]:
        unspaced = [_storable(keyword).strip() for keyword in keywords if UNSPACED.search(keyword)]
        spaced = [keyword for keyword in keywords if not UNSPACED.search(keyword)]
        phrases = "".join(" AND {subject body}: " + _literal_phrase(keyword) for keyword in spaced)
        values = {"inbox": _inbox_word(inbox), "day": day, "phrases": phrases, "unspaced": json.dumps(unspaced)}
        hits = []
        for message_id, text in self._query(SEARCH_TEXTS, **values, limit=limit):
            before, word, after = text.partition(unspaced[0])
            snippet = f"{before[-20:]}<b>{word}</b>{after[:20]}" if word else text[:40]
            hits.append({"message_id": message_id, "snippet": snippet})
        return hits

    def read(self, inbox: str, day: str | None, message_id: str) -> dict[str, Any] | None:
        rows = self._query(READ, id=_storable(message_id), inbox=_inbox_word(inbox), day=day)
        if not rows:
            return None
        sender, recipients, date, subject, body = rows[0]
        header = {"message_id": message_id, "from": sender, **json.loads(recipients), "date": date}
        return header | {"subject": subject, "body": body}

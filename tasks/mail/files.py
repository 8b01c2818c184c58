"""Mail out of mbox files, Maildirs, folders of messages, and tables shaped like `corbt/enron-emails`."""

import codecs
import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tasks.mail.message import Mail, addresses, first_address, parse_message, timestamp
from utils import migration
from utils.data import UnusableRow, text_cell
from utils.files import open_bytes, open_text, suffix
from utils.formats import SUFFIXES, Dialect, Located
from utils.sources import Source

COLUMNS = ("message_id", "subject", "from", "to", "date", "body")
UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
FORMAT_VERSION = 2  # of the mail database
MAX_MESSAGE_BYTES = 64_000_000
MBOX_SEPARATOR = re.compile(rb"From \S* +\w{3},? [ \w]+ \d\d?:\d\d.*\s*")  # From a@b Mon Jan  1 10:00:00 2024
QUOTED_FROM = re.compile(rb">+From ")  # an mbox adds one ">" to each line that could pass for a separator


def source_files(path: Path) -> list[Path]:
    """Hidden folders count, since Maildir keeps its subfolders so. Hidden files do not."""
    candidates = [path] if path.is_file() else sorted(path.rglob("[!.]*"))
    return [file for file in candidates if file.is_file() and not _is_being_delivered(file)]


def _is_being_delivered(file: Path) -> bool:
    """A Maildir's `tmp`, which stands beside its `cur`, holds mail that is not whole yet."""
    folder = file.parent
    return folder.name == "tmp" and (folder.parent / "cur").is_dir()


def mail_rows(source: str, tsv_quotes: str, version: int) -> Iterator[Located]:
    """Rows for `read_mail`: those of a table as they are, and each message as `{"raw": bytes}`."""
    path = Path(source).expanduser()
    dialect = Dialect(tsv_quotes=tsv_quotes, last_column_wins=version == 1)  # as its runs were read
    if not path.exists():  # a Hub id
        yield from Source(source, dialect=dialect).rows(COLUMNS)
    for file in source_files(path):
        if suffix(file) in SUFFIXES:
            yield from Source(str(file), dialect=dialect).rows(COLUMNS)
        else:
            for number, raw in _messages(_lines(file)):
                yield f"{file.name} line {number}", {"raw": raw}


def _lines(path: Path) -> Iterator[bytes]:
    """Bytes, because each message names its own charset. Only a file in UTF-16 is recoded, to UTF-8."""
    with open_bytes(path) as file:
        is_utf16 = file.read(2) in UTF16_BOMS
    if is_utf16:
        with open_text(path) as text_file:
            while text := text_file.readline(MAX_MESSAGE_BYTES):
                yield text.encode()
    else:
        with open_bytes(path) as file:
            while line := file.readline(MAX_MESSAGE_BYTES):
                yield line


def _messages(lines: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """The messages of an mbox, or the only one of any other file, each with its first line's number.

    `mailbox.mbox` reads no gzip or UTF-16, has no size limit, and ends a message at any line that starts with "From ".
    """
    message = bytearray()
    first_line = 1
    is_mbox = False
    for number, line in enumerate(lines, 1):
        at_top_of_file = not message
        if at_top_of_file:
            line = line.removeprefix(codecs.BOM_UTF8).lstrip()
            is_mbox = MBOX_SEPARATOR.fullmatch(line) is not None
        if is_mbox and MBOX_SEPARATOR.fullmatch(line):
            if message:
                yield first_line, bytes(message)
            message = bytearray()
            first_line = number
        elif is_mbox and QUOTED_FROM.match(line):
            line = line.removeprefix(b">")
        if len(message) <= MAX_MESSAGE_BYTES:  # `read_mail` refuses a longer one, so the rest need not be held
            message += line
    yield first_line, bytes(message)


def _from_table(row: dict[str, Any]) -> Mail:
    mail: Mail = {
        "to": addresses(row.get("to")),
        "cc": addresses(row.get("cc")),
        "bcc": addresses(row.get("bcc")),
        "message_id": text_cell(row, "message_id"),
        "from": first_address(row.get("from")),
        "subject": str(row.get("subject") or ""),
        "body": str(row.get("body") or ""),
        "date": timestamp(row.get("date")),
    }
    recipients = mail["to"] + mail["cc"] + mail["bcc"]
    if len(mail["body"]) > 5000 or len(recipients) > 30:  # ART-E's filter
        raise UnusableRow("a body over 5,000 characters, or over 30 recipients")
    return mail


def _digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()[:16]


def read_mail(row: dict[str, Any], seen: set[bytes], version: int = FORMAT_VERSION) -> Mail:
    """The mail, with the `inboxes` that lack its id. `seen` remembers who has which mail so far.

    A copy that is new to nobody is a duplicate. In a table, a repeat of subject, body and sender is a copy too.
    """
    is_message = isinstance(row.get("raw"), bytes)
    if is_message and len(row["raw"]) > MAX_MESSAGE_BYTES:
        raise UnusableRow(f"a message of over {MAX_MESSAGE_BYTES:,} bytes")
    try:
        mail = parse_message(row["raw"]) if is_message else _from_table(row)
    except (RecursionError, ValueError, LookupError, TypeError):  # the mail parser raises these on broken parameters
        raise UnusableRow("broken MIME structure") from None
    if not mail["message_id"]:
        # This id is part of the database's digest, and it depends on the order of the mail's keys.
        mail["message_id"] = f"<{_digest(mail).hex()[:16]}>"

    people = {mail["from"], *mail["to"], *mail["cc"], *mail["bcc"]}

    def copies(*identity: str) -> dict[str, bytes]:
        digest = _digest(identity)
        return {address: _digest((digest, migration.mail_holder(address, version))) for address in people}

    by_id = copies(mail["message_id"])
    by_text = by_id if is_message else copies(mail["subject"], mail["body"], mail["from"])
    if all(by_id[address] in seen or by_text[address] in seen for address in people):
        raise UnusableRow("a duplicate")
    inboxes = [address for address in people if address and by_id[address] not in seen]
    seen.update(by_id.values(), by_text.values())
    return mail | {"inboxes": inboxes}

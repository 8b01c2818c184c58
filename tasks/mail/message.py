"""The headers and the readable text of one mail message, however carelessly it was written.

Headers are taken raw and decoded here. `email.policy.default` raises on malformed ones (`To: a@`), cuts a Message-ID at
a space, and loses characters where the charset is wrong or missing.
"""

import contextlib
import datetime
import email
import email.errors
import email.header
import email.utils
import html.parser
import re
from email.message import Message
from typing import Any

from utils.data import UnusableRow

# The keys are message_id, subject, from, to, cc, bcc, date and body. Recipients are lists; an unknown date is None.
Mail = dict[str, Any]
# Mail programs write these names and mean the wider set.
CHARSETS = {"us-ascii": "utf-8", "iso-8859-1": "utf-8", "gb2312": "gb18030", "ks_c_5601-1987": "cp949"}
ENCODED_WORD = r"=\?[^?\s]+\?[bBqQ]\?[^?]*\?="  # as in =?utf-8?q?Caf=C3=A9?=
ENCODED_WORDS = re.compile(rf"{ENCODED_WORD}(?:\s*{ENCODED_WORD})*")  # a character may be split between two
NAME_OR_COMMENT = re.compile(r'"[^"]*"(?!@)|\([^()]*\)')  # "Lee, Ann" or (at work), but not the start of "a b"@c
HIDDEN_TAGS = ("script", "style", "title")
INLINE_TAGS = ("a", "b", "i", "u", "em", "strong", "span", "font")


def parse_message(raw: bytes) -> Mail:
    message = email.message_from_bytes(raw)
    headers: dict[str, list[str]] = {}
    for name, value in message.raw_items():
        written_bytes = value.encode("ascii", "surrogateescape")
        headers.setdefault(name.lower(), []).append(_decode(written_bytes))
    if not any(name in headers for name in ("from", "to", "subject", "message-id")):
        raise UnusableRow("not a mail message")
    message_id = headers.get("message-id", [""])[0]
    subject = headers.get("subject", [""])[0]
    # Mail from a list names its reader only in Delivered-To.
    hidden_recipients = headers.get("bcc", []) + headers.get("delivered-to", [])
    return {
        "message_id": "".join(message_id.split()),
        "subject": _decode_header(subject),
        "from": first_address(headers.get("from")),
        "to": addresses(headers.get("to")),
        "cc": addresses(headers.get("cc")),
        "bcc": addresses(hidden_recipients),
        "date": _date(message, headers),
        "body": _body(message),
    }


def addresses(value: Any) -> list[str]:
    """The distinct addresses in a field, or in a list of fields, in lower case.

    `email.utils.getaddresses` takes the name in `a@b <ann@c>` for an address, and what it makes of a malformed field
    depends on Python's patch version.
    """
    fields = value if isinstance(value, list) else [value]
    found = []
    for field in fields:
        if not field:
            continue
        without_names = NAME_OR_COMMENT.sub(" ", str(field))  # they may look like addresses
        for entry in re.split("[,;:]", without_names):
            address = entry.rpartition("<")[2].partition(">")[0]  # what is in angle brackets, or else all of it
            words = [address] if '"' in address else address.split()  # a quoted name may hold a space
            found += [word.strip(" \t\r\n'[]").lower() for word in words if "@" in word]  # a cell may hold "['a@b']"
    return list(dict.fromkeys(found))


def first_address(value: Any) -> str:
    found = addresses(value)
    return found[0] if found else ""


def timestamp(value: Any) -> str | None:
    """`YYYY-MM-DD HH:MM:SS` in UTC, from a datetime or from its ISO or mail form."""
    for parse in (datetime.datetime.fromisoformat, email.utils.parsedate_to_datetime):
        with contextlib.suppress(ValueError, OverflowError, IndexError, TypeError):
            moment = parse(str(value).strip())
            if moment.tzinfo:
                moment = moment.astimezone(datetime.UTC)
            return moment.replace(tzinfo=None).isoformat(" ", "seconds")
    return None


def _date(message: Message, headers: dict[str, list[str]]) -> str | None:
    """The first date that can be read: the sender's, a mail server's, or that of the mbox's separator line."""
    candidates = list(headers.get("date", []))
    for received in headers.get("received", []):  # "from HOST by HOST; DATE"
        candidates.append(received.rpartition(";")[2])
    separator_parts = (message.get_unixfrom() or "").split(maxsplit=2)  # "From SENDER DATE"
    if len(separator_parts) == 3:
        candidates.append(separator_parts[2])
    for candidate in candidates:
        if date := timestamp(candidate):
            return date
    return None


def _decode(data: bytes, charset: str | None = None) -> str:
    declared = charset or "utf-8"
    for encoding in (CHARSETS.get(declared, declared), "utf-8"):
        with contextlib.suppress(LookupError, ValueError):
            return data.decode(encoding)
    return data.decode("cp1252", errors="replace")


def _decode_header(text: str) -> str:
    decoded = ENCODED_WORDS.sub(_decode_words, text)
    return " ".join(decoded.split())


def _decode_words(words: re.Match[str]) -> str:
    try:
        pieces = email.header.decode_header(words[0])
    except (email.errors.HeaderParseError, ValueError):
        return words[0]
    text = ""
    for piece, charset in pieces:
        text += _decode(piece, charset) if isinstance(piece, bytes) else piece
    return text


def _body(part: Any) -> str:
    if part.is_multipart():
        return _multipart_body(part)
    content_type = part.get_content_type()
    # A part that calls itself multipart and has no parts is text with a broken boundary.
    is_text = content_type in ("text/plain", "text/html") or part.get_content_maintype() == "multipart"
    if not is_text or part.get_content_disposition() == "attachment":
        name = _decode_header(_file_name(part) or content_type)
        return f"[attachment: {name}]"
    text = _decode(part.get_payload(decode=True) or b"", part.get_content_charset())
    if part.get_content_subtype() == "html":
        text = _visible_text(text)
    return text.replace("\r\n", "\n").strip()


def _file_name(part: Any) -> str | None:
    """`get_filename` would replace each byte outside ASCII, and many programs write UTF-8 there."""
    decoded = Message()
    for name, value in part.raw_items():
        decoded[name] = _decode(value.encode("ascii", "surrogateescape"))
    return decoded.get_filename()


def _multipart_body(part: Any) -> str:
    children = part.get_payload()
    if part.get_content_subtype() != "alternative":
        texts = [_body(child) for child in children]
        return "\n\n".join(text for text in texts if text)
    # Alternatives all say the same, and plain text says it best.
    plain = [child for child in children if child.get_content_type() == "text/plain"]
    others = [child for child in children if child.get_content_type() != "text/plain"]
    for child in plain + others:
        if text := _body(child):
            return text
    return ""


def _visible_text(markup: str) -> str:
    parser = _TextCollector()
    with contextlib.suppress(AssertionError):  # its way of refusing a broken declaration
        parser.feed(markup)
        parser.close()
    return re.sub(r"\s*\n\s*", "\n", "".join(parser.pieces))


class _TextCollector(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.hidden = False

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        self.hidden = tag in HIDDEN_TAGS
        if tag not in INLINE_TAGS:
            self.pieces.append("\n")

    def handle_endtag(self, tag: str) -> None:
        self.hidden = False
        if tag not in INLINE_TAGS:
            self.pieces.append("\n")

    def handle_data(self, data: str) -> None:
        if not self.hidden:
            self.pieces.append(re.sub(r"\s+", " ", data))

"""Secrets that reach a flag are stored, logged and printed nowhere."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

HIDDEN = re.compile(r"<hidden(?::(\w+))?>")  # stands for a secret, with the environment variable that holds it
SECRET_NAME = re.compile(r"(api|access|secret|private)[-_]?key$|secret$|passw(or)?d$|credentials?$|authorization$")
URL_LOGIN = re.compile(r"://(?:[^/\s:@]*:)?([^/\s]+)@")  # the password, or a token in the place of the user
# Within JSON, YAML or a URL's query.
NAMED_VALUE = re.compile(r"""[?&{,;=]\s*["']?([\w-]+)["']?\s*(?=[=:]\s*(?:"([^"]*)"|'([^']*)'|([^&,;}{\n]*)))""")
SHORTEST_IN_TEXT = 6  # a shorter secret is hidden in flags and URLs, but not in text, where it would match by chance
_known: dict[str, str] = {}  # each secret, and what stands for it


def _is_secret(name: str, value: str) -> bool:
    name = name.lower()
    if name.endswith("token"):  # unless it counts tokens, or is one of the model's
        return not re.fullmatch(r"[\d.e-]{1,6}|[<\[].*", value)
    if name.endswith("key") and re.fullmatch(r"(?=.*\d)\S{16,}", value):  # a shorter one names a column or the like
        return True
    return SECRET_NAME.search(name) is not None


def _secrets_in(text: str) -> Iterator[str]:
    name, _, value = text.partition("=")
    if re.fullmatch(r"[\w-]+", name) and _is_secret(name, value):
        yield value
    yield from URL_LOGIN.findall(text)
    for name, *spellings in NAMED_VALUE.findall(text):
        value = "".join(spellings).strip()
        if _is_secret(name, value):
            yield value


def hidden_flag(name: str, value: Any) -> Any:
    """A flag's value without its secrets. From now on, `hide` knows them."""
    if isinstance(value, list | tuple):
        return [hidden_flag(name, item) for item in value]
    if not isinstance(value, str) or HIDDEN.search(value):
        return value
    secrets = set(_secrets_in(value))
    if _is_secret(name, value):
        secrets.add(value)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        variable = next((name for name, held in sorted(os.environ.items()) if held == secret), None)
        stand_in = f"<hidden:{variable}>" if variable else "<hidden>"
        _known.update(dict.fromkeys([secret, unquote(secret)], stand_in))
        value = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", stand_in, value)
    return value


def hidden_command(words: list[str]) -> list[str]:
    """A word may be the value of the flag before it."""
    flags_before = [word if word.startswith("--") and "=" not in word else "" for word in ["", *words]]
    hidden = []
    for flag, word in zip(flags_before, words, strict=False):
        own_flag, equals, value = word.partition("=")
        if word.startswith("--"):
            hidden.append(own_flag + equals + hidden_flag(own_flag, value))
        else:
            hidden.append(hidden_flag(flag, word))
    return hidden


def hide(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        if len(secret) >= SHORTEST_IN_TEXT:
            text = text.replace(secret, _known[secret])
        else:
            text = text.replace(f":{secret}@", f":{_known[secret]}@")
    return text


def hide_within(value: Any) -> Any:
    """In all texts of a JSON value."""
    if isinstance(value, dict):
        return {name: hide_within(item) for name, item in value.items()}
    if isinstance(value, list):
        return [hide_within(item) for item in value]
    return hide(value) if isinstance(value, str) else value

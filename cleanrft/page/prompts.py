"""Where the prompts of an episode end. Only eval/ and train/ record that, and only for an episode's last context."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from cleanrft.pairing import Record

Message = dict[str, Any]


class Context(NamedTuple):
    """One conversation. An agent may have several in an episode."""

    prompt: list[Message]
    played: list[Message]


def is_result(message: Message) -> bool:
    is_in_tags = str(message.get("content")).lstrip().startswith("<tool_response>")
    return message["role"] == "tool" or (message["role"] == "user" and is_in_tags)


def conversations(record: Record) -> list[list[Message]]:
    return [*record.get("earlier_contexts", []), record.get("messages", [])]


def possible_examples(messages: list[Message]) -> dict[int, bytes]:
    """The place of each reply that a user's message follows, and a digest of the conversation up to that message."""
    digests = {}
    digest = hashlib.sha256()
    for place, (message, following) in enumerate(zip(messages, messages[1:], strict=False)):
        digest.update(json.dumps(message).encode())
        if message["role"] == "assistant" and following["role"] == "user" and not is_result(following):
            digests[place] = digest.digest()
    return digests


def worked_examples(records: Iterable[Record]) -> set[bytes]:
    """A reply is taken for part of the prompt if several groups open with it, or all episodes."""
    groups: defaultdict[bytes, set[int | None]] = defaultdict(set)
    episodes: Counter[bytes] = Counter()
    total = 0
    for record in records:
        total += 1
        for digest in possible_examples(conversations(record)[0]).values():
            groups[digest].add(record.get("group"))
            episodes[digest] += 1
    return {digest for digest in groups if len(groups[digest]) > 1 or episodes[digest] == total}


def contexts_of(record: Record, examples: Collection[bytes] = ()) -> list[Context]:
    contexts = []
    for number, messages in enumerate(conversations(record)):
        replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        is_last = number == len(record.get("earlier_contexts", []))
        if is_last and "prompt_messages" in record:
            sampled = [record["prompt_messages"]]
        elif number == 0 and record.get("sequences"):
            sampled = replies[-len(record["sequences"][0]["replies"]) :]
        else:
            digests = possible_examples(messages)
            sampled = [place for place in replies if digests.get(place) not in examples]
        end = min(sampled, default=len(messages))
        contexts.append(Context(messages[:end], messages[end:]))
    return contexts

"""An episode as the page shows it: in labelled parts of text. `--search` and the page's search read the same parts."""

import json
import math
import re
from typing import Any, NamedTuple

from cleanrft.page.episodes import StoredEpisode
from cleanrft.page.prompts import Context, Message, is_result
from cleanrft.pairing import Record
from utils.redaction import hide, hide_within

# The first alternative is a thought that the prompt opened. A block that is cut off runs to the end.
BLOCK = re.compile(
    r"(^(?:(?!<think>|<tool_call>).)*?</think>|<think>.*?(?:</think>|\Z)|<tool_call>.*?(?:</tool_call>|\Z))", re.S
)
RESULT_TAGS = re.compile(r"^\s*<tool_response>\n?|\n?</tool_response>\Z")
NOT_IN_DETAILS = {"step", "split", "set", "row", "messages", "prompt_messages", "earlier_contexts", "sequences"}
NOT_IN_DETAILS |= {"error", "traceback", "limit"}


class Part(NamedTuple):
    kind: str  # its style
    label: str
    text: str


def part(kind: str, value: Any, label: str | None = None) -> Part:
    """What is no text becomes JSON here, since JavaScript would round long integers."""
    text = hide(value) if isinstance(value, str) else json.dumps(hide_within(value), ensure_ascii=False, indent=2)
    return Part(kind, label or kind, text)


def reply_parts(message: Message, is_answered: bool) -> list[Part]:
    pieces = []
    for place, text in enumerate(BLOCK.split(part("reply", message.get("content") or "").text)):
        kind = "reply"
        if place % 2:
            kind = "call" if text.startswith("<tool_call>") else "thought"
        pieces.append(part(kind, text.strip("\n")))
    pieces += [part("call", call.get("function", call)) for call in message.get("tool_calls") or []]
    if is_answered and not any(piece.kind == "call" for piece in pieces):  # so it has a call in some other syntax
        pieces[-1] = part("call", pieces[-1].text)
    if message.get("reasoning_content"):
        pieces.insert(0, part("thought", message["reasoning_content"]))
    return [piece for piece in pieces if piece.text.strip()] or [part("reply", "")]


def message_parts(messages: list[Message], are_played: bool = False) -> list[Part]:
    parts = []
    for place, message in enumerate(messages):
        said = part("said", message.get("content") or "", message["role"])
        if message["role"] == "assistant":
            is_answered = place + 1 < len(messages) and is_result(messages[place + 1])
            parts += reply_parts(message, is_answered)
        elif is_result(message):
            parts.append(part("result", RESULT_TAGS.sub("", said.text)))
        elif message["role"] == "user" and are_played:
            parts.append(part("result", said.text, "environment"))
        else:
            parts.append(said)
    return parts


def context_parts(context: Context, is_first: bool) -> dict[str, list[Part]]:
    start = len(context.prompt) - 1
    # A later prompt may end with several new messages, such as results, which no other context holds.
    while not is_first and start > 0 and context.prompt[start - 1]["role"] in ("user", "tool"):
        start -= 1
    return {
        "preamble": message_parts(context.prompt[:start]),  # a system prompt, and worked examples
        "question": message_parts(context.prompt[start:]),
        "played": message_parts(context.played, are_played=True),
    }


def sequence_parts(record: Record) -> list[Part]:
    """Of SFT. Older runs put trained text between « and », which the text may hold too."""
    if "parts" in record:
        return [part("trained" if piece["trained"] else "masked", piece["text"]) for piece in record["parts"]]
    if not re.fullmatch("(«»)*", re.sub("[^«»]", "", record["text"])):
        return [part("said", record["text"], "sequence")]
    pieces = re.split("[«»]", record["text"])
    return [part("trained" if place % 2 else "masked", text) for place, text in enumerate(pieces) if text]


def outcome_of(record: Record) -> str:
    if "reward" not in record:  # a sequence of SFT
        return "ungraded"
    if record["reward"] is None or not math.isfinite(record["reward"]):
        return "failed"
    if record.get("correct") is None:
        return "undecided"
    if record["correct"]:
        return "right"
    return "truncated" if record.get("truncated") else "wrong"


def ending_parts(record: Record) -> list[Part]:
    """Why it was cut off, or failed."""
    parts = []
    if record.get("truncated"):
        parts.append(part("limit", f"cut off by {record.get('limit') or 'a limit that the run did not record'}"))
    if record.get("error"):
        parts.append(part("error", record["error"]))
    elif outcome_of(record) == "failed":
        parts.append(part("error", "the reward was NaN or None"))
    if record.get("traceback"):
        parts.append(part("traceback", record["traceback"]))
    return parts


def transcript(episode: StoredEpisode) -> list[dict[str, list[Part]]]:
    if "messages" not in episode.record:
        return [{"preamble": [], "question": sequence_parts(episode.record), "played": []}]
    return [context_parts(context, is_first=number == 0) for number, context in enumerate(episode.contexts)]


def mentions(episode: StoredEpisode, phrase: str) -> bool:
    """As `mentions` in groups.js. A preamble is not searched: all episodes would match."""
    parts = ending_parts(episode.record)
    for context in transcript(episode):
        parts += context["question"] + context["played"]
    return any(re.search(re.escape(phrase), text, re.IGNORECASE) for _, _, text in parts)


def shown(episode: StoredEpisode) -> dict[str, Any]:
    record = episode.record
    details = {name: value for name, value in record.items() if name not in NOT_IN_DETAILS}
    if "messages" not in record:  # a sequence of SFT is all in its transcript
        details = {}
    details["file"] = episode.file
    schemas = []
    if isinstance(details.get("tools"), list):  # in samples.jsonl it holds counters
        schemas = details.pop("tools")
    return {
        "run": episode.run,
        "file": episode.file,
        "set": episode.set_label,
        "identity": episode.identity,
        **{name: record.get(name) for name in ("step", "split", "group", "reward", "rewards", "truncated")},
        "outcome": outcome_of(record),
        "isByMarks": "messages" not in record and "parts" not in record,
        "contexts": transcript(episode),
        "ending": ending_parts(record),
        "tools": [part("data", schema.get("function", schema), "tool") for schema in schemas],
        "row": [part("data", record["row"], "row")] if "row" in record else [],
        "details": [part("data", value, name) for name, value in details.items()],
    }

"""The one reader of replies: it parts the thought, the text and the calls, under any template."""

import re
from typing import NamedTuple

from runtime.chat.call_syntax import HERMES, MALFORMED, Call, CallSyntax, Schema

THINK, END_THINK = "<think>", "</think>"
MAX_MALFORMED = 32  # a reply that repeats a broken call is read no further for calls, which would take quadratic time


class ThoughtMarks(NamedTuple):
    """A template's own. <think> tags count under every template, since prompts ask for them."""

    opening: str = THINK
    closing: str = END_THINK
    before_text: str = ""  # such as gpt-oss's header for its final channel

    def opened_by(self, prompt: str) -> str:
        """The end of the prompt, if that opens a thought."""
        opened = re.search(rf"(?:{re.escape(self.opening)}|{THINK})\s*\Z", prompt)
        return opened[0] if opened else ""

    def without_thought(self, prompt: str) -> str:
        """The prompt without the empty thought, open or closed, that it may end with."""
        return re.sub(rf"(?:{re.escape(self.opening)}\w*\s*)?(?:{re.escape(self.closing)}\s*)?\Z", "", prompt)

    def after(self, prompt: str, reply: str) -> str:
        """A written reply as a model would go on from this prompt: it must close a thought that is open."""
        opened = self.opened_by(prompt).strip()
        if not opened:
            return reply
        closing = END_THINK if opened == THINK else self.closing
        if not has_thought(reply):
            return f"{closing}\n\n{reply}"
        return reply.lstrip().removeprefix(THINK).lstrip("\n").replace(END_THINK, closing, 1)


class Block(NamedTuple):
    written: str
    calls: list[Call]


class Reply(NamedTuple):
    tagged: str  # what a task gets: all of the reply, with its thought between <think> tags
    thought: str
    answer: str  # all but the thought
    text: str  # the answer without its calls
    blocks: list[Block]

    @property
    def calls(self) -> list[Call]:
        return [call for block in self.blocks for call in block.calls]


def read_reply(reply: str, marks: ThoughtMarks, syntax: CallSyntax | None, schemas: list[Schema]) -> Reply:
    """From left to right, so that a call inside a thought is a draft, and a mark inside a call is text.

    As for `strip_reasoning`, the answer follows the last thought, and ends where one opens that never closes.
    """
    closing_of = {marks.opening: marks.closing, THINK: END_THINK}
    thought_mark = "|".join(map(re.escape, [*closing_of, *closing_of.values()]))
    any_mark = re.compile(f"{thought_mark}|(?P<call>{syntax.start})" if syntax else thought_mark)
    answer_start, answer_end = 0, len(reply)
    text, blocks = "", []
    position = malformed = 0
    while mark := any_mark.search(reply, position):
        if syntax and mark.lastgroup == "call":
            text += reply[position : mark.start()]
            blocks.append(_read_block(reply, mark, syntax, schemas))
            position = mark.start() + len(blocks[-1].written)
            malformed += MALFORMED in blocks[-1].calls
            if malformed == MAX_MALFORMED:
                any_mark = re.compile(thought_mark)
            continue
        closing = closing_of.get(mark[0], mark[0])  # a stray closing makes a thought of all before it
        closed_at = reply.find(closing, mark.start())
        if closed_at == -1:
            answer_end = mark.start()
            break
        answer_start = position = closed_at + len(closing)
        text, blocks = "", []
    text += reply[position:answer_end]

    closed = reply[:answer_start].replace(marks.opening, THINK).replace(marks.closing, END_THINK)
    unclosed = reply[answer_end:].replace(marks.opening, THINK).replace(END_THINK, "")
    answer = reply[answer_start:answer_end]
    if marks.before_text:
        closed = closed.replace(marks.before_text, "")
        answer = answer.split(marks.before_text, 1)[-1]
        text = text.split(marks.before_text, 1)[-1]
    thought = re.sub(thought_mark, "", closed + unclosed)
    return Reply(closed + answer + unclosed, thought.strip(), answer, text.strip(), blocks)


def _read_block(reply: str, mark: re.Match[str], syntax: CallSyntax, schemas: list[Schema]) -> Block:
    try:
        calls, end = syntax.read(reply, mark.start(), schemas)
    except (ValueError, RecursionError):  # it ends with its closing, unless another mark comes first
        opening = re.compile(syntax.opening).match(reply, mark.start()) or mark
        following = mark.re.search(reply, max(opening.end(), mark.end()))
        limit = following.start() if following else len(reply)
        closing = re.compile(syntax.closing).search(reply, mark.end(), limit)
        calls, end = [MALFORMED], closing.end() if closing else limit
    return Block(reply[mark.start() : end], calls)


def has_thought(written: str) -> bool:
    return read_reply(written, ThoughtMarks(), HERMES, []).answer != written


def call_blocks(reply: str) -> list[Block]:
    """For a task that asks for <tool_call> tags itself: each whole pair of them outside the thought."""
    blocks = read_reply(reply, ThoughtMarks(), HERMES, []).blocks
    return [block for block in blocks if block.written.endswith("</tool_call>")]

"""Random conversations under every template that TRL ships: each is trained whole, or counted."""

import json
import random
import re

import pytest
import templates

from runtime.chat.conversations import row_examples
from runtime.chat.template import Chat
from utils.data import DataRow, UnusableRow

NAMES = sorted(path.stem for path in templates.FOLDER.glob("*.jinja"))
TOOL = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Finds.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "A word."}},
            "required": ["word"],
        },
    },
}
ODDITIES = [
    "{}",
    "    {}\n  next",
    "\n\n{} \t",
    "{} <|im_end|> <|eot_id|> <|user|> end",
    "é 猫 {}",
    '{} "quoted" \\ end',
]


def conversation(rng):
    """The row, and the texts that must be trained. Each holds a word that stands nowhere else."""
    words = (f"zq{number}x" for number in range(99))
    messages, expected = [{"role": "system", "content": "Be brief."}] * rng.randint(0, 1), []
    for _ in range(rng.randint(1, 2)):
        messages.append({"role": "user", "content": rng.choice(ODDITIES).format("question")})
        if rng.random() < 0.4:
            arguments = [next(words) for _ in range(rng.randint(1, 2))]
            calls = [
                {"type": "function", "function": {"name": "find", "arguments": {"word": word}}} for word in arguments
            ]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            messages += [{"role": "tool", "content": "a result"} for _ in calls]
            expected += arguments
        text = rng.choice(ODDITIES).format(next(words))
        reply, thought = {"role": "assistant", "content": text}, next(words)
        place = rng.choice([None, None, "inline", "reasoning_content", "thinking"])
        if place == "inline":
            reply["content"] = f"<think>\n{thought}\n</think>\n\n{text.strip()}"
        elif place:
            reply[place] = thought
        messages.append(reply)
        expected += [text.strip(), thought] if place else [text.strip("\n \t") if text[0] != " " else text]
    has_calls = "tool_calls" in json.dumps(messages)
    return {"messages": messages, "tools": [TOOL] if has_calls else []}, expected


@pytest.mark.parametrize("part", range(4))
@pytest.mark.slow
def test_each_conversation_is_trained_whole_or_counted(tiny, tmp_path, part):
    trained = counted = 0
    for name in NAMES[part::4]:
        chat, rng = Chat(templates.save_family(tiny, tmp_path / name, name)), random.Random(name)
        for _ in range(8):
            row, expected = conversation(rng)
            try:
                examples = row_examples(chat, DataRow(row), None, None)
            except UnusableRow:
                counted += 1
                continue
            trained += 1
            spans = []
            for tokens, mask in examples:
                runs = re.finditer("1+", "".join(str(int(on)) for on in mask))
                spans += [tokens[run.start() : run.end()] for run in runs]
            assert all(span[-1] in chat.stop_ids for span in spans), name
            text = "".join(map(chat.decode, spans))
            assert [piece for piece in expected if piece not in text] == [], (name, text)
            assert "question" not in text and "a result" not in text, (name, text)
    assert trained > 4 * counted
